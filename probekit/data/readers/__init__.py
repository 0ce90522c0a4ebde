"""Readers of the files in which users keep sequences."""
