"""Compares what a kernel did with what PyTorch does: by BackendBench's rule, and strictly.

The strict bound on an element's error is a small multiple of what rounding explains there: PyTorch's own
error against float64, and how far the float64 result moves when every input is nudged by one rounding.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._names import Overload, bound
from .cases import Arguments, is_pointwise, leaves, storage_id, tensors_in, walk

SLACK = 4.0
_NUDGES, _NUDGES_TO_REJECT = 2, 12
"""Among thousands of sensitive elements, a few nudges leave some almost unmoved by chance."""
_TYPICAL = 0.9
"""The quantile of those errors that any element of the result may have."""
_NARROW = (torch.float16, torch.bfloat16, torch.float32)
_RUNNING = ("running_mean", "running_var")
_KOLMOGOROV = math.sqrt(math.log(2 / 1e-9) / 2)
"""Two samples of one distribution differ by more than this, scaled, once in a billion."""


class Fault(NamedTuple):
    kind: str
    detail: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"


class Errors(NamedTuple):
    absolute: float
    relative: float


def is_loosely_close(actual: Any, expected: Any) -> bool:
    """BackendBench's comparison."""
    if isinstance(expected, (tuple, list)):
        is_alike = isinstance(actual, (tuple, list)) and len(actual) == len(expected)
        return is_alike and all(map(is_loosely_close, actual, expected))
    if not isinstance(expected, Tensor) or not isinstance(actual, Tensor):
        return type(actual) is type(expected) and bool(actual == expected)
    if (actual.shape, actual.dtype, actual.device) != (expected.shape, expected.dtype, expected.device):
        return False
    return bool(torch.isclose(_exact(actual), _exact(expected), 0.01, 0.01, equal_nan=True).all())


def errors_of(actual: Any, expected: Any) -> Errors | None:
    """The largest differences from PyTorch's own result, where both are finite."""
    found = []
    for y, reference in zip(leaves(actual), leaves(expected), strict=False):
        if (
            isinstance(y, Tensor)
            and isinstance(reference, Tensor)
            and y.shape == reference.shape
            and y.numel()
        ):
            gap = _gap(y.to(reference.device), reference)
            found.append(
                (float(gap.max()), float((gap / (_exact(reference).abs() + 1e-10)).nan_to_num(0, 0, 0).max()))
            )
    return Errors(*map(max, zip(*found, strict=True))) if found else None


def _exact(x: Tensor) -> Tensor:
    return torch.view_as_real(x.resolve_conj()).double() if x.is_complex() else x.double()


def _gap(x: Tensor, exact: Tensor) -> Tensor:
    return (_exact(x) - _exact(exact)).abs().nan_to_num(0, 0, 0)


def _widened(arguments: Arguments, nudge: bool) -> Arguments:
    def widen(x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return x.clone()
        wide = x.to(torch.float64, copy=True)
        return wide * (1 + torch.finfo(x.dtype).eps * (torch.rand_like(wide) - 0.5)) if nudge else wide

    widened: Arguments = walk(widen, arguments)
    return walk(lambda dtype: torch.float64 if dtype in _NARROW else dtype, widened, torch.dtype)  # type: ignore[no-any-return]


def _written(overload: Overload, arguments: Arguments) -> list[Tensor]:
    """The arguments that the operator changes. Batch normalisation's schema omits two."""
    return tensors_in([
        value
        for argument, value in bound(overload, *arguments)
        if (argument.alias_info and argument.alias_info.is_write) or argument.name in _RUNNING
    ])  # fmt: skip


def _is_random(overload: Overload, arguments: Arguments) -> bool:
    if torch.Tag.nondeterministic_seeded not in overload.tags:
        return False
    rates = [each.default_value for each in overload._schema.arguments if each.name == "dropout_p"]
    rates += [value for each, value in bound(overload, *arguments) if each.name == "dropout_p"]
    return not rates or bool(rates[-1])


@dataclasses.dataclass
class Outcome:
    """The state after a call: its arguments, which it may have changed, and its result."""

    arguments: Arguments
    result: Any

    def outputs(self, overload: Overload) -> list[Any]:
        return [*leaves(self.result), *_written(overload, self.arguments)]

    def aliases(self) -> list[int | None]:
        """For each result, the first argument whose memory it shares."""
        inputs = [storage_id(x) for x in tensors_in(self.arguments)]
        found = [storage_id(y) if isinstance(y, Tensor) else None for y in leaves(self.result)]
        return [inputs.index(each) if each in inputs else None for each in found]


def _run(overload: Overload, arguments: Arguments) -> Outcome:
    return Outcome(arguments, overload(*arguments[0], **arguments[1]))


class Reference:
    """What PyTorch makes of a call, for which `copy()` gives arguments. It raises what PyTorch raises."""

    def __init__(self, overload: Overload, copy: Callable[[], Arguments]) -> None:
        self._overload, self._before = overload, copy()
        self.own = _run(overload, copy())
        self.is_random = _is_random(overload, self._before)
        self._outputs = self.own.outputs(overload)
        self._exact = self._in_float64(False) or self._outputs
        self._noises = [
            torch.fmax(
                _gap(own, exact), _exact(exact).abs().nan_to_num(0, 0, 0) * torch.finfo(own.dtype).eps / 2
            )
            if _is_inexact(own) and not self.is_random
            else None
            for own, exact in zip(self._outputs, self._exact, strict=True)
        ]
        self._nudges = 0
        self._nudge(_NUDGES)

    def _nudge(self, count: int) -> None:
        """Sets the bounds from that many nudged runs in all."""
        while self._nudges < count:
            self._nudges += 1
            for noise, exact, y in zip(
                self._noises, self._exact, self._in_float64(True) or self._exact, strict=True
            ):
                if noise is not None:
                    torch.fmax(noise, _gap(y, exact), out=noise)
        self._bounds = [
            None if noise is None else self._bound(at, noise) for at, noise in enumerate(self._noises)
        ]

    def _in_float64(self, nudge: bool) -> list[Any] | None:
        if self.is_random or not any(map(_is_inexact, self._outputs)):
            return None
        try:
            function = getattr(self._overload, "in_float64", self._overload)
            outputs = _run(function, _widened(self._before, nudge)).outputs(self._overload)
        except RuntimeError:
            return None
        shapes = [[getattr(y, "shape", None) for y in each] for each in (outputs, self._outputs)]
        return outputs if shapes[0] == shapes[1] else None

    def _bound(self, position: int, noise: Tensor) -> Tensor:
        own = self._outputs[position]
        tiny: float = torch.finfo(own.dtype).tiny
        spread = noise.flatten()[:: noise.numel() // 4096 + 1].sort().values
        typical = float(spread[round((len(spread) - 1) * _TYPICAL)]) if len(spread) else 0.0
        inputs = [x for x in tensors_in(self._before) if x.is_floating_point() and x.numel()]
        if is_pointwise(self._overload):
            # A formula such as 1 - tanh(x)**2 loses what is small beside its terms, in any implementation.
            scale = min((float(x.abs().nan_to_num(0, 0, 0).max()) for x in inputs), default=0.0)
            floor: float = 2**-23 * min(scale, 1) * (own.itemsize < 8)
            return (noise + typical + floor) * SLACK + tiny
        # Rounding errors in a sum add up like a random walk. Sums of 16-bit numbers are kept in float32.
        growth = max(2.0, math.sqrt(self._terms(position, inputs)) / 8) if own.itemsize > 2 else 1.0
        return SLACK * growth * (noise + typical) + tiny

    def _terms(self, position: int, inputs: Sequence[Tensor]) -> int:
        """About how many an element of that output adds up."""
        own = self._outputs[position]
        if "convolution" in self._overload.name() and own.numel() and len(inputs) > 1:
            given = {each.name: value for each, value in bound(self._overload, *self._before)}
            # An image sums over the weights of one channel, and their gradient over the pixels of one.
            summed, image = (inputs[0], inputs[0]) if position else (given.get("weight", own), own)
            return int(summed.numel() // image.size(1))
        return max((max(x.numel() // max(own.numel(), 1), *x.shape, 1) for x in inputs), default=1)

    def _wrong(self, position: int, y: Tensor) -> Tensor:
        """Which elements of that output are."""
        own, limit = self._outputs[position], self._bounds[position]
        if limit is None:
            return y != own  # type: ignore[no-any-return]
        is_overflow = _exact(self._exact[position].to(own.dtype)).isfinite() != _exact(own).isfinite()
        y, own, exact = _exact(y), _exact(own), _exact(self._exact[position])
        is_right: Tensor = (
            ((y - exact).abs() <= limit)
            | (y == own)
            | (y == exact)
            | (y.isnan() & (own.isnan() | exact.isnan()))
        )
        if not is_pointwise(self._overload):
            # Whether a sum of infinities ends as one or as NaN depends on its order.
            is_right |= own.isnan() & y.isinf()
        return ~(is_right | is_overflow)

    def is_telling(self) -> bool:
        """Whether zeros, and a copy of any input, would fail wherever they are not the right answer."""
        for position, own in enumerate(self._outputs):
            if self._bounds[position] is not None:
                alike = [
                    x for x in tensors_in(self._before) if (x.shape, x.device) == (own.shape, own.device)
                ]
                for guess in (torch.zeros_like(own), *(x.to(own.dtype) for x in alike)):
                    if (
                        not self._wrong(position, guess).any()
                        and (guess != own).logical_and(own == own).any()
                    ):
                        return False
        return any(not isinstance(y, Tensor) or y.numel() for y in self._outputs)

    def judge(self, outcome: Outcome, launched: Sequence[bool], poison: int | None) -> Fault | None:
        """`launched` tells, for each of the results' leaves and then each tensor argument, whether a launch
        wrote it. `poison` is the byte that filled fresh memory.
        """
        return (
            self._judge_form(outcome)
            or self._judge_inputs(outcome)
            or self._judge_values(outcome, poison)
            or self._judge_launches(launched)
        )

    def _judge_form(self, outcome: Outcome) -> Fault | None:
        actual, expected = list(leaves(outcome.result)), list(leaves(self.own.result))
        is_sequence = [isinstance(each.result, (tuple, list)) for each in (outcome, self.own)]
        if len(actual) != len(expected) or is_sequence[0] != is_sequence[1]:
            return Fault("wrong form", f"it returned {_form(outcome.result)}, not {_form(self.own.result)}")
        for position, (y, own) in enumerate(zip(actual, expected, strict=True)):
            if _form(y) != _form(own) and self._is_wanted(position):
                return Fault("wrong form", f"result {position} is {_form(y)}, not {_form(own)}")
        for position, (alias, own) in enumerate(zip(outcome.aliases(), self.own.aliases(), strict=True)):
            if alias != own and self._is_wanted(position):
                wanted = "a new tensor" if own is None else f"tensor argument {own} itself"
                return Fault("wrong aliasing", f"result {position} must be {wanted}")
        return None

    def _is_wanted(self, position: int) -> bool:
        """PyTorch may or may not compute a gradient that the call did not ask for."""
        masks = [value for each, value in bound(self._overload, *self._before) if each.name == "output_mask"]
        return not masks or position >= len(masks[0]) or bool(masks[0][position])

    def _judge_inputs(self, outcome: Outcome) -> Fault | None:
        changing = {storage_id(x) for x in _written(self._overload, self._before)}
        triples = zip(*map(tensors_in, (self._before, outcome.arguments, self.own.arguments)), strict=True)
        for position, (before, after, own) in enumerate(triples):
            if _form(after) != _form(own) or (
                storage_id(before) not in changing and not _same_bits(before, after)
            ):
                return Fault(
                    "changed an input", f"tensor argument {position} is not as it was before the call"
                )
        return None

    def _judge_values(self, outcome: Outcome, poison: int | None) -> Fault | None:
        for position, (y, own) in enumerate(zip(outcome.outputs(self._overload), self._outputs, strict=True)):
            if not self._is_wanted(position) or "empty" in self._overload.name():
                continue
            if not isinstance(own, Tensor):
                if y != own and own == own:
                    return Fault("wrong values", f"result {position} is {y!r}, not {own!r}")
            elif self.is_random:
                if not _is_same_distribution(y, own):
                    return Fault("wrong values", f"result {position} is not distributed as PyTorch's is")
            elif self._wrong(position, y).any():
                self._nudge(_NUDGES_TO_REJECT)
                if (wrong := self._wrong(position, y)).any():
                    return self._explain(position, y, wrong, poison)
        return None

    def _explain(self, position: int, y: Tensor, wrong: Tensor, poison: int | None) -> Fault:
        own, limit = self._outputs[position], self._bounds[position]
        y, own = (torch.view_as_real(each) if each.is_complex() else each for each in (y, own))
        at = tuple(wrong.nonzero()[0].tolist())
        detail = f"{int(wrong.sum())} of {y.numel()} elements of output {position} are wrong: "
        detail += f"at {list(at)} it has {y[at].item():.9g} for {own[at].item():.9g}"
        detail += "" if limit is None else f", and may be off by {float(limit[at]):.2g}"
        if poison is not None and bool((y[wrong].view(torch.uint8) == poison).all()):
            return Fault("unwritten output", detail)
        before = [x for x in _written(self._overload, self._before) if x.shape == y.shape]
        if before and _same_bits(before[0], y):
            return Fault("not done in place", detail)
        if limit is not None:
            gap, size = (y.double() - own)[wrong].abs().max(), own.abs().nan_to_num(0, 0, 0).max()
            if gap <= 0.02 * size and own.itemsize > 2:
                return Fault("imprecise", detail)
        return Fault("wrong values", detail)

    def _judge_launches(self, launched: Sequence[bool]) -> Fault | None:
        arguments, results = tensors_in(self.own.arguments), list(leaves(self.own.result))
        fresh = [alias is None and self._is_wanted(at) for at, alias in enumerate(self.own.aliases())]
        changed = [not _same_bits(*pair) for pair in zip(tensors_in(self._before), arguments, strict=True)]
        for y, must, was in zip([*results, *arguments], fresh + changed, launched, strict=True):
            if (
                must
                and not was
                and isinstance(y, Tensor)
                and y.numel()
                and "empty" not in self._overload.name()
            ):
                return Fault("no launch", "an output was not written by a kernel that this call launched")
        return None


def _is_inexact(value: object) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _form(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)} on {value.device.type}"
    return f"a sequence of {len(value)}" if isinstance(value, (tuple, list)) else f"a {type(value).__name__}"


def _same_bits(x: Tensor, y: Tensor) -> bool:
    one, other = (
        each.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8) for each in (x, y)
    )
    return torch.equal(one, other)


def _is_same_distribution(y: Tensor, own: Tensor) -> bool:
    if not y.numel():
        return True
    one, other = (_exact(each).flatten().sort().values for each in (y, own))
    points = torch.cat([one, other])
    gap = (
        (torch.searchsorted(one, points, right=True) - torch.searchsorted(other, points, right=True))
        .abs()
        .max()
    )
    return bool(gap <= _KOLMOGOROV * math.sqrt(2 * len(one))) and bool(
        one.isnan().any() <= other.isnan().any()
    )
