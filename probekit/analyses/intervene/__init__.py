"""Erase and steer a target, to see whether the model uses it."""
