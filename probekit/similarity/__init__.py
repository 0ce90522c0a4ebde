"""Similarity measures, what a model's outputs identify, and what a state error costs."""

import lazy_loader as _lazy_loader

# The names in __init__.pyi load on first use, so that the measures do not import torch.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
