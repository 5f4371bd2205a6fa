from typing import Any

from .library import call


def scan(kind: str, input: Any, dim: Any, *, dtype: Any, reverse: Any) -> Any:
    return call("hl_scan", input, kind, dim, reverse, dtype)
