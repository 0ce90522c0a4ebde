"""Reading beliefs out of activations, with the controls and the verdict."""
