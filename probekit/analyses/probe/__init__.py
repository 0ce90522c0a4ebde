"""Read a target from a model, from stored activations, or across checkpoints."""
