"""Runs a printed module in Triton's interpreter, mended where that differs from a GPU.

As it comes, it truncates to bfloat16, multiplies the bits of one, lacks `libdevice`, counts a loop in
Python's integers, and calls a combiner once for each element. It also replaces parts of `triton.language`
while it runs, so one launch runs at a time, and all is put back afterwards.
"""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import functools
import inspect
import itertools
import math
import textwrap
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import triton.language as tl
from triton.language import core  # noqa: F401 (`_mended` says why)
from triton.language.extra import libdevice
from triton.runtime import interpreter as stock
from triton.runtime.jit import JITFunction

from .. import exc
from .compiler import Module
from .narrow_floats import Array, rounded, widened

_builder = stock.interpreter_builder
_lock = threading.RLock()

_SAME_IN_NUMPY = "cosh exp exp2 expm1 fmod log log10 log1p sinh tan tanh trunc".split()  # noqa: SIM905
_LIBDEVICE: dict[str, Callable[..., Array]] = {
    **{name: getattr(np, name) for name in _SAME_IN_NUMPY},
    **{
        f"a{name}": getattr(np, f"arc{name}")
        for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")
    },
    "pow": np.power,
    "nearbyint": np.rint,
    "erfc": np.vectorize(math.erfc),
    "lgamma": np.vectorize(lambda x: math.inf if x <= 0 and x == np.floor(x) else math.lgamma(x)),
}


class _Failed(Exception):
    """A device assertion, with its message."""


def load(source: str, entry: str) -> Callable[[int, Sequence[int]], str | None]:
    """The launcher gives the message of an assertion that has failed."""
    module = Module.load(source, entry)

    def launch(blocks: int, words: Sequence[int]) -> str | None:
        with _lock, _mended(), np.errstate(all="ignore"):
            rest = iter(words)
            arguments = [_argument(name, rest) for name, _ in module.signature]
            _builder.set_grid_dim(blocks, 1, 1)
            try:
                for block in range(blocks):
                    _builder.set_grid_idx(block, 0, 0)
                    module.function(*arguments)
            except _Failed as failure:
                return str(failure)
        return None

    return launch


def _tensor(data: Array, dtype: Any, shape: Sequence[int] = ()) -> Any:
    handle = stock.TensorHandle(np.ascontiguousarray(data).reshape(shape or 1), dtype)
    return tl.tensor(handle, tl.block_type(dtype, list(shape)) if shape else dtype)


def _argument(name: str, words: Iterator[int]) -> Any:
    dtype = tl.str_to_ty(name, None)
    if not name.startswith("tensordesc"):
        return _tensor(np.array([next(words)], np.uint64).view(stock._get_np_dtype(dtype))[:1], dtype)
    block = [int(side) for side in dtype.block_type.shape]
    start = _argument(f"*{dtype.block_type.element_ty.name.replace('uint', 'u').replace('int', 'i')}", words)
    sizes, strides = (list(itertools.islice(words, len(block))) for _ in range(2))
    return tl.make_tensor_descriptor(start, sizes, strides, block)


@contextlib.contextmanager
def _mended() -> Iterator[None]:
    options = dataclasses.replace(_builder.options, debug=True, sanitize_overflow=False)
    with contextlib.ExitStack() as undo:
        # It patches the modules that it finds among a function's globals, which are `tl` and `core`.
        undo.callback(stock._patch_lang(_mended.__wrapped__).restore)  # type: ignore[attr-defined]
        combining = {
            "reduce": _whole(_reduce, tl.reduce),
            "associative_scan": _whole(_scan, tl.associative_scan),
        }
        mends: list[tuple[object, dict[str, Any]]] = [
            (JITFunction, {"__call__": _call}),
            (stock.InterpretedFunction, {"__call__": _call}),
            (tl.tensor, {"__index__": lambda self: self.handle.data.item()}),
            (tl, {"range": _range, **combining}),
            (libdevice, {name: _elementwise(function) for name, function in _LIBDEVICE.items()}),
            (tl.extra.cuda, {"globaltimer": _clock}),
            (tl.extra.hip, {"memrealtime": lambda: _clock() // 10}),
            (_builder, _builder_mends() | {"options": options}),
        ]
        for owner, members in mends:
            undo.enter_context(mock.patch.multiple(owner, **members))
        yield


def _call(function: Any, *args: Any, **kwargs: Any) -> Any:
    """It serves both kinds of function, as Triton may have been imported before TRITON_INTERPRET was set."""
    return _rewritten(function.fn)(*args, **kwargs)


@functools.lru_cache(maxsize=256)
def _rewritten(function: Callable[..., Any]) -> Any:
    return stock.FunctionRewriter(function).rewrite_ast()


def _range(*bounds: Any, **_keywords: Any) -> Iterator[Any]:
    is_wide = any(getattr(bound, "dtype", None) == tl.int64 for bound in bounds)
    return (tl.full([], index, tl.int64 if is_wide else tl.int32) for index in range(*bounds))


def _clock() -> Any:
    return tl.full([], time.monotonic_ns(), tl.int64)


def _elementwise(function: Callable[..., Array]) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        blocks = [stock.interpreter_semantic.to_tensor(operand) for operand in operands]
        result = function(*(block.handle.data.astype(np.float64) for block in blocks))
        shape = result.shape if any(len(block.shape) for block in blocks) else ()
        return _tensor(result.astype(blocks[0].handle.data.dtype), blocks[0].dtype, shape)

    return apply


def _builder_mends() -> dict[str, Any]:
    cast, dot, update, swap = (
        _builder.cast_impl,
        _builder.create_dot,
        _builder.create_atomic_rmw,
        _builder.create_atomic_cas,
    )

    def convert(source: Any, to: Any, _rounding: object = None) -> Any:
        numbers, dtype = widened(source.data, source.dtype.scalar.name), to.scalar
        if dtype.is_floating():
            return stock.TensorHandle(rounded(numbers, dtype.name), dtype)
        return cast(source, to)

    def multiply(lhs: Any, rhs: Any, acc: Any, *options: Any) -> Any:
        return dot(convert(lhs, acc.dtype), convert(rhs, acc.dtype), acc, *options)

    def spread(block: Any, scalar: Any, splat: Any = _builder.create_splat) -> Any:
        # It labels a comparison's result with the operands' dtype.
        return splat(block, stock.TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)

    def check(condition: Any, message: str) -> None:
        if not condition.data.all():
            raise _Failed(message)

    def refuse(*_arguments: Any) -> None:
        raise exc.Unsupported("Triton's interpreter cannot run inline PTX", "Run the kernel on a GPU.")

    def add_halves(pointers: Any, values: Any, mask: Any) -> Any:
        old = np.zeros(values.data.shape, values.data.dtype)
        for lane in map(tuple, np.argwhere(mask.data)):
            pointer, value = (_tensor(it.data[lane], it.dtype.scalar) for it in (pointers, values))
            found = tl.load(pointer)
            tl.store(pointer, (found.to(tl.float32) + value.to(tl.float32)).to(value.dtype))
            old[lane] = found.handle.data.item()
        return stock.TensorHandle(old, values.dtype)

    def atomic(op: Any, pointers: Any, values: Any, mask: Any, *ordering: Any) -> Any:
        is_half = values.dtype.scalar.primitive_bitwidth == 16
        return (
            add_halves(pointers, values, mask)
            if is_half
            else update(op, pointers, values.clone(), mask, *ordering)
        )

    return {
        "cast_impl": convert,
        "create_fp_to_fp": convert,
        "create_dot": multiply,
        "create_splat": spread,
        "create_assert": check,
        "create_inline_asm": refuse,
        "create_atomic_rmw": atomic,
        # It takes the arrays of an atomic for contiguous ones.
        "create_atomic_cas": lambda at, old, new, *ordering: swap(at, old.clone(), new.clone(), *ordering),
    }


# Reductions and scans, by a combiner that is called on whole blocks.

Combine = Callable[[list[Array], list[Array]], list[Array]]


def _whole(method: Callable[..., list[Array]], by_element: Callable[..., Any]) -> Callable[..., Any]:
    def apply(input: Any, axis: Any, combine_fn: Any, *args: Any, **kwargs: Any) -> Any:
        if axis is None or kwargs.get("keep_dims") or _branches(combine_fn.fn):
            return by_element(input, axis, combine_fn, *args, **kwargs)
        blocks = input if isinstance(input, tuple) else (input,)

        def combine(left: list[Array], right: list[Array]) -> list[Array]:
            parts = [
                _tensor(data, it.dtype, data.shape) for data, it in zip(left + right, blocks * 2, strict=True)
            ]
            joined = combine_fn(*parts)
            joined = joined if isinstance(joined, tuple) else (joined,)
            return [np.broadcast_to(part.handle.data, left[0].shape) for part in joined]

        arrays = [np.moveaxis(block.handle.data, axis, 0) for block in blocks]
        arrays = method(arrays, axis, combine, *args, **kwargs)
        results = tuple(_tensor(data, it.dtype, data.shape) for data, it in zip(arrays, blocks, strict=True))
        return results if isinstance(input, tuple) else results[0]

    return apply


@functools.lru_cache(maxsize=256)
def _branches(function: Callable[..., Any]) -> bool:
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function))))
    return any(isinstance(node, (ast.If, ast.IfExp, ast.For, ast.While)) for node in nodes)


def _reduce(arrays: list[Array], _axis: int, combine: Combine, keep_dims: bool = False) -> list[Array]:
    while len(arrays[0]) > 1:
        arrays = combine([it[0::2] for it in arrays], [it[1::2] for it in arrays])
    return [it[0] for it in arrays]


def _scan(arrays: list[Array], axis: int, combine: Combine, reverse: bool = False) -> list[Array]:
    way, distance = -1 if reverse else 1, 1
    arrays = [it[::way] for it in arrays]
    while distance < len(arrays[0]):
        # A block's lengths are powers of two, so the first lanes are combined too, and then put back.
        joined = combine([np.roll(it, distance, 0) for it in arrays], arrays)
        arrays = [
            np.concatenate([old[:distance], new[distance:]]) for old, new in zip(arrays, joined, strict=True)
        ]
        distance *= 2
    return [np.moveaxis(it[::way], 0, axis) for it in arrays]
