"""How far a model tracks a group product, and why it fails."""
