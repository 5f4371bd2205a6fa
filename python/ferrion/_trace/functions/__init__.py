"""PyTorch's functions on blocks. Importing this package fills the registry.

The builder's library has what they mean, and binds their arguments by PyTorch's names. Here are the
spellings that only Python has.
"""

from . import creation, spellings
from .library import call

__all__ = ["call", "creation", "spellings"]
