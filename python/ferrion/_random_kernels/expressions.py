"""Statements that compute a block from other blocks."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import bfloat16, float16, float32, float64, int8, int32, int64, uint8

from .accesses import Accesses, reduced
from .scope import (
    ARITHMETIC,
    EXACT,
    FINITE,
    FP8,
    LIMIT,
    WIDE,
    Axes,
    Axis,
    Skip,
    Var,
    require,
    shape_text,
    union,
)

# Each template has a bound on its result, given bounds on `a` and `b`.
CONTINUOUS: dict[str, Callable[[float, float], float]] = {
    "{a} + {b}": lambda a, b: a + b,
    "{a} - {b}": lambda a, b: a + b,
    "{a} * {b}": lambda a, b: a * b,
    "torch.maximum({a}, {b})": max,
    "torch.minimum({a}, {b})": max,
    "{a} * {s} + {b}": lambda a, b: 8 * a + b,
    "-{a}": max,
    "{a}.abs()": max,
    "torch.relu({a})": max,
}
STEPPED: dict[str, Callable[[float, float], float]] = {
    "{a} // ({b}.abs() % 5 + 1)": lambda a, b: a + 1,
    "{a} // -3": lambda a, b: a + 1,
    "{a} // 4": lambda a, b: a + 1,
    "{a} % ({b}.abs() % 5 + 1)": lambda a, b: 5,
    "{a} % -3": lambda a, b: 3,
    "{a} % 8": lambda a, b: 8,
    "torch.fmod({a}, 3)": lambda a, b: 3,
    "{a} & {b}": lambda a, b: 2 * max(a, b),
    "{a} | {b}": lambda a, b: 2 * max(a, b),
    "{a} ^ {b}": lambda a, b: 2 * max(a, b),
    "~{a}": lambda a, b: a + 1,
    "{a} << ({b} & 3)": lambda a, b: 8 * a,
    "{a} >> ({b} & 3)": max,
    "{a} < {b}": lambda a, b: 1,
    "{a} >= {s}": lambda a, b: 1,
    "{a} == {b}": lambda a, b: 1,
    "{a} != {b}": lambda a, b: 1,
    "torch.where({a} > {b}, {a}, {s})": lambda a, b: max(a, 8),
    "torch.where({a} > 0, {b}, {a})": max,
    "torch.sign({a})": lambda a, b: 1,
    "torch.floor({a} * 0.5)": max,
    "torch.ceil({a} / 4)": max,
    "torch.round({a} * 0.5)": max,
    "torch.trunc({a} * 0.25)": max,
}
# Each has a bound on its slope and on its result, for `a` from -16 to 16.
SMOOTH = {
    "torch.exp({a} * 0.125)": (1, 8),
    "torch.exp2(-{a}.abs())": (1, 1),
    "torch.sigmoid({a})": (1, 1),
    "torch.tanh({a} * 0.3)": (1, 1),
    "torch.sqrt({a}.abs() + 1)": (1, 5),
    "torch.rsqrt({a}.abs() + 1)": (1, 1),
    "torch.log({a}.abs() + 1)": (1, 3),
    "torch.log1p({a}.abs())": (1, 3),
    "torch.sin({a})": (1, 1),
    "torch.cos({a})": (1, 1),
    "torch.erf({a} * 0.3)": (1, 1),
    "F.gelu({a})": (2, 16),
    "F.silu({a})": (2, 16),
    "{a} / 3": (1, 6),
    "1 / ({a}.abs() + 1)": (1, 1),
    "({a}.abs() + 1) ** 0.3": (1, 3),
}
ROUNDING = 1e-5
DOT_DTYPES = [float16, float16, bfloat16, bfloat16, bfloat16, float32, float32, int8, *FP8]


def sample(var: Var) -> torch.Tensor:
    return torch.ones([1] * len(var.axes), dtype=var.dtype)


def result_dtype(template: str, a: Var, b: Var) -> torch.dtype:
    try:
        return eval(  # type: ignore[no-any-return]
            template.format(a="a", b="b", s=1), {"torch": torch, "a": sample(a), "b": sample(b)}
        ).dtype
    except (RuntimeError, TypeError):
        raise Skip from None


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return int32 if dtype == int8 else float32


class Expressions(Accesses):
    def elementwise(self) -> None:
        a = self.recent()
        template, bound_of = self.choice([*CONTINUOUS.items()] * 3 + [*STEPPED.items()] * (not a.error))
        b = a if "{b}" not in template else self.recent() if self.chance(0.6) else self.value_over(a.axes)
        axes, dtype = union(a.axes, b.axes), result_dtype(template, a, b)
        common = torch.result_type(sample(a), sample(b))
        # Where a conversion would round or wrap, PyTorch's own devices disagree on when it happens.
        require(
            all(
                var.dtype == common or (common != uint8 and var.bound <= EXACT.get(common, LIMIT))
                for var in (a, b)
            )
        )
        require(not (uint8 in (a.dtype, common) and "-3" in template))
        bound = bound_of(a.bound, b.bound)
        if dtype in (float16, bfloat16):
            require(bound <= FINITE[dtype] and (template in CONTINUOUS or a.bound <= EXACT[dtype]))
            bound *= 1.02 if bound > EXACT[dtype] else 1
        elif bound > EXACT.get(dtype, LIMIT) or dtype == uint8:
            bound = EXACT[dtype] + (dtype.is_signed) if dtype in EXACT else bound
        error = 0.0
        if a.error or b.error:
            require(template in CONTINUOUS and dtype in (float32, float64))
            growth = bound_of(a.bound + a.error, b.bound + b.error) - bound_of(a.bound, b.bound)
            error = max(growth, a.error, b.error) + ROUNDING * bound
        self.define(
            Var(template.format(a=a.along(axes), b=b.along(axes), s=self.scalar()), axes, dtype, bound, error)
        )

    def floats(self, wanted: Callable[[Var], object] = lambda var: True) -> Var:
        """A wide float from -16 to 16."""
        value = self.recent(lambda var: wanted(var) and (not var.error or var.bound <= 16))
        return (value if value.error else value.within(16)).to(
            self.choice([float32, float32, float32, float64])
        )

    def smooth(self) -> None:
        a, (template, (slope, bound)) = self.floats(), self.choice(list(SMOOTH.items()))
        self.define(a.but(template.format(a=a.text), bound=bound, error=slope * a.error + ROUNDING * bound))

    def cast(self) -> None:
        value = self.recent()
        if not value.error and value.bound <= 256 and self.chance(0.15):
            self.define(
                value.to(float32).but(f"{value.to(float32).text}.view(torch.int32).view(torch.float32)")
            )
            return
        self.define(value.to(self.choice([*ARITHMETIC, torch.bool])))

    def coordinates(self) -> None:
        axis = self.pick(self.tiles() + self.slices)
        template = self.choice(["{}", "{} + {s}", "{} * 3 - {s}", "{} // 4", "{} % 4", "{s} - {}"])
        text = template.format(f"{axis.lanes}.to(torch.int32)", s=self.scalar())
        self.define(Var(text, (axis,), int32, 3 * axis.extent + 8))

    def masked(self) -> None:
        """A select on coordinates, as causal and windowed kernels have."""
        value = self.recent(lambda var: len(var.axes) >= 2 and var.dtype in (*WIDE, float16, bfloat16))
        a, b = (Var(axis.lanes, (axis,), int32, 0).along(value.axes) for axis in self.sample(value.axes, 2))
        shift = self.choice([0, 0, 1, 16, 40])
        holds = self.choice(
            [f"{a} >= {b}", f"{a} + {shift} < {b}", f"({a} >= {b}) & ({a} - {b} <= {shift})", f"{a} == {b}"]
        )
        self.define(value.but(f"torch.where({holds}, {value.text}, -1)", bound=max(value.bound, 1)))

    def fill(self) -> None:
        axes, dtype = self.some_axes(), self.choice(ARITHMETIC)
        self.define(Var(f"hl.full({shape_text(axes)}, {self.scalar()}, dtype={dtype})", axes, dtype, 8))

    def row(self, value: Var | None = None) -> tuple[Var, Axis, int]:
        """A variable, one of its slice axes, and where that is."""
        value = value or self.recent(has_slice)
        axis = self.pick(axis for axis in value.axes if axis.kind == "slice")
        return value, axis, value.axes.index(axis)

    def reduction(self) -> None:
        value, axis, dim = self.row()
        rest = tuple(other for other in value.axes if other != axis)
        how = self.choice(
            ["sum", "sum", "sum", "amax", "amax", "amin", "argmax", "argmin", "any", "prod", "combiner"]
        )
        if how in ("sum", "amax", "amin"):
            self.define(reduced(value if self.chance(0.5) else value.to(float32), axis, how))
            return
        value = value.within(100).to(self.choice(WIDE))
        if how == "combiner":
            combiner, other = self.choice([("larger", -1000), ("sum_plus_one", -1)])
            text = f"hl.reduce({combiner}, {value.text}, dim={dim}, other={other})"
            self.define(value.but(text, axes=rest, bound=(value.bound + 1) * axis.extent))
        elif how == "any":
            self.define(Var(f"({value.text} > 2).{self.choice(['any', 'all'])}({dim})", rest, torch.bool, 1))
        elif how == "prod":
            self.define(Var(f"torch.where({value.text} > 0, -1.0, 1.0).prod({dim})", rest, float32, 1))
        else:
            self.define(Var(f"{value.text}.{how}({dim})", rest, int64, axis.extent))

    def normalise(self) -> None:
        value, axis, dim = self.row(self.floats(has_slice))
        error, rest = value.error + 16 * ROUNDING, tuple(other for other in value.axes if other != axis)
        self.define(self.choice([
            value.but(f"torch.softmax({value.text}, {dim})", bound=1, error=2 * value.error + ROUNDING),
            value.but(f"torch.log_softmax({value.text}, {dim})", bound=40, error=3 * error),
            value.but(f"{value.text} - {value.text}.mean({dim}, keepdim=True)", bound=32, error=2 * error),
            value.but(f"{value.text}.var({dim}, correction=0)", axes=rest, bound=256, error=64 * error),
        ]))  # fmt: skip

    def non_finite(self) -> None:
        """Puts NaNs or infinities through one operation, and then turns them back into numbers."""
        value = self.recent().within(4).to(self.choice([float32, float32, float64, float16, bfloat16]))
        odd = self.choice(["nan", "nan", "inf", "-inf"])
        a, b = f"torch.where({value.text} > 2, float('{odd}'), {value.text})", value.text
        forms = [
            f"torch.maximum({b}, {a})",
            f"torch.minimum({a}, {b})",
            f"{a}.clamp(-1, 1)",
            f"torch.relu({a})",
        ]
        forms += [f"{a} * ({b} - 3)", f"({a} {self.choice(['<', '>=', '!='])} 1).to({value.dtype})"]
        forms += [f"{a}.to({self.choice([float16, bfloat16, float32])}).to({value.dtype})"]
        result = value.but(self.choice(forms), bound=32)
        if has_slice(value) and self.chance(0.6):
            value, axis, dim = self.row(value)
            fold = self.choice(["amax", "amin", "sum"])
            result = reduced(value.but(a), axis, fold)
            if fold != "sum" and self.chance(0.3):
                self.define(result.but(f"{a}.arg{fold[1:]}({dim})", dtype=int64, bound=axis.extent))
                return
        self.define(
            result.but(f"torch.nan_to_num({result.text}, 9.0, 10.0, 11.0)", bound=max(result.bound, 11))
        )

    def scan(self) -> None:
        value, axis, dim = self.row(self.recent(has_slice).within(64).to(self.choice(WIDE)))
        place, starts = f"dim={dim}, reverse={self.chance(0.4)}", f"({value.text} > 2).to(torch.int32)"
        text = self.choice([
            f"hl.cumsum({value.text}, {place}).to({value.dtype})",
            f"hl.cumsum({value.text}, {place}).to({value.dtype})",
            f"hl.associative_scan({self.choice(['larger', 'sum_plus_one'])}, {value.text}, {place})",
            f"hl.associative_scan(segment_sum, ({value.text}, {starts}), {place})[0]",
        ])  # fmt: skip
        self.define(value.but(text, bound=(value.bound + 1) * axis.extent))

    def reshape(self) -> None:
        value = self.recent(lambda var: var.axes)
        axes, sizes = list(value.axes), [f"{value.text}.size({dim})" for dim in range(len(value.axes))]
        if self.chance(0.2):
            self.define(value.but(f"{value.text}.reshape(-1).reshape([{', '.join(sizes)}])"))
            return
        _, axis, dim = self.row(value)
        if dim + 1 < len(axes) and axes[dim + 1].kind == "slice":
            taken, parts = 2, [axis.extent * axes[dim + 1].extent]
        else:
            factor = self.pick(factor for factor in range(2, axis.extent) if axis.extent % factor == 0)
            taken, parts = 1, [factor, axis.extent // factor]
        axes[dim : dim + taken], sizes[dim : dim + taken] = map(self.new_slice, parts), map(str, parts)
        self.define(value.but(f"{value.text}.reshape([{', '.join(sizes)}])", axes=tuple(axes)))

    def stack(self) -> None:
        a = self.recent(lambda var: not var.error)
        b = self.value_over(a.axes, whole=True).to(a.dtype)
        texts, bound = [a.text, b.along(a.axes), a.text][: self.choice([2, 2, 3])], max(a.bound, b.bound)
        dim = self.randint(0, len(a.axes))
        text = f"torch.stack([{', '.join(texts)}], {dim})"
        if len(texts) == 2 and dim == len(a.axes):
            text = f"hl.join({', '.join(texts)})"
        self.define(a.but(text, axes=(*a.axes[:dim], self.new_slice(len(texts)), *a.axes[dim:]), bound=bound))

    def rearrange(self) -> None:
        """Moves lanes along a slice axis."""
        value, axis, dim = self.row()
        n, text, before = axis.extent, value.text, ":, " * dim
        start = self.randrange(n - 1)
        forms = [
            (f"torch.cat([{text}, {text}], {dim})", [self.new_slice(2 * n)]),
            (f"{text}[{before}{start}:]", [self.new_slice(n - start)]),
            (f"{text}[{before}{start}]", []),
        ]
        if value.dtype in WIDE and not value.error:
            index = self.value_over(value.axes, int32, whole=True).to(int64)
            forms += [(f"torch.gather({text}, {dim}, {index.along(value.axes)} % {n})", [axis])] * 2
            order = f"descending={self.chance(0.5)}, stable=True"  # PyTorch's ties are otherwise unspecified.
            forms += [(f"torch.sort({text}, dim={dim}, {order})[0]", [axis])] * (n <= 40)
        if n == 2 and dim == len(value.axes) - 1:
            forms += [(f"hl.split({text})[{self.randrange(2)}]", [])] * 5
        text, axes = self.choice(forms)
        self.define(value.but(text, axes=(*value.axes[:dim], *axes, *value.axes[dim + 1 :])))

    def certain_sample(self) -> None:
        """Only one category of each row has any weight."""
        axis, index = self.pick(self.slices), self.recent(lambda var: len(var.axes) == 1 and not var.error)
        # Each program draws its own numbers, so they must have the axes of its tiles.
        require(axis not in index.axes and axis.extent <= 130 and set(self.tiles()) <= set(index.axes))
        union(index.axes, [axis])
        weights = (
            f"({index.within(100).to(int64).text}[:, None] % {axis.extent} == {axis.lanes}[None, :]) * 3.0"
        )
        self.define(Var(f"torch.multinomial({weights}, 1)[:, 0]", index.axes, int64, axis.extent))

    def operand(self, axes: Axes, dtype: torch.dtype) -> tuple[str, float]:
        """An operand of a dot, small enough that even fp8 tensor cores sum it exactly."""
        value = self.value_over(axes, dtype, whole=True).within(4 if dtype in FP8 else 8).to(dtype)
        return value.along(axes), value.bound

    def product(
        self, axes: Axes, inner: Axis, dtype: torch.dtype, acc: str | None = None
    ) -> tuple[str, float]:
        """The text and the bound of a dot with these result axes, over `inner`."""
        *batch, rows, columns = axes
        (lhs, left), (rhs, right) = (
            self.operand(union(batch, [rows, inner]), dtype),
            self.operand(union(batch, [inner, columns]), dtype),
        )
        forms = (
            [f"hl.dot({lhs}, {rhs})"]
            if acc is None
            else [f"hl.dot({lhs}, {rhs}, acc={acc})", f"{acc} + hl.dot({lhs}, {rhs})"]
        )
        if acc is not None and dtype in (float16, bfloat16, float32):
            forms.append(f"torch.{'baddbmm' if batch else 'addmm'}({acc}, {lhs}«.float()», {rhs}«.float()»)")
        if acc is None and dtype == float32:
            forms.append(f"{lhs} @ {rhs}")
        return self.choice(forms), left * right * inner.extent

    def dot(self) -> None:
        inner, dtype = self.pick(self.slices), self.choice(DOT_DTYPES)
        others = self.shuffled([axis for axis in self.tiles() + self.slices if axis != inner])
        axes = union(sorted(others, key=lambda axis: axis.kind != "tile")[: self.choice([2, 2, 2, 3])])
        require(len(axes) >= 2)
        text, bound = self.product(axes, inner, dtype)
        self.define(Var(text, axes, sum_dtype(dtype), bound))


def has_slice(var: Var) -> bool:
    return any(axis.kind == "slice" for axis in var.axes)
