"""Calls the builder's library, and registers each of its functions under PyTorch's names for it."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch

from ... import _native
from ..dtypes import ir_dtype
from ..registry import FUNCTIONS, implements
from ..values import Block, builder, length, unwrap, wrap

if TYPE_CHECKING:
    from ..._native import Argument

# The library's name, and then PyTorch's other names.
_ALIASES = """
    abs,absolute acos,arccos acosh,arccosh asin,arcsin asinh,arcsinh atan,arctan atan2,arctan2 atanh,arctanh
    cat,concat,concatenate chunk,unsafe_chunk clamp,clip digamma,psi div,divide,true_divide flatten,ravel
    ge,greater_equal gt,greater i0,modified_bessel_i0 i1,modified_bessel_i1 igamma,gammainc igammac,gammaincc
    int_mm,_int_mm le,less_equal lgamma,gammaln lt,less maximum,sym_max minimum,sym_min mm,bmm
    movedim,moveaxis mul,multiply mvlgamma,multigammaln ne,not_equal neg,negative outer,ger sigmoid,expit
    sign,sgn sub,subtract transpose,swapdims trapezoid,trapz trunc,fix vstack,row_stack
"""
# In PyTorch, the results of these share the memory of their first argument.
_VIEWS = """
    adjoint chunk diagonal expand flatten movedim narrow permute reshape select split split_with_sizes squeeze
    swapaxes t tensor_split tensor_split_indices transpose unbind unflatten unfold unsqueeze
"""
# These only move lanes, so they also take the dtypes that blocks hold as bytes.
_MOVES = frozenset(
    f"""{_VIEWS} atleast_1d atleast_2d atleast_3d flip fliplr flipud index_select repeat repeat_interleave
    roll rot90 take tril triu""".split()
)
# In the arguments of these, a tile stands for its length.
_SIZED = frozenset({"eye", "layer_norm", "one_hot", "rms_norm", "unflatten"})


def call(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """The library's function `name`."""
    opaque = args[0].opaque if name in _MOVES and args and isinstance(args[0], Block) else None
    if opaque:
        args = (Block(args[0].value), *args[1:])
    number = length if name in _SIZED else unwrap

    def convert(value: object) -> Argument:
        if value is None or isinstance(value, str):
            return value
        if isinstance(value, (torch.dtype, type)):
            return ir_dtype(value)
        # Values with their positions are a tuple too, for which `unwrap` has an error.
        if isinstance(value, (list, range, tuple)) and not hasattr(value, "values"):
            return list(map(convert, value))
        return number(value)

    def wrapped(result: Any) -> Any:
        return Block(result, opaque) if opaque else wrap(result)

    keywords = [(keyword, convert(value)) for keyword, value in kwargs.items()]
    result = builder().call(name, list(map(convert, args)), keywords)
    if isinstance(result, list):
        return getattr(torch.return_types, name, tuple)(list(map(wrapped, result)))
    return wrapped(result)


def _register() -> None:
    aliases = {names[0]: names for names in (entry.split(",") for entry in _ALIASES.split())}
    views = set(_VIEWS.split())
    for name in _native.function_names():
        is_linalg = name.startswith("linalg_")
        functions = (
            [getattr(torch.linalg, name.removeprefix("linalg_"))] if is_linalg else aliases.get(name, [name])
        )
        implements(*functions, view=name in views)(functools.partial(call, name))
    FUNCTIONS[torch.linalg.matmul] = FUNCTIONS[torch.matmul]
    # It has only the name of `Tensor.unfold`.
    del FUNCTIONS[torch.nn.functional.unfold]


_register()
