"""Similarity measures, and what a model's outputs can identify."""
