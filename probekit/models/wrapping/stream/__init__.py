"""The residual stream of a wrapped transformer, and the parts that write to it."""
