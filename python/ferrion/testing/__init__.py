"""Tools for a kernel's author: `check` tests a kernel against a reference, and `compare` times contenders."""

from ._cases import LAYOUTS, Case
from ._check import Checked, Mismatch, check
from ._compare import Row, Timings, compare

__all__ = ["LAYOUTS", "Case", "Checked", "Mismatch", "Row", "Timings", "check", "compare"]
