"""A call's results as a graph holds them, with sizes that are expressions of the arguments' sizes.

The operator makes an ordinary call, and compares what that gives with these. So a graph that has gone stale,
by whatever Python state, raises before anything reads a tensor by the wrong sizes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._integers import evaluate
from .._tensors import storage_of
from .packing import Form, Leaves, NotInGraph, pack, unpack


class Layout(NamedTuple):
    """One tensor of the results. A number is `None` where the config or the data decides it."""

    argument: int | None
    """The argument whose memory it has, if it is not new."""
    first: int
    """The first result with the same memory."""
    dtype: str
    device: int | str
    """That of an argument, or another."""
    sizes: list[Any]
    strides: Any
    """`None` for the argument itself, and for a new tensor that the operator makes contiguous."""
    within: Any = None
    """If results share new memory, the operator returns all of it. This is the offset, and its length."""

    def at(self, values: Sequence[Any]) -> Layout:
        parts = (self.sizes, self.strides, self.within)
        return Layout(*self[:4], *(part and [evaluate(each, values) for each in part] for part in parts))


class Results(NamedTuple):
    form: Form
    layouts: list[Layout]
    numbers: list[Any]
    sources: list[Sequence[Any]]
    """Where each variable is: `("number", n)`, `("size", tensor, dim)` or `("stride", tensor, dim)`."""

    @classmethod
    def from_json(cls, fields: Any) -> Results | None:
        return cls(*fields)._replace(layouts=list(map(Layout._make, fields[1]))) if fields else None

    def values(self, tensors: Sequence[torch.Tensor], numbers: Sequence[Any]) -> list[Any]:
        return [
            numbers[at] if kind == "number" else getattr(tensors[at], kind)(*dim)
            for kind, at, *dim in self.sources
        ]

    def new(self) -> list[int]:
        """The tensors that the operator returns."""
        return [at for at, each in enumerate(self.layouts) if each.argument is None and each.first == at]

    def merged(self, other: Results) -> Results:
        """What holds of both."""

        def common(ours: Any, theirs: Any) -> Any:
            return ours and [a if a == b else None for a, b in zip(ours, theirs, strict=True)]

        def kind(results: Results) -> object:
            return results.form, [(*each[:4], len(each.sizes)) for each in results.layouts]

        if kind(self) != kind(other):
            raise NotInGraph("the kinds of the kernel's results depend on its config")
        layouts = []
        for a, b in zip(self.layouts, other.layouts, strict=True):
            merged = a._replace(sizes=common(a.sizes, b.sizes), within=common(a.within, b.within))
            if (a.sizes, a.strides) != (b.sizes, b.strides):
                is_view = a.argument is not None or a.within
                merged = merged._replace(strides=[None] if is_view else None)
            layouts.append(merged)
        return self._replace(layouts=layouts, numbers=common(self.numbers, other.numbers))

    def check_is_usable(self) -> None:
        views = [each for each in self.layouts if each.within or (each.argument is not None and each.strides)]
        if None in self.numbers or any(
            None in each.sizes + each.strides + (each.within or []) for each in views
        ):
            cause = "the kernel returns a number or a view that depends on its config or on data"
            raise NotInGraph(cause, "Return a new tensor, or call the kernel outside the graph.")

    def allocate(self, tensors: Sequence[torch.Tensor], numbers: Sequence[Any]) -> list[torch.Tensor]:
        """The operator's results, for a tracer."""
        values, made = self.values(tensors, numbers), []
        for layout in (self.layouts[at].at(values) for at in self.new()):
            options = {"dtype": _dtype(layout), "device": _device(layout, tensors)}
            sizes = [torch.library.get_ctx().new_dynamic_size() if it is None else it for it in layout.sizes]
            if layout.within or layout.strides is None:
                made.append(torch.empty(layout.within[1:] if layout.within else sizes, **options))
            else:
                made.append(torch.empty_strided(sizes, layout.strides, **options))
        return made

    def assemble(
        self, made: Sequence[torch.Tensor], tensors: Sequence[torch.Tensor], numbers: Sequence[Any]
    ) -> Any:
        """What the kernel returns, from what the operator does."""
        values, new, results = self.values(tensors, numbers), dict(zip(self.new(), made, strict=True)), []
        for layout in (each.at(values) for each in self.layouts):
            if layout.argument is None:
                whole = new[layout.first]
                results.append(
                    whole.as_strided(layout.sizes, layout.strides, layout.within[0])
                    if layout.within
                    else whole
                )
            else:
                whole = tensors[layout.argument]
                results.append(
                    whole if layout.strides is None else whole.as_strided(layout.sizes, layout.strides)
                )
        return unpack(self.form, results, [evaluate(each, values) for each in self.numbers])

    def take(
        self, actual: Any, tensors: Sequence[torch.Tensor], numbers: Sequence[Any]
    ) -> list[torch.Tensor] | None:
        """What the operator returns, from what the kernel does. `None` if the graph expects another."""
        leaves, values = Leaves(), self.values(tensors, numbers)
        if not _is_same_form(pack(actual, leaves), self.form):
            return None
        if not all(map(_is_close, leaves.numbers, (evaluate(each, values) for each in self.numbers))):
            return None
        given, found, made = list(map(storage_of, tensors)), list(map(storage_of, leaves.tensors)), []
        for at, (tensor, stated) in enumerate(zip(leaves.tensors, self.layouts, strict=True)):
            layout = stated.at(values)
            is_new = layout.argument is None
            if is_new and (found[at] in given or found.index(found[at]) != layout.first):
                return None
            if layout.argument is not None and found[at] != given[layout.argument]:
                return None
            if (
                tensor.dtype != _dtype(layout)
                or tensor.device != _device(layout, tensors)
                or not _has_sizes(tensor, layout)
            ):
                return None
            if is_new and not layout.within:
                made.append(laid_out(tensor, layout.strides))
                continue
            owner = tensor if layout.argument is None else tensors[layout.argument]
            offset = layout.within[0] if is_new else owner.storage_offset()
            strides = owner.stride() if layout.strides is None else layout.strides
            if tensor.storage_offset() != offset or not _has_strides(tensor, strides):
                return None
            if is_new and layout.first == at:
                made.append(tensor.as_strided(layout.within[1:], [1], 0))
        return made


def _dtype(layout: Layout) -> Any:
    return vars(torch)[layout.dtype.removeprefix("torch.")]


def _device(layout: Layout, tensors: Sequence[torch.Tensor]) -> torch.device:
    return tensors[layout.device].device if isinstance(layout.device, int) else torch.device(layout.device)


def _is_same_form(one: Any, other: Any) -> bool:
    """A form that has been through JSON has lists for its tuples."""
    if not isinstance(one, (tuple, list)) or not isinstance(other, (tuple, list)):
        return bool(one == other)
    return len(one) == len(other) and all(map(_is_same_form, one, other))


def _is_close(one: float, other: float) -> bool:
    return repr(one) == repr(other) or (isinstance(one, float) and math.isclose(one, other, rel_tol=1e-14))


def _has_sizes(tensor: torch.Tensor, layout: Layout) -> bool:
    pairs = zip(tensor.shape, layout.sizes, strict=False)
    return tensor.ndim == len(layout.sizes) and all(stated in (None, size) for size, stated in pairs)


def _has_strides(tensor: torch.Tensor, strides: Sequence[int]) -> bool:
    dims = zip(tensor.shape, tensor.stride(), strides, strict=True)
    return all(size < 2 or actual == stated for size, actual, stated in dims) or not tensor.numel()


def laid_out(tensor: torch.Tensor, strides: Sequence[int] | None) -> torch.Tensor:
    """It starts its storage, as the graph assumes."""
    if not tensor.storage_offset() and (
        tensor.is_contiguous() if strides is None else _has_strides(tensor, strides)
    ):
        return tensor
    if strides is None:
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
