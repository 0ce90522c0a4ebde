"""The parts of a sweep. `probekit.runs.sweep` joins them."""
