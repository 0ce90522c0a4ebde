"""The result of a probe, which other analyses also show beside their own."""
