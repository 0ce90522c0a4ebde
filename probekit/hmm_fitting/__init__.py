"""Learning HMMs from data, and approximate filters."""
