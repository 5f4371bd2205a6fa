"""Tells the user's own code, which may change between calls, from libraries, which are taken not to."""

from __future__ import annotations

import sys
from types import BuiltinFunctionType, FunctionType, ModuleType

_PACKAGES = sys.stdlib_module_names | {"ferrion", "helion", "numpy", "torch", "triton"}
_OWN_KERNELS = "ferrion.ops._library."
"""The built-in operators are traced as a user's kernels are."""


def is_library_module(name: object) -> bool:
    if not isinstance(name, str) or name.partition(".")[0] not in _PACKAGES or name.startswith(_OWN_KERNELS):
        return False
    # A user's module may share its name with a standard one that is not loaded, such as `test` or `code`.
    file = getattr(sys.modules.get(name), "__file__", None)
    standard = name.partition(".")[0] in sys.stdlib_module_names
    return not standard or file is None or file.startswith((sys.base_prefix, sys.base_exec_prefix))


def is_library(value: object) -> bool:
    """Whether `value` is a library's module, class or function, with nothing of the user's inside."""
    if isinstance(value, ModuleType):
        return is_library_module(value.__name__)
    if isinstance(value, FunctionType):
        package = value.__globals__.get("__name__")
        # A closure of a decorator, or of one of Ferrion's own kernels, holds what its caller gave it.
        is_sealed = not value.__closure__ or (value.__module__ or "").startswith(
            ("torch.", "ferrion._trace.")
        )
        return is_library_module(package) and is_sealed
    if isinstance(value, BuiltinFunctionType):
        return value.__self__ is None or isinstance(value.__self__, (ModuleType, type))
    return isinstance(value, type) and is_library_module(value.__module__)
