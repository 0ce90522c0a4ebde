"""Readouts: features and targets in, held-out loss by group out."""
