"""Host code's operators as kernels, since an exported function has no PyTorch to call.

An operator that works element by element, or along some dimensions, is the same function on blocks: the
other dimensions are tiled. Any other is first taken apart by PyTorch's own decomposition.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table

from .. import language as hl
from .._kernel import kernel
from .._record import Fill, Operator
from .._tensors import find, replace

_aten, _prims = torch.ops.aten, torch.ops.prims
_NAMESPACES = (torch, torch.nn.functional, torch.special)
_COPIES = {_aten.clone: 0, _aten._to_copy: 0, _aten.copy_: 1, _aten.fill_: 1, _prims.copy_to: 1}
"""Each with the position of its source."""
_DRAWS = {_aten.rand, _aten.rand_like, _aten.randn, _aten.randn_like, _aten.randint, _aten.randint_like}

Launcher = Callable[..., None]
"""Takes a kernel and its arguments."""


@kernel(static_shapes=True)
def tiled(results: Any, operands: Any, compute: Any, rank: int) -> None:
    """Tiles the first `rank` dimensions, and takes the rest whole."""
    sizes = [*results[0].shape[:rank]]
    for tile in hl.tile(sizes):
        blocks = compute(tile, *[operand[(*tile, ...)] for operand in operands])
        for result, block in zip(results, blocks if isinstance(blocks, tuple) else (blocks,), strict=False):
            result[(*tile, ...)] = block


def perform(step: Fill | Operator, launch: Launcher, next_seed: Callable[[], tuple[Any, int]]) -> None:
    """Writes the step's results. Raises `NotImplementedError`, or the tracer's error, if it cannot."""

    def each(result: torch.Tensor, operands: Sequence[torch.Tensor], compute: Any) -> None:
        shape = result.shape or (1,)
        launch(tiled, [result.expand(shape)], [x.expand(shape) for x in operands], compute, len(shape))

    def fill(result: torch.Tensor, value: Any, dtype: torch.dtype) -> None:
        each(result, [], lambda tile: hl.full(tile, value, dtype))

    if isinstance(step, Fill):
        return fill(step.tensor, step.value, step.tensor.dtype)
    overload, results = step.overload, list(find(torch.Tensor, step.result))
    operator, arguments = overload.overloadpacket, _arguments(step)
    operands = list(find(torch.Tensor, arguments))
    if not results:
        raise NotImplementedError
    result, dtype = results[0], results[0].dtype
    if not any(each.numel() for each in results):
        return None
    if operator in _COPIES:
        return each(result, [step.args[_COPIES[operator]]], lambda _, block: block.to(dtype))
    if operator is _aten.scalar_tensor:
        return fill(result, step.args[0], dtype)
    if operator in (_aten.arange, _prims.iota):
        start, stride = arguments.get("start", 0), arguments.get("step", 1)
        return each(result, [], lambda tile: (tile[0].index.long() * stride + start).to(dtype))
    if operator is _aten.cat:
        return _concatenate(result, step.args[0], arguments.get("dim", 0))
    if operator in _DRAWS:
        flat = result.as_strided([result.numel()], [1])
        return each(flat, [], _random(operator.__name__, arguments, dtype, *next_seed()))
    if torch.Tag.nondeterministic_seeded in overload.tags:
        raise NotImplementedError
    arguments = replace(torch.Tensor, arguments, lambda _: None)
    name = operator.__name__.strip("_")
    function = next((getattr(space, name) for space in _NAMESPACES if hasattr(space, name)), None)
    if function and torch.Tag.pointwise in overload.tags:
        return each(result, operands, lambda _, *blocks: _call(function, arguments, blocks).to(dtype))
    names = {
        argument.name
        for other in operator.overloads()
        for argument in getattr(operator, other)._schema.arguments
    }
    if function and "dim" in names and len(operands) == 1:
        return _along(function, arguments, operands[0], results, "keepdim" in names, launch)
    if overload not in decomposition_table:
        raise NotImplementedError
    parts = find(torch.Tensor, decomposition_table[overload](*step.args, **step.kwargs))
    for result, part in zip(results, parts, strict=True):
        result.copy_(part)
    return None


def _arguments(step: Operator) -> dict[str, Any]:
    """By their names in the schema, leaving out those that say nothing."""
    schema = step.overload._schema.arguments
    given = dict(zip((each.name for each in schema), step.args, strict=False)) | step.kwargs
    silent = [each.name for each in schema if each.is_out or each.name == "half_to_float"]
    return {name: value for name, value in given.items() if name not in silent and value is not None}


def _call(function: Any, arguments: dict[str, Any], blocks: Sequence[Any], **more: Any) -> Any:
    """Blocks fill the gaps in `arguments`. Those up to `self` go by position, having other names here."""
    remaining = iter(blocks)
    given = {name: next(remaining) if value is None else value for name, value in arguments.items()} | more
    leading = list(given)[: list(given).index("self") + 1 if "self" in given else 0]
    return function(*[given.pop(name) for name in leading], **given)


def _along(
    function: Any,
    arguments: dict[str, Any],
    operand: torch.Tensor,
    results: Sequence[torch.Tensor],
    can_reduce: bool,
    launch: Launcher,
) -> None:
    """The operator's dimensions go last and become one, so that it is a function of rows."""
    given = arguments.pop("dim", [] if can_reduce else -1)
    dims = sorted({dim % max(operand.ndim, 1) for dim in ([given] if isinstance(given, int) else given)})
    dims = dims or list(range(operand.ndim))
    kept = [dim for dim in range(operand.ndim) if dim not in dims]
    sizes = [operand.size(dim) for dim in kept]

    def rows(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.ndim < operand.ndim:
            return tensor.view(1, *sizes, 1)
        length = math.prod(tensor.size(dim) for dim in dims)
        return tensor.permute([*kept, *dims]).reshape(1, *sizes, length)

    more = {"dim": -1, "keepdim": True} if can_reduce else {"dim": -1}
    compute = lambda _, block: _call(function, arguments, [block], **more)  # noqa: E731
    launch(tiled, list(map(rows, results)), [rows(operand)], compute, 1 + len(kept))


def _concatenate(result: torch.Tensor, parts: Sequence[torch.Tensor], dim: int) -> None:
    start = 0
    for part in (each for each in parts if each.numel()):
        result.narrow(dim, start, part.size(dim)).copy_(part)
        start += part.size(dim)


def _random(name: str, arguments: dict[str, Any], dtype: torch.dtype, seed: Any, draw: int) -> Any:
    """Each draw has its own range of the seed's numbers."""
    low, high = arguments.get("low", 0), arguments.get("high", 1)
    below_one = 1 - torch.finfo(dtype).eps / 2 if dtype.is_floating_point else 0.0

    def compute(tile: Any) -> Any:
        a, b, c, _ = hl.rand4x(seed, tile[0].index.long() + draw * (1 << 48))
        if name.startswith("randint"):
            bits = (a * 2**24).long() << 39 | (b * 2**24).long() << 15 | (c * 2**15).long()
            return bits % (high - low) + low
        if name.startswith("randn"):
            return (-2 * (1 - a).log()).sqrt() * (2 * math.pi * b).cos()
        return a.clamp(max=below_one)

    return compute
