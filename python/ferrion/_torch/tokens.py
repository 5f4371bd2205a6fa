"""Names for kernels, functions and classes, since an operator's arguments cannot hold objects.

What a module defines at its top level has the same name in every process, so a saved program finds it again.
"""

from __future__ import annotations

import collections
import gc
import sys
import uuid
import weakref
from types import CellType, CodeType, FunctionType
from typing import Any

from .. import exc
from .._kernel import Kernel

_PROCESS = uuid.uuid4().hex[:8]

_kernels: weakref.WeakValueDictionary[str, Kernel[Any]] = weakref.WeakValueDictionary()
_kernels_made: collections.Counter[str] = collections.Counter()
_in_graphs: dict[str, Any] = {}
"""A graph may outlive every other reference to what it names."""


def register(kernel: Kernel[Any]) -> None:
    name = f"{kernel.fn.__module__}:{kernel.fn.__qualname__}"
    kernel.token = f"{name}#{_kernels_made[name]}" + (f"@{_PROCESS}" if "<locals>" in name else "")
    _kernels_made[name] += 1
    _kernels[kernel.token] = kernel


def remember(definition: Any) -> str:
    token = f"{definition.__module__}:{definition.__qualname__}"
    if _at_top_level(token) is not definition or _in_graphs.get(token, definition) is not definition:
        token += f"#{id(definition):x}@{_PROCESS}"
    _in_graphs[token] = definition
    return token


def remember_code(code: CodeType, module: str) -> str:
    """Names a function with this code. One that the compiled function itself defines does not exist yet."""
    for holder in gc.get_referrers(code):
        if isinstance(holder, FunctionType):
            return remember(holder)
    if module not in sys.modules:
        cause = f"`{code.co_name}` is from `{module}`, which is not an imported module"
        raise exc.Unsupported(cause, "Define it outside the compiled function.")
    cells = tuple(CellType() for _ in code.co_freevars)
    return remember(FunctionType(code, vars(sys.modules[module]), closure=cells))


def recall(token: str) -> Any:
    if token not in _in_graphs:
        found = _kernels.get(token) or _at_top_level(token)
        if found is None:
            module, _, name = token.partition("#")[0].partition(":")
            remedy = f"Import `{module}` first."
            if "@" in token:
                remedy = "Define it at the top level of a module, and export the program again."
            raise exc.InvalidAPIUsage(
                f"the program uses `{name}`, which this process has not defined", remedy
            )
        _in_graphs[token] = found
    return _in_graphs[token]


def _at_top_level(token: str) -> Any:
    module, _, path = token.partition(":")
    found: Any = sys.modules.get(module)
    for name in path.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found
