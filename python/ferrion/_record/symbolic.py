"""Records host code on fake tensors, some of whose sizes are symbols. Each branch on one becomes a condition.

Importing this takes seconds, so those who need it import it late.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from sympy import Eq, Integer, sympify  # type: ignore[import-untyped]
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, statically_known_true

from .. import exc
from .._guards import Guard, Trace, follow
from .._host import HostCode
from .._integers import SYMBOLIC, example
from .._tensors import find
from .._trace.sites import BlockSize, Site
from .recorder import HostValues, Recorder
from .recording import Expr

_FUNCTIONS = {
    **{
        "Add": "add",
        "Mul": "mul",
        "Min": "min",
        "Max": "max",
        "FloorDiv": "floordiv",
        "CleanDiv": "floordiv",
    },
    **{"Mod": "mod", "PythonMod": "mod", "Pow": "pow", "PowByNatural": "pow", "FloatPow": "pow"},
    **{"IntTrueDiv": "div", "FloatTrueDiv": "div", "OpaqueUnaryFn_sqrt": "sqrt"},
    **{"FloorToInt": "floor", "CeilToInt": "ceil", "And": "and", "Or": "or", "Not": "not"},
    **{"Equality": "eq", "Unequality": "ne", "StrictLessThan": "lt", "LessThan": "le"},
}
"""The program's function for each of SymPy's classes."""
_REVERSED = ("GreaterThan", "StrictGreaterThan")


class DependsOnData(Exception):
    """A number has no expression, since the contents of a tensor decide it."""


class _Guards(list[Any]):
    """PyTorch's list of conditions, which here notes the user's line for each."""

    def __init__(self, locate: Callable[[], exc.Location | None]) -> None:
        self._locate = locate
        self.locations: list[exc.Location | None] = []

    def append(self, guard: Any) -> None:
        super().append(guard)
        self.locations.append(self._locate())


class _Hasty(ShapeEnv):
    """Notes a condition as it is met. SymPy would first try to prove it, in most of a graph's time."""

    def __init__(self) -> None:
        super().__init__(duck_shape=False)
        self.unproven: dict[Any, None] = {}

    def evaluate_expr(self, orig_expr: Any, hint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(hint, bool) and orig_expr.free_symbols and _is_plain(orig_expr):
            holds = orig_expr if hint else ~orig_expr
            # An equality with a simple side lets PyTorch replace a symbol, or divide it exactly.
            if not isinstance(holds, Eq) or all(side.is_Add or side.is_Mul for side in holds.args):
                self.unproven[holds] = None
                return sympify(hint)
        return super().evaluate_expr(orig_expr, hint, *args, **kwargs)


def _is_plain(expr: Any) -> bool:
    is_known = type(expr).__name__ in (*_FUNCTIONS, *_REVERSED)
    return bool(expr.is_Atom or (is_known and all(map(_is_plain, expr.args))))


class _BlockSize(BlockSize):
    """PyTorch's symbols compute with plain ints only, and leave any other to its own methods."""

    __hash__ = BlockSize.__hash__


def _add_method(name: str, function: Callable[[Any, Any], Any]) -> None:
    def method(self: _BlockSize, other: Any) -> Any:
        if isinstance(other, SYMBOLIC):
            return function(int(self), other)
        result = getattr(BlockSize, name)(self, other)
        return _BlockSize(result, result.site, *result.form[2:]) if isinstance(result, BlockSize) else result

    setattr(_BlockSize, name, method)


for _name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "eq", "ne", "lt", "le", "gt", "ge"):
    _add_method(f"__{_name}__", _function := getattr(operator, _name))
    if hasattr(int, f"__r{_name}__"):
        _add_method(f"__r{_name}__", functools.partial(lambda function, a, b: function(b, a), _function))


class SymbolicRecorder(Recorder):
    def __init__(self, name: str, values: HostValues | None = None, is_hasty: bool = False) -> None:
        """If it `is_hasty`, its conditions include some that always hold, and most have no location."""
        super().__init__(name, (), values)
        self.variables: list[tuple[str, str]] = []
        self._symbols: dict[Any, tuple[int, torch.SymInt]] = {}
        self._shapes: Any = _Hasty() if is_hasty else ShapeEnv(duck_shape=False)
        self._guards = self._shapes.guards = _Guards(self.location)
        self.fakes = FakeTensorMode(shape_env=self._shapes, allow_non_fake_inputs=True)

    def variable(self, name: str, dtype: str) -> Expr:
        self.variables.append((name, dtype))
        return "variable", len(self.variables) - 1

    def symbol(self, name: str, value: int, is_size: bool = True) -> Any:
        """A new variable, as host code sees it. A size is at least 2, or else stays a plain int."""
        index = len(self.variables)
        self.variable(name, "i64")
        if is_size and value < 2:
            return value
        create = self._shapes.create_symbol if is_size else self._shapes.create_unspecified_symbol
        symbol = create(value, ConstantSource(f"variable{index}"), DimDynamic.DYNAMIC)
        self._symbols[symbol] = index, self._shapes.create_symintnode(symbol, hint=value)
        return self._symbols[symbol][1]

    def adopted(self, expr: Any, values: Mapping[Any, Any]) -> Any:
        """Another tracer's integer expression, in which `values` of this recorder stand for the symbols."""
        used = {symbol: values[symbol] for symbol in expr.free_symbols}
        own = expr.xreplace(
            {at: it.node.expr if isinstance(it, SYMBOLIC) else Integer(it) for at, it in used.items()}
        )
        hint = int(expr.xreplace({symbol: Integer(example(value)) for symbol, value in used.items()}))
        return self._shapes.create_symintnode(own, hint=hint) if own.free_symbols else hint

    def argument(
        self, like: torch.Tensor, sizes: Sequence[Any], stride: Callable[[int], Any], offset: int = 0
    ) -> torch.Tensor:
        """A tensor of these sizes that is dense wherever `like` is. `stride(dim)` gives its other strides."""
        strides: dict[int, Any] = {}
        theirs = ours = 1
        for dim in sorted(reversed(range(like.ndim)), key=lambda dim: example(like.stride(dim))):
            strides[dim] = ours if statically_known_true(like.stride(dim) == theirs) else stride(dim)
            theirs, ours = like.stride(dim) * like.size(dim), strides[dim] * sizes[dim]
        layout = sizes, [strides[dim] for dim in range(like.ndim)]
        with self.fakes:
            tensor = torch.empty_strided(*layout, dtype=like.dtype, device=like.device)
            if offset:
                length = tensor.untyped_storage().nbytes() // like.element_size() + offset
                tensor = tensor.new_empty(length).as_strided(*layout, offset)
        self.recording.add_buffer(tensor, is_given=True)
        return tensor

    def run(self, code: HostCode, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with self.fakes:
            return super().run(code, args, kwargs)

    def block_size(self, site_id: int, *bounds: Any) -> Any:
        site = self.sites[site_id] = Site.register(site_id, *bounds)
        return _BlockSize(self.size_at(site), site, 1, 1)

    def size_at(self, site: Site) -> int:
        return self.values.size(site)

    def assume_guards(self, trace: Trace, inputs: tuple[Any, ...]) -> list[Guard]:
        """Makes conditions of the symbols that a trace compiled in, and gives its guards on other numbers."""
        others = []
        for guard in (each for each in trace.guards if each.test in ("equals", "same")):
            found, expected = follow(guard.path, inputs), guard.expected
            expected = follow(expected, inputs) if guard.test == "same" else expected  # type: ignore[arg-type]
            if any(True for _ in find(SYMBOLIC, [found, expected])):  # type: ignore[arg-type]
                bool(found == expected)
            else:
                others.append(guard)
        return others

    def express(self, number: Any) -> Expr:
        """What the program has no function for is worked out for this call, which pins its symbols."""
        if not isinstance(number, SYMBOLIC):
            return number  # type: ignore[no-any-return]
        return self._translated(number.node.expr)

    def conditions(self) -> list[tuple[Expr, exc.Location | None]]:
        """All that has been assumed so far, but that sizes are at least 2."""
        pairs = zip(self._guards, self._guards.locations, strict=True)
        found = [(self._translated(guard.expr), where) for guard, where in pairs]
        return found + [(self._translated(each), None) for each in getattr(self._shapes, "unproven", ())]

    def pinned_at(self, symbol: torch.SymInt) -> tuple[bool, exc.Location | None]:
        """Whether only one value of a symbol meets the conditions, and the last line that asked about it."""
        (original,) = (key for key, (_, each) in self._symbols.items() if each is symbol)
        pairs = zip(self._guards, self._guards.locations, strict=True)
        asked = [where for guard, where in pairs if original in guard.expr.free_symbols]
        return symbol.node.expr.is_number, asked[-1] if asked else None

    def _translated(self, expr: Any) -> Expr:
        if not expr.free_symbols <= self._symbols.keys():
            raise DependsOnData
        if expr in self._symbols:
            return "variable", self._symbols[expr][0]
        if not expr.free_symbols:
            return int(expr) if expr.is_Integer else float(expr) if expr.is_number else bool(expr)
        kind = type(expr).__name__
        if kind in _REVERSED:
            return self._translated(expr.reversed)
        if kind == "ToFloat":
            return "mul", self._translated(expr.args[0]), 1.0
        if kind not in _FUNCTIONS or (kind == "Pow" and not expr.exp.is_nonnegative):
            return self._translated(
                expr.xreplace({it: int(self._symbols[it][1]) for it in expr.free_symbols})
            )
        first, *rest = map(self._translated, expr.args)
        name = _FUNCTIONS[kind]
        return functools.reduce(lambda a, b: (name, a, b), rest, first) if rest else (name, first)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether some order of its dimensions makes it contiguous."""
    order = sorted(range(tensor.ndim), key=lambda dim: example(tensor.stride(dim)), reverse=True)
    return tensor.permute(order).is_contiguous()
