"""Puts kernels in PyTorch's dispatcher, in front of its own."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from .. import exc
from .._backend import why_unusable
from .._binding import is_compiling
from . import _directory
from ._declined import Declined
from ._names import Overload, canonical, has_backend_kernel, is_problem, overload_of

_KEYS = {"cpu": "CPU", "cuda": "CUDA"}
_HALVES = (torch.float16, torch.bfloat16)
_WIDEST = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


class _Thread(threading.local):
    is_busy = False
    """Set while a kernel's host code runs, so that what it calls is PyTorch's own."""


_thread = _Thread()
_current: Installation | None = None
_lock = threading.RLock()


@dataclasses.dataclass
class Usage:
    """The calls of one overload."""

    native: int = 0
    """Served by its kernel."""
    declined: int = 0
    """Handed back to PyTorch."""
    reason: str = ""
    """Why the last of those was."""


class Installation:
    """What `enable` installed. As a context manager, it disables itself on exit."""

    def __init__(self, kernels: Mapping[str, Callable[..., Any]], devices: Sequence[str]) -> None:
        self.usage = {name: Usage() for name in kernels}
        self._library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Warning only once for all operators")
                for name, kernel in kernels.items():
                    for key in (_KEYS[device] for device in devices):
                        if has_backend_kernel(name, key):
                            self._override(overload_of(name), key, kernel, self.usage[name])
        except BaseException:
            self.disable()
            raise

    def _override(self, overload: Overload, key: str, kernel: Callable[..., Any], usage: Usage) -> None:
        original = _original(overload, key)

        def serve(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            if _thread.is_busy or is_compiling():
                return original(keys, args, kwargs)
            _thread.is_busy = True
            try:
                try:
                    if key == "CUDA":
                        _require_usable_gpu([*args, *kwargs.values()])
                    result = kernel(*args, **kwargs)
                except Declined as refusal:
                    usage.declined += 1
                    usage.reason = str(refusal)
                else:
                    usage.native += 1
                    return result
                return original(keys, args, kwargs)
            finally:
                _thread.is_busy = False

        self._library.impl(overload, serve, key, with_keyset=True)

    def disable(self) -> None:
        """Gives the operators back to PyTorch. The counts stay."""
        global _current
        with _lock:
            if self._library is not None:
                self._library._destroy()
                self._library = None
            if _current is self:
                _current = None

    def __enter__(self) -> Installation:
        return self

    def __exit__(self, *_: object) -> None:
        self.disable()

    def __str__(self) -> str:
        used = {name: usage for name, usage in sorted(self.usage.items()) if usage.native or usage.declined}
        width = max(map(len, ["operator", *used]))
        lines = [
            f"{name:<{width}} {u.native:>9} {u.declined:>9}  {u.reason}".rstrip() for name, u in used.items()
        ]
        return "\n".join([f"{'operator':<{width}}    native  declined", *lines])


def _require_usable_gpu(arguments: Iterable[Any]) -> None:
    """Declines a call whose first GPU Ferrion cannot compile for."""
    for argument in arguments:
        first = argument[0] if isinstance(argument, (list, tuple)) and argument else argument
        device = first.device if isinstance(first, torch.Tensor) else first
        if isinstance(device, torch.device) and device.type == "cuda":
            if reason := why_unusable(device):
                raise Declined(reason)
            return


def _original(overload: Overload, key: str) -> Callable[[Any, Sequence[Any], dict[str, Any]], Any]:
    call = torch.library.get_kernel(overload, key).call_boxed
    places = [at for at, each in enumerate(overload._schema.arguments) if str(each.type) == "Tensor"]

    def run(keys: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # In `x + 2`, Python is given the number, which the saved kernel takes only as a tensor.
        if numbers := [at for at in places if at < len(args) and type(args[at]) in _WIDEST]:
            partner = next((each for each in args if isinstance(each, torch.Tensor)), None)
            partner = None if overload is torch.ops.aten.copy_.default else partner
            if partner is not None and partner.dtype in _HALVES and not partner.dim() and "out" not in kwargs:
                # Only beside a tensor with dimensions does a scalar tensor keep all of the number's digits.
                with _busy():
                    result = run(keys, [partner[None] if x is partner else x for x in args], kwargs)
                    return partner if overload._schema.is_mutable else result.resize_(())
            args = [_as_tensor(each, partner) if at in numbers else each for at, each in enumerate(args)]
        return call(keys, *args, **kwargs)

    return run


def _as_tensor(number: Any, partner: torch.Tensor | None) -> torch.Tensor:
    """A scalar tensor that promotes with `partner` as the number does."""
    with _busy():
        exact = torch.tensor(number, dtype=_WIDEST[type(number)], device="cpu")
        if partner is None or torch.result_type(partner, exact) is torch.result_type(partner, number):
            return exact
        return exact.to(torch.result_type(partner, number))


@contextlib.contextmanager
def _busy() -> Iterator[None]:
    before, _thread.is_busy = _thread.is_busy, True
    try:
        yield
    finally:
        _thread.is_busy = before


def builtin(name: str) -> Callable[..., Any]:
    """The library's kernel for an overload such as `"add.Tensor"`, to call with that overload's arguments."""
    from ._library import OPERATORS

    return OPERATORS[name if name in OPERATORS else select(OPERATORS, [name], "the built-in library")[0]]


def select(available: Collection[str], wanted: Iterable[str] | None, where: str) -> list[str]:
    if wanted is None:
        return sorted(available)
    wanted = [wanted] if isinstance(wanted, str) else wanted
    names = list(dict.fromkeys(name if name in available else canonical(name) for name in wanted))
    if missing := sorted(set(names) - set(available)):
        raise exc.UnknownOperator(f"{where} has no kernel for {', '.join(missing)}.")
    return names


def _kernels(directory: str | os.PathLike[str] | None, only: Iterable[str] | None) -> dict[str, Any]:
    if directory is None:
        from ._library import OPERATORS

        return {name: OPERATORS[name] for name in select(OPERATORS, only, "the built-in library")}
    files = {name: file for name, file in _directory.candidates(directory).items() if not is_problem(name)}
    if not files:
        raise exc.InvalidOperatorFile(
            f"{directory} holds no kernel.", "Their names end in _implementation_v1.py."
        )
    return {name: _directory.load(files[name]) for name in select(files, only, str(directory))}


def enable(
    directory: str | os.PathLike[str] | None = None,
    *,
    devices: str | Sequence[str] = ("cpu", "cuda"),
    only: Iterable[str] | None = None,
    without: Iterable[str] = (),
) -> Installation:
    """From now on, in all threads, PyTorch runs its operators on the directory's kernels, or on the built-in
    ones. `only` and `without` take overloads' names. A directory's files are run as they are, untested.
    """
    global _current
    devices = [devices] if isinstance(devices, str) else list(dict.fromkeys(devices))
    if not set(devices) <= set(_KEYS):
        raise exc.InvalidAPIUsage(f"the devices are {devices}", 'Give "cpu", "cuda" or both.')
    left_out = set(map(canonical, [without] if isinstance(without, str) else without))
    with _lock:
        if _current is not None:
            raise exc.InvalidAPIUsage("operators are already enabled", "Call `ferrion.ops.disable()` first.")
        kernels = {name: each for name, each in _kernels(directory, only).items() if name not in left_out}
        for name in kernels:
            if not any(has_backend_kernel(name, key) for key in _KEYS.values()):
                cause = f"PyTorch decomposes {name} above autograd, so replacing it would break gradients."
                raise exc.InvalidAPIUsage(cause, "Replace its parts, and leave it out with `without=`.")
        _current = Installation(kernels, devices)
        return _current


def disable() -> None:
    """Undoes `enable`, if it is in force."""
    with _lock:
        if _current is not None:
            _current.disable()
