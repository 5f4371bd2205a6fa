"""Runs PyTorch's operators on kernels: the built-in library's, or those of a directory."""

from ._declined import Declined
from ._install import Installation, Usage, builtin, disable, enable
from ._record import record

__all__ = ["Declined", "Installation", "Usage", "builtin", "disable", "enable", "record"]
