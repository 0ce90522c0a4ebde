"""The built-in transformer."""
