"""The Model interface and one adapter for each kind of network."""
