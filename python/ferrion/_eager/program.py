"""The program that is running: its builder, its tensors, and the values of what it has computed."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any

import torch

from .. import _native, exc
from .._trace.context import current
from .._trace.dtypes import TORCH_DTYPES
from .._trace.parameters import HostTensor, Parameters
from .._trace.root import CallPath, Lessons, Options, Root
from .._trace.sites import BlockSize
from .._trace.torch_settings import TorchSettings
from .._trace.tracer import new_builder
from .._trace.updates import check_updates_were_read
from .._trace.values import Block, builder, unwrap
from .values import RealBlock, RealScalar, dispatch_eagerly


class Copies:
    """Programs run on the CPU, so they work on copies of a GPU's storages."""

    def __init__(self) -> None:
        self._storages: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cpu:
            return tensor
        storage = tensor.untyped_storage()
        if storage._cdata not in self._storages:
            self._storages[storage._cdata] = storage, storage.cpu()  # type: ignore[no-untyped-call]
        view = torch.empty(0, dtype=tensor.dtype, device="cpu")
        return view.set_(
            self._storages[storage._cdata][1], tensor.storage_offset(), tensor.shape, tensor.stride()
        )

    def write_back(self) -> None:
        for storage, copy in self._storages.values():
            storage.copy_(copy)


class _Tensor(HostTensor):
    def __init__(self, program: Program, name: str, tensor: torch.Tensor) -> None:
        self._program, self._kept = program, (tensor, program.copies.of(tensor))
        super().__init__(program.parameters, (), name, self._kept[1])

    def as_parameter(self) -> int:
        is_new, parameter = self.parameter is None, super().as_parameter()
        if is_new:
            self._program.machine.add_address(self.span.start)
        return parameter

    def store_block(self, index: object, value: object, mask: object = None) -> None:
        super().store_block(index, value, mask)
        self._program.catch_up()


class Program:
    """`begin` makes it the next one of a root loop. `size_for(site, extent)` gives a block size that `sizes`
    lacks.
    """

    dispatch = staticmethod(dispatch_eagerly)

    def __init__(
        self,
        root: Root,
        options: Options,
        lessons: Lessons,
        names: Mapping[int, str],
        sizes: dict[int, int],
        size_for: Callable[[int, int], int],
    ) -> None:
        self.code, self._location = root.code, root.location
        index_dtype = torch.int64 if lessons.wide else torch.int32
        self._options = options._replace(static_shapes=True, index_dtype=index_dtype)
        self._lessons, self._names, self._sizes, self._size_for = lessons, names, sizes, size_for
        self._settings = TorchSettings(options)
        self.copies = Copies()
        self.paused: tuple[FrameType, int] | None = None
        """The frame and the line of the last `breakpoint()`."""
        self.begin([])

    def begin(self, position: Sequence[int]) -> None:
        self.builder = new_builder(self._options, self._lessons, self._settings, self._location)
        self.machine = _native.Eager(self.builder, self._sizes, position)
        self.parameters = Parameters(self.builder, self._options, self._lessons, self._location)
        self._tensors: dict[int, _Tensor] = {}
        self._draws: collections.Counter[CallPath] = collections.Counter()

    def end(self) -> None:
        self.catch_up()
        check_updates_were_read()

    def catch_up(self) -> bool:
        return self.machine.catch_up(builder())

    def decide(self, condition: Any) -> bool:
        return self.machine.decide(builder(), unwrap(condition))

    def need_size(self, site: int, extent: int) -> None:
        if site not in self._sizes:
            self.machine.set_block_size(site, self._size_for(site, extent))

    def adopt(self, value: Any) -> Any:
        """A host tensor as device code indexes it. Anything else stays as it is."""
        if not isinstance(value, torch.Tensor) or isinstance(value, Block):
            return value
        if id(value) not in self._tensors:
            with torch._C.DisableTorchFunction():
                self._tensors[id(value)] = _Tensor(self, self._names.get(id(value), "a tensor"), value)
        return self._tensors[id(value)]

    def with_axes(self, value: Any) -> Any:
        """`value`, in which each registered block size stands for its axis."""
        if isinstance(value, BlockSize):
            return self.parameters.block_size((), value)
        if type(value) in (tuple, list) and any(isinstance(each, BlockSize) for each in value):
            return type(value)(map(self.with_axes, value))
        return value

    def show(self, value: _native.Value, opaque: torch.dtype | None) -> RealBlock | RealScalar | None:
        """A new block or scalar that knows its numbers, which those of a combine function do not."""
        if (found := self.machine.read(builder(), value)) is None:
            return None
        data, shape, valid = found
        with torch._C.DisableTorchFunction():
            lanes = torch.frombuffer(data, dtype=opaque or TORCH_DTYPES[value.dtype]).view(shape)
            if value.is_scalar:
                (scalar := object.__new__(RealScalar)).plain = lanes.item()
                return scalar
            lanes = lanes[tuple(map(slice, valid))].contiguous()
            block = torch.Tensor._make_subclass(RealBlock, lanes)
            block.lanes, block.home = lanes, self._lessons.device
            return block

    def seed(self, path: CallPath, generator: torch.Generator | None) -> int:
        """The one that the trace has for this call of a random function, or else a new one."""
        self._draws[path] += 1
        with torch._C.DisableTorchFunction():
            if seeds := self._lessons.draws.get(path):
                return seeds[(self._draws[path] - 1) % len(seeds)]()
            return int(torch.randint((1 << 63) - 1, [], generator=generator, device=self._lessons.device))

    def check_addresses(self) -> None:
        if current().device.type != "cpu":
            cause = "the eager mode cannot follow addresses in GPU memory"
            raise exc.Unsupported(cause, "Pass CPU tensors, or turn `ref_mode` off.")
