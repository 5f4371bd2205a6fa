"""How an operator's kernel hands a call back to PyTorch."""

from __future__ import annotations


class Declined(NotImplementedError):
    """Raised by a kernel, before it has written to any argument, for inputs that it does not serve."""


def require(condition: object, what: str) -> None:
    """Also used for invalid arguments, so that the error that the user sees is PyTorch's own."""
    if not condition:
        raise Declined(f"the kernel needs {what}")
