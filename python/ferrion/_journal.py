"""Undoes what a rehearsal of a kernel does to the program: writes to its tensors, and random draws."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from . import _native
from ._tensors import find, storage_of

_T = TypeVar("_T")

_ARITHMETIC = (
    "add",
    "sub",
    "mul",
    "div",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
)
_IN_PLACE = frozenset(["__setitem__", *(f"__i{name}__" for name in _ARITHMETIC)])
_UNINITIALISED = frozenset(["empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"])
_POISON_BYTE = 0x5B


def is_capturing(gpu: int | None) -> bool:
    if gpu is None:
        return False
    with torch.cuda.device(gpu):
        return bool(torch.cuda.is_current_stream_capturing())


class Journal:
    """Keeps one copy of each tensor that is written while `watching`, unless it was made then too."""

    def __init__(self, arguments: object) -> None:
        self._saved: dict[object, tuple[torch.Tensor, torch.Tensor]] = {}
        gpus = {tensor.device.index for tensor in find(torch.Tensor, arguments) if tensor.is_cuda}
        generators = [torch.default_generator, *find(torch.Generator, arguments)]
        # A capture refuses to have its generator's state read, and replays draw fresh numbers anyway.
        generators += [torch.cuda.default_generators[gpu] for gpu in gpus if not is_capturing(gpu)]
        self._states = [(generator, generator.get_state()) for generator in generators]

    @property
    def has_writes(self) -> bool:
        return bool(self._saved)

    @contextlib.contextmanager
    def watching(self, poison: bool = False) -> Iterator[list[torch.Tensor]]:
        """Gives the list of the older tensors that get written. With `poison`, `torch.empty` and its like
        return NaNs or a marked pattern, so that a missing store cannot pass for a right one.
        """
        watch = _Watch(self._saved, poison)
        outer = _native.watch_writes(watch.note_write)
        try:
            with watch:
                yield watch.written
        finally:
            _native.watch_writes(outer)

    def restore_tensors(self) -> None:
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            # Where views overlap, the copy taken first has the oldest contents.
            for tensor, contents in reversed(self._saved.values()):
                tensor.copy_(contents)

    def restore(self) -> None:
        self.restore_tensors()
        for generator, state in self._states:
            generator.set_state(state)


class _Watch(TorchFunctionMode):
    def __init__(self, saved: dict[object, tuple[torch.Tensor, torch.Tensor]], poison: bool) -> None:
        super().__init__()
        self.written: list[torch.Tensor] = []
        self._saved, self._poison = saved, poison
        self._made: set[int] = set()
        self._places: set[object] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").partition(".")[0]
        in_place = name in _IN_PLACE or kwargs.get("inplace") or (name[-1:] == "_" and name[-2:] != "__")
        first = args[0] if args else next(iter(kwargs.values()), None)
        for target in _strided([first if in_place else None, kwargs.get("out")]):
            self.note_write(target)
        result = func(*args, **kwargs)
        if name != "__get__" and (results := [each for each in _strided(result) if each._base is None]):
            made = set(map(storage_of, results)) - set(map(storage_of, _strided([args, kwargs])))
            self._made |= made
            if self._poison and made and name in _UNINITIALISED:
                _fill_with_poison(result)
        return result

    def note_write(self, tensor: torch.Tensor) -> None:
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            if tensor.is_meta or not tensor.numel() or storage_of(tensor) in self._made:
                return
            place = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
            if place not in self._saved:
                # Writing through `data` leaves autograd's version counter alone.
                sizes = [
                    size if stride else 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
                ]
                view = tensor.data.as_strided(sizes, tensor.stride())
                self._saved[place] = (view, view.clone())
            if place not in self._places:
                self._places.add(place)
                self.written.append(self._saved[place][0])


def _strided(value: object) -> Iterator[torch.Tensor]:
    tensors = find(torch.Tensor, value)
    return (tensor for tensor in tensors if tensor.layout == torch.strided and not tensor.is_nested)


def _fill_with_poison(tensor: torch.Tensor) -> None:
    # Bytes of all ones are a NaN in every float format.
    byte = 0xFF if tensor.is_floating_point() else 1 if tensor.dtype == torch.bool else _POISON_BYTE
    tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).fill_(byte)
