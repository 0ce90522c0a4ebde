"""Processes whose ideal observer is known, and the prefixes to study. No torch here."""
