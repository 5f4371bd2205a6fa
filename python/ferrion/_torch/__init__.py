"""Kernels in PyTorch's graphs: a call under `torch.compile`, `torch.export` or `make_fx` becomes one custom
operator. That makes an ordinary call, so results, tuning and caching are the same in and out of a graph.

Importing this adds all that to `Kernel`.
"""

from __future__ import annotations

import contextlib
import gc
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, is_fake

from .. import _native, exc
from .._autograd import BatchedAllocations
from .._kernel import Kernel
from .._record import HostValues, Launch, Recorder
from .._tensors import find
from .nodes import WithNodes
from .operators import is_making_graph, record_call
from .packing import Leaves, pack, tensors_in
from .tokens import register


def _call_traced(kernel: Kernel[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For a call under a mode, or on tensors without memory. `NotImplemented` if it should run as usual."""
    if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        cause = f"`torch.jit.trace` cannot record the kernel `{kernel.name}`"
        raise exc.Unsupported(
            cause, "Use `torch.export.export` or `torch.compile`.", kernel.host_code.locations[0]
        )
    empty = [each for each in find(torch.Tensor, [args, kwargs]) if each.is_meta or is_fake(each)]
    if is_making_graph() or not all(map(_has_fixed_sizes, empty)):
        leaves = Leaves()
        return record_call(kernel.token, pack((args, kwargs), leaves), leaves.tensors, leaves.numbers)
    if not empty:
        return (
            _transformed(kernel, args, kwargs)
            if torch._C._are_functorch_transforms_active()
            else NotImplemented
        )
    with getattr(empty[0], "fake_mode", contextlib.nullcontext()):
        return _shapes_only(kernel, args, kwargs)


def _transformed(kernel: Kernel[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A call inside `torch.vmap` or another transform of `torch.func`. Host code runs on its wrappers."""
    with BatchedAllocations(list(tensors_in([args, kwargs]))):
        return kernel.binding(args, kwargs).run(kernel.host_code.host, args, kwargs)


def _has_fixed_sizes(tensor: torch.Tensor) -> bool:
    """Whether it is a meta tensor, or a fake one that no tracer made."""
    return tensor.fake_mode.shape_env is None if isinstance(tensor, FakeTensor) else not is_fake(tensor)


def _shapes_only(kernel: Kernel[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs host code, under the kernel's first config if it has one, and launches nothing."""
    config = kernel.configs[0] if kernel.configs else {}
    recorder = _WithNodes(kernel, [args, kwargs], HostValues({}, dict(config)))
    result = recorder.run(kernel.host_code, args, kwargs)
    if not recorder.sites or "block_sizes" not in config:
        return result
    traces = [step.trace for step in recorder.recording.steps if isinstance(step, Launch)]
    sites = sorted({*recorder.sites, *(site for trace in traces for site, *_ in trace.kernel.sites())})
    values = HostValues(dict(zip(sites, config["block_sizes"], strict=False)), dict(config))
    return _WithNodes(kernel, [args, kwargs], values).run(kernel.host_code, args, kwargs)


class _WithNodes(WithNodes, Recorder):
    def __init__(self, kernel: Kernel[Any], arguments: object, values: HostValues) -> None:
        super().__init__(kernel.name, arguments, values)
        self.kernel = kernel


def _show_to_dynamo() -> None:
    """Gives `Kernel` a `__call__` in Python, for Dynamo to trace, and keeps the native one for eager calls.

    Assigning the attribute would replace the type's call slot too, and slow every call down.
    """

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            # Not before, since it imports Dynamo, which takes seconds.
            from .dynamo import call

            return call(self.token, args, kwargs)
        return _native.Dispatcher.__call__(self, *args, **kwargs)

    (namespace,) = gc.get_referents(vars(Kernel))
    namespace["__call__"] = __call__


_show_to_dynamo()
Kernel.on_creation.append(register)
# This assignment also clears the interpreter's cache of the class's attributes.
Kernel.call_traced = staticmethod(_call_traced)
