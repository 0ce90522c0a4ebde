"""Does a sequence model hold the ideal observer's state, and how sure can you be?"""

import lazy_loader as _lazy_loader

__version__ = "0.1.0"

# The names in __init__.pyi load on first use, so that importing probekit does not import torch.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
