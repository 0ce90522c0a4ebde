"""How fast a readout follows a mixture from one component to another."""
