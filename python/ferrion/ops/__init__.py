"""Runs PyTorch's operators on kernels: the built-in library's, or those of a directory."""

from ._declined import Declined
from ._install import Installation, Usage, builtin, disable, enable

__all__ = ["Declined", "Installation", "Usage", "builtin", "disable", "enable"]
