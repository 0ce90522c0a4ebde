"""Adapters for live networks that probekit did not build."""
