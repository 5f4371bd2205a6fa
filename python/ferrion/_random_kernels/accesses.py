"""Loads, stores and atomics.

Whatever is written is indexed by every axis of the root loop, so programs never meet, except in atomics.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import float32, float64, int32, int64

from .scope import (
    ARITHMETIC,
    EXACT,
    FP8,
    LIMIT,
    WIDE,
    Axes,
    Axis,
    Scope,
    Var,
    elements,
    require,
    subscript,
    union,
)


@dataclass
class Scratch:
    """A tensor that is read and written. Each view is a name and the axes of its dimensions."""

    dtype: torch.dtype
    views: list[tuple[str, Axes]]
    accesses: list[tuple[bool, dict[Axis, str]]]
    """Those in the open tile loops: whether each writes, and its index for each axis."""


SCRATCH_BOUND = 64


def is_index(var: Var) -> bool:
    return var.dtype in (int32, int64) and len(var.axes) <= 2


class Accesses(Scope):
    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self.scratches: list[Scratch] = []
        self.may_write = True

    def index(self, axis: Axis, distinct: bool) -> tuple[str, int]:
        """An index over `axis`, and the size that it needs. If `distinct`, no two lanes meet."""
        n, shift = axis.extent, self.choice([16, 32] if self.aligned else [1, 2, 5, 8])
        if axis.kind == "scalar":
            return axis.name, n
        if self.chance(0.85 if self.aligned else 0.6):
            return (axis.name, n + shift * self.chance(0.2)) if axis.kind == "tile" else (":", n)
        forms = [
            (f"{axis.lanes} * 2", 2 * n),
            (f"{n - 1} - {axis.lanes}", n),
            (f"{axis.lanes} + {shift}", n + shift),
        ]
        if axis.kind == "tile":
            forms += [(f"{axis.name} + {shift}", n + shift), (f"{axis.name}.begin:{axis.name}.end", n)]
        else:
            start = self.scalar()
            forms += [(f"{shift}:{shift + n}", n + 2 * shift), (f"1:{2 * n}:2", 2 * n), (f":{n}", n + shift)]
            forms += [(f"{start}:{start} + {n}", n + 8)]
        if not distinct:
            forms += [
                (f"{axis.lanes} // 2", n),
                (f"{axis.lanes} // 3", n),
                (f"{axis.lanes} % {shift}", shift),
            ]
            forms += [(f"({axis.lanes} - {shift}).clamp(min=0)", n)]
        return self.choice(forms)

    def indices(self, axes: Axes, distinct: bool) -> tuple[list[str], list[int]]:
        """Indices and sizes for an access with these axes. Two of them may share one flat dimension."""
        parts = [self.index(axis, distinct) for axis in axes]
        if len(axes) == 2 and all(axis.kind != "scalar" for axis in axes) and self.chance(0.08):
            rows, columns = axes
            parts = [(f"{rows.lanes}[:, None] * {columns.extent} + {columns.lanes}[None, :]", elements(axes))]
        return [text for text, _ in parts], [size for _, size in parts]

    def mask(self, axes: Axes) -> str:
        axis = self.pick(axes)
        if self.chance(0.5):
            holds = self.choice([f"< {axis.extent * 2 // 3}", f">= {self.scalar()}", "% 3 != 0"])
            return Var(f"({axis.lanes} {holds})", (axis,), torch.bool, 1).along(axes)
        value = self.recent(lambda var: var.axes and set(var.axes) <= set(axes) and not var.error)
        return f"({value.along(axes)} > 0)"

    def load(self, axes: Axes | None = None, dtype: torch.dtype | None = None) -> Var:
        axes = self.some_axes() if axes is None else axes
        dtype = dtype or self.choice([*ARITHMETIC, torch.bool, *FP8])
        indices, shape = self.indices(axes, distinct=False)
        if self.chance(0.2):
            at = self.randint(0, len(shape))
            indices.insert(at, f"{self.scalar()} % 3")
            shape.insert(at, 3)
        tensor = self.tensor(dtype, shape, read_only=True).name
        text = subscript(tensor, indices)
        if axes and self.chance(0.1):
            text = f"hl.load({tensor}, {as_list(indices)}, extra_mask={self.mask(axes)})"
        return self.define(Var(text, tuple(axes), dtype, 1 if dtype == torch.bool else 4))

    def load_anything(self) -> None:
        value = self.load()
        if value.dtype in FP8:
            self.define(value.to(float32))

    def gather(self) -> None:
        index, rows, dtype = self.recent(is_index), self.extent(), self.choice(ARITHMETIC)
        others = [axis for axis in self.some_axes() if axis not in index.axes][:1]
        parts = [(f"{index.text} % {rows}", rows, index.axes)]
        parts += [(axis.name if axis.kind == "tile" else ":", axis.extent, (axis,)) for axis in others]
        indices, shape, axes = zip(*self.shuffled(parts), strict=True)
        self.define(
            Var(subscript(self.tensor(dtype, shape, read_only=True).name, indices), union(*axes), dtype, 4)
        )

    def value_over(self, axes: Axes, dtype: torch.dtype | None = None, whole: bool = False) -> Var:
        """A variable with some of `axes`, or with all of them if `whole`."""

        def suits(var: Var) -> bool:
            return not var.error and (set(var.axes) == set(axes) if whole else set(var.axes) <= set(axes))

        if any(map(suits, self.vars)) and self.chance(0.7):
            return self.recent(suits)
        return self.load(self.shuffled(axes) if self.chance(0.3) else axes, dtype or self.choice(ARITHMETIC))

    def write(
        self, tensor: str, indices: Sequence[str], value: Var, axes: Axes, may_mask: bool = True
    ) -> None:
        if may_mask and axes and self.chance(0.12) and not value.error:
            self.emit(
                f"hl.store({tensor}, {as_list(indices)}, {value.along(axes)}, extra_mask={self.mask(axes)})"
            )
        else:
            self.emit(f"{subscript(tensor, indices)} = {value.along(axes)}")

    def store(self, value: Var | None = None, may_mask: bool = True) -> None:
        require(self.may_write)
        value = value or self.recent()
        extra = [axis for axis in self.slices if self.chance(0.08)]
        axes = union(value.axes, self.tiles(), extra)
        axes = self.shuffled(axes) if self.chance(0.3) else axes
        scalars = [axis for axis in self.roots + self.loops if axis.kind == "scalar"]
        scalars = [axis for axis in scalars if axis in self.roots or self.chance(0.6)]
        require(elements([*scalars, *axes]) <= 200_000)
        dtype = value.dtype
        if not value.error and self.chance(0.3):
            dtype = self.choice(ARITHMETIC + FP8)
            cast = value.to(dtype)
            # A store casts by itself.
            value = cast.but(cast.text.removesuffix(f".to({dtype})"))
        indices, shape = self.indices([*scalars, *axes], distinct=True)
        self.write(self.tensor(dtype, shape, tolerance=value.error).name, indices, value, axes, may_mask)

    def scratch(self) -> Scratch:
        if not self.scratches or self.chance(0.15):
            dims = self.shuffled([*self.roots, *self.sample(self.slices, self.choice([0, 1, 1, 1, 2]))])
            union(dims)
            spec = self.tensor(self.choice(ARITHMETIC[:-1]), [axis.extent for axis in dims])
            views: list[tuple[str, Axes]] = [(spec.name, dims)]
            if self.chance(0.4):
                order = self.shuffled(range(len(dims)))
                shape, strides = [spec.shape[dim] for dim in order], [spec.strides[dim] for dim in order]
                self.tensors.append(
                    replace(spec, name=self.name("x"), shape=shape, strides=strides, storage_of=spec.name)
                )
                views.append((self.tensors[-1].name, [dims[dim] for dim in order]))
            self.scratches.append(Scratch(getattr(torch, spec.dtype), views, []))
        return self.choice(self.scratches)

    def scratch_index(self, dim: Axis, taken: Axes) -> tuple[str, list[Axis]]:
        """An index into a scratch tensor's dimension, and the axes that it gives."""
        if dim in self.roots:
            return dim.name, self.tiles([dim])
        tiles = [axis for axis in self.tiles(self.loops) if axis.extent == dim.extent and axis not in taken]
        if tiles and self.chance(0.9):
            return tiles[0].name, tiles[:1]
        turned = [f"{dim.extent - 1} - {dim.lanes}", f"({dim.lanes} + {self.scalar()}) % {dim.extent}"]
        return self.choice(
            [(":", [dim])] * 4
            + [(text, [dim]) for text in turned]
            + [(f"{self.scalar()} % {dim.extent}", [])]
        )

    def touch_scratch(self) -> None:
        """Reads, writes or updates a tensor in place."""
        scratch, how = self.scratch(), self.choice(["read", "read", "write", "update"])
        (name, dims), chosen = self.choice(scratch.views), {}
        axes: tuple[Axis, ...] = ()
        for dim in dims:
            chosen[dim], more = self.scratch_index(dim, axes)
            axes += tuple(more)
        writes, indices = how != "read", list(chosen.values())
        require(not writes or (self.may_write and set(self.tiles()) <= set(axes)))
        # The turns of a tile loop must not meet, or the block size would show.
        require(all(other == chosen or not (writes or wrote) for wrote, other in scratch.accesses))
        if self.tiles(self.loops):
            scratch.accesses.append((writes, chosen))
        old = Var(subscript(name, indices), axes, scratch.dtype, SCRATCH_BOUND)
        if how == "read":
            self.define(old)
            return
        value = self.value_over(axes).within(SCRATCH_BOUND).to(scratch.dtype)
        if how == "update":
            value = old.but(f"({old.text} - {value.along(axes)}).clamp(-{SCRATCH_BOUND}, {SCRATCH_BOUND})")
        self.write(name, indices, value, axes)

    def repeats(self) -> int:
        return math.prod(axis.extent for axis in self.roots + self.loops if axis.kind == "scalar")

    def atomic(self) -> None:
        require(self.may_write)
        axes, dtype = self.some_axes(self.tiles()), self.choice(WIDE)
        value = self.value_over(axes, whole=True).within(16).to(dtype)
        require(value.bound * elements(axes) * self.repeats() < LIMIT)
        how, fold = self.choice([("add", "sum"), ("add", "sum"), ("max", "amax"), ("min", "amin")])
        if len(axes) in (1, 2) and self.chance(0.3):
            bins, index = self.extent(40), self.value_over(axes, int32, whole=True).to(int64)
            target = f"{self.tensor(dtype, [bins]).name}, [{index.along(value.axes)} % {bins}]"
            return self.emit(f"hl.atomic_{how}({target}, {value.text})")
        for axis in [axis for axis in axes if self.chance(0.4)][: len(axes) - 1]:
            value = reduced(value, axis, fold).to(dtype)
        indices, shape = self.indices(value.axes, distinct=False)
        target = self.tensor(dtype, shape or [1]).name
        self.emit(f"hl.atomic_{how}({target}, {as_list(indices or ['0'])}, {value.text})")

    def exchange(self) -> None:
        """An atomic whose lanes never meet, so that its old values are settled."""
        require(self.may_write and self.repeats() <= 16)
        axes = self.some_axes(self.tiles())
        how = self.choice(["add", "max", "and", "or", "xor", "xchg", "cas"])
        dtype = self.choice([int32, int64] + [float32, float64] * (how in ("add", "max", "xchg")))
        values = [
            self.value_over(axes, whole=True).within(8).to(dtype).along(axes)
            for _ in range(1 + (how == "cas"))
        ]
        indices, shape = self.indices(
            [*(axis for axis in self.roots if axis.kind == "scalar"), *axes], distinct=True
        )
        text = f"hl.atomic_{how}({self.tensor(dtype, shape).name}, {as_list(indices)}, {', '.join(values)})"
        self.define(Var(text, axes, dtype, 256))


def as_list(indices: Sequence[str]) -> str:
    """Indices as a list, where a slice has to be spelled out."""

    def spell(index: str) -> str:
        is_slice = ":" in index and "None" not in index
        return f"slice({', '.join(part or 'None' for part in index.split(':'))})" if is_slice else index

    return f"[{', '.join(map(spell, indices))}]"


def reduced(value: Var, axis: Axis, fold: str) -> Var:
    """`fold` is `sum`, `amax` or `amin`."""
    text, axes = f"{value.text}.{fold}({value.axes.index(axis)})", tuple(a for a in value.axes if a != axis)
    if fold != "sum":
        return value.but(text, axes=axes)
    dtype, bound = value.dtype if value.dtype.is_floating_point else int64, value.bound * axis.extent
    require(bound <= EXACT.get(dtype, LIMIT))
    error = value.error and value.error * axis.extent + 1e-5 * bound
    return Var(text, axes, dtype, bound, error)
