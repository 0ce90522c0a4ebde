"""One folder for each analysis. None imports another; what they share is in `evidence`."""
