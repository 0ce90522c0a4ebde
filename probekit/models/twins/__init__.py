"""Untrained twins: the weights are permuted, and what is derived from them is derived again."""
