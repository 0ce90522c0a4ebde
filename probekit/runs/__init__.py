"""Task files, run folders and sweeps."""
