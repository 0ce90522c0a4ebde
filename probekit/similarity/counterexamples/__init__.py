"""Cases in which similar predictions and similar states come apart."""
