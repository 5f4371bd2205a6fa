"""A trace's parameters, where a launch finds each, and the guards under which the trace holds."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch

from .. import exc
from .._guards import Guard, Path, Trace
from .._native import Builder, Value
from .root import Lessons, Options, Retrace
from .sites import BlockSize
from .values import IR_DTYPES, Memory, Shape, unwrap, wrap

if TYPE_CHECKING:
    from .._native import Operand

_INT32 = range(-(1 << 31), 1 << 31)
_INT64 = range(-(1 << 63), 1 << 63)
_VECTOR_BYTES = 16


def vector_multiples(dtype: torch.dtype) -> tuple[int, ...]:
    """The divisors of a stride or a contiguous length that allow wider accesses. Of any other size they
    would only make for more variants.
    """
    return 16, _VECTOR_BYTES // dtype.itemsize


def marked_sizes(tensor: torch.Tensor) -> dict[int, int]:
    """The sizes that were given to `torch._dynamo.mark_static`, by dimension."""
    dims = sorted(getattr(tensor, "_dynamo_static_indices", ()))
    return {dim: tensor.size(dim) for dim in dims}


def _address(tensor: torch.Tensor) -> int:
    """Meta and fake tensors have no memory, so each storage is given a range of its own."""
    with contextlib.suppress(RuntimeError):
        if (storage := tensor.untyped_storage()).device.type == "meta":
            return int((storage._cdata << 64) + tensor.storage_offset() * tensor.element_size())
    return tensor.data_ptr()


class Parameters:
    def __init__(self, builder: Builder, options: Options, lessons: Lessons) -> None:
        self.builder = builder
        self.options = options
        self.specialized: set[int] = set()
        """The values given to `hl.specialize`. A size that equals one is a constant too."""
        self.seen: list[HostTensor] = []
        self._lessons = lessons
        self._block_sizes: dict[int, tuple[int, Value]] = {}
        self._guards: list[Guard] = []
        self._tensors: list[HostTensor] = []
        self._scalars: list[tuple[Path, object]] = []

    def guard(
        self, path: Path, test: Literal["is", "equals", "type", "len", "keys"], expected: object
    ) -> None:
        self._guards.append(Guard(path, test, expected))

    def scalar(self, path: Path, name: str, value: bool | int | float) -> Any:
        """A run-time number of which nothing is known but its type."""
        dtype = "bool" if isinstance(value, bool) else "i64" if isinstance(value, int) else "f64"
        if dtype == "i64" and int(value) not in _INT64:
            raise exc.LimitExceeded(f"`{name}` does not fit in 64 bits", "Pass a smaller int, or a float.")
        return self._add_scalar(path, name, dtype, value, 1)

    def index(self, path: Path, name: str, value: int, multiples: Sequence[int] = (16,)) -> Any:
        """A run-time size, stride or bound. The first of `multiples` that divides it becomes a fact."""
        if int(value) not in _INT32:
            self.need_wide_indices(name)
        multiples = [multiples, multiples[-1:], ()][self.options.generality]
        multiple = next((each for each in multiples if value % each == 0), 1)
        return self._add_scalar(path, name, "i64" if self._lessons.wide else "i32", value, multiple)

    def _add_scalar(self, path: Path, name: str, dtype: str, value: bool | int | float, multiple: int) -> Any:
        self._scalars.append((path, value))
        return wrap(self.builder.add_scalar(name, dtype, value, multiple))

    def block_size(self, path: Path, value: BlockSize) -> Any:
        """A registered block size, or a multiple of one. It keeps the site's axis."""
        site, (numerator, denominator) = value.site, value.form[2:]
        self.guard((*path, ("attr", "form")), "equals", value.form)
        if self._lessons.fixed_block_sizes:
            self.guard(path, "equals", value)
        if site.id not in self._block_sizes:
            size = value * denominator // numerator
            if self._lessons.fixed_block_sizes:
                self._block_sizes[site.id] = size, self.builder.given_block_size(int(size))
            else:
                self._block_sizes[site.id] = size, self.builder.tuned_block_size(*site[:4])
        return wrap(self._block_sizes[site.id][1]) * numerator // denominator

    def learn_from(self, error: Exception) -> bool:
        """Whether `error` may come from a tensor that host code sized by a block size, and `:` over it."""
        if self._lessons.fixed_block_sizes or not isinstance(error, exc.ShapeMismatch):
            return False
        sizes = {size for size, _ in self._block_sizes.values()}
        self._lessons.fixed_block_sizes = any(
            sizes.intersection(each.actual["size"]) for each in self._tensors
        )
        return self._lessons.fixed_block_sizes

    def need_wide_indices(self, name: str) -> None:
        if self._lessons.wide:
            return
        if self.options.index_dtype is not None:
            cause = f"`{name}` is too large for `index_dtype={self.options.index_dtype}`"
            raise exc.InputTensorNumelExceedsIndexType(cause)
        self._lessons.wide = True
        raise Retrace

    def add_tensor(self, tensor: HostTensor) -> int:
        if self._tensors and (first := self._tensors[0]).place != tensor.place:
            raise exc.DeviceMismatch(
                f"`{first.name}` is on {first.place}, but `{tensor.name}` is on {tensor.place}"
            )
        self._tensors.append(tensor)
        return len(self._tensors) - 1

    def finish(self) -> Trace:
        self._assign_alias_sets()
        kernel = self.builder.finish()
        for tensor in self.seen:
            tensor.guard_metadata()
        paths = tuple(path for path, _ in self._scalars)
        for scalar in self.builder.pinned():
            self.guard(paths[scalar], "equals", self._scalars[scalar][1])
        self._guards += [Guard(paths[one], "same", paths[other]) for one, other in self.builder.equated()]
        device = self._tensors[0].place if self._tensors else None
        tensors, warnings = tuple(each.path for each in self._tensors), tuple(self.builder.warnings())
        return Trace(kernel, tensors, paths, tuple(self._guards), device, warnings=warnings)

    def _assign_alias_sets(self) -> None:
        """Tensors whose spans of memory overlap, also through others, share a set."""
        runs: list[list[int]] = []
        end = 0
        for index, tensor in sorted(enumerate(self._tensors), key=lambda each: each[1].span.start):
            if not tensor.span:
                continue
            if not runs or tensor.span.start >= end:
                runs.append([])
            runs[-1].append(index)
            end = max(end, tensor.span.stop)
        for run in runs:
            for index in run:
                self.builder.set_alias_set(index, min(run))


class HostTensor(Memory):
    """A tensor of the host, in device code. It becomes a parameter when it is first accessed."""

    def __init__(self, parameters: Parameters, path: Path, name: str, tensor: torch.Tensor) -> None:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
            cause = f"`{name}` is not a plain strided tensor"
            raise exc.UnsupportedPythonType(
                cause, "Convert it first, with `.to_dense()` or `.resolve_neg()`."
            )
        self.path, self.name, self.place = path, name, tensor.device
        self._parameters = parameters
        self._type, self._dtype = type(tensor), tensor.dtype
        self.actual: dict[Literal["size", "stride"], Sequence[int]]
        self.actual = {"size": tensor.shape, "stride": tensor.stride()}
        self._dims: dict[tuple[Literal["size", "stride"], int], Any] = {}
        self._read: dict[str, object] = {}
        self._param: int | None = None
        self._last_offset = sum(
            (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        length = (self._last_offset + 1) * tensor.element_size() if tensor.numel() else 0
        self.span = range(address := _address(tensor), address + length)
        parameters.seen.append(self)

    def _tensor_param(self) -> int:
        if self._param is None:
            if self._dtype not in IR_DTYPES:
                cause = f"`{self.name}` has dtype {self._dtype}, which kernels cannot use"
                raise exc.UnsupportedPythonType(
                    cause, "Pass a view of it in another dtype: `x.view(torch.uint8)`."
                )
            wide = self._last_offset not in _INT32 and bool(self.span)
            if wide or any(size not in _INT32 for size in self.actual["size"]):
                self._parameters.need_wide_indices(self.name)
            sizes: list[Operand] = list(map(unwrap, self.size()))
            strides: list[Operand] = list(map(unwrap, self.stride()))
            alignment = _VECTOR_BYTES if self.span.start % _VECTOR_BYTES == 0 else self._dtype.itemsize
            # Weights that are mapped from a file can start at any byte, which a CPU accepts.
            if self.span.start % alignment and self.place.type == "cpu":
                alignment = 1
            alias_set = self._parameters.add_tensor(self)
            dtype, builder = IR_DTYPES[self._dtype], self._parameters.builder
            self._param = builder.add_tensor(self.name, dtype, sizes, strides, alignment, wide, alias_set)
        return self._param

    def guard_metadata(self) -> None:
        """Guards what was read of it, where the kernel's signature does not say so already."""
        guard = self._parameters.guard
        if self._param is not None:
            # The signature knows a packed dtype only as bytes.
            implied = ("ndim",) if IR_DTYPES[self._dtype] == "u8" else ("ndim", "dtype")
            self._read = {name: value for name, value in self._read.items() if name not in implied}
        else:
            guard(self.path, "type", self._type)
            for (kind, dim), value in self._dims.items():
                if isinstance(value, int):
                    guard((*self.path, (kind, dim)), "equals", value)
        for name, value in self._read.items():
            guard((*self.path, ("attr", name)), "equals", value)

    def _dim(self, kind: Literal["size", "stride"], dim: int | None) -> Any:
        rank = self.ndim
        if dim is None:
            return Shape(self._dim(kind, each) for each in range(rank))
        if not -rank <= dim < rank:
            raise exc.RankMismatch(f"`{self.name}` has {rank} dimensions, and no dimension {dim}")
        key = (kind, dim % rank)
        if key not in self._dims:
            value, parameters = self.actual[kind][dim], self._parameters
            constant = value == 1 or (value == 0 and kind == "stride") or value in parameters.specialized
            if not constant and not parameters.options.static_shapes:
                matters = kind == "stride" or self.actual["stride"][dim] == 1
                multiples = vector_multiples(self._dtype) if matters else ()
                value = parameters.index((*self.path, key), f"{self.name}_{kind}{key[1]}", value, multiples)
            self._dims[key] = value
        return self._dims[key]

    def size(self, dim: int | None = None) -> Any:
        return self._dim("size", dim)

    def stride(self, dim: int | None = None) -> Any:
        return self._dim("stride", dim)

    @property
    def shape(self) -> Any:
        return self.size()

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        self._read["dtype"] = self._dtype
        return self._dtype

    @property
    def device(self) -> torch.device:
        if self._param is None:
            self._read["device"] = self.place
        return self.place

    @property
    def ndim(self) -> int:
        self._read["ndim"] = rank = len(self.actual["size"])
        return rank

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> Any:
        count = 1
        for size in self.size():
            count = count * size
        return count

    def element_size(self) -> int:
        return self.dtype.itemsize

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def is_contiguous(self) -> bool:
        step = 1
        for size, stride in zip(self.size()[::-1], self.stride()[::-1], strict=True):
            if size != 1 and stride != step:
                return False
            step = step * size
        return True

    ndimension, nelement, itemsize = dim, numel, property(element_size)

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    def __len__(self) -> int:
        return int(self.size(0))

    def __repr__(self) -> str:
        return f"<host tensor {self.name}>"
