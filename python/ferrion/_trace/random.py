"""Random numbers: `hl.rand` and its like take a seed, and PyTorch's functions draw one at each call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from .. import _native, exc
from .context import current
from .functions.creation import full
from .registry import implements
from .values import Block, Scalar, builder, constant, lengths, unwrap, wrap

_LEAST_UNIFORM = 2.0**-32
"""Half the step of the uniform numbers near 0."""


def _sample(distribution: str, seed: Any, offsets: Any) -> list[Any]:
    return [Block(value) for value in _native.random(builder(), distribution, unwrap(seed), unwrap(offsets))]


def _offsets(shape: Any) -> Block:
    return Block(_native.random_offsets(builder(), lengths(shape)))


def rand(shape: Sequence[Any], seed: Any, device: object = None, offsets: Any = None) -> Any:
    """Uniform float32 numbers in `[0, 1)`, decided by `seed` and by each element's position in the loops'
    whole range. `offsets` gives the positions, and the shape, instead.
    """
    return _sample("uniform", seed, _offsets(shape) if offsets is None else offsets)[0]


def rand4x(seed: Any, offsets: Any, device: object = None) -> tuple[Any, ...]:
    """Four independent blocks for the price of one. The first is that of `hl.rand`."""
    return tuple(_sample("uniform4", seed, offsets))


def randint(shape: Sequence[Any], low: Any, high: Any, seed: Any, device: object = None) -> Any:
    """As `hl.rand`, for int32 numbers in `[low, high)`."""
    if isinstance(low, int) and isinstance(high, int) and low >= high:
        raise exc.InvalidAPIUsage(f"there is no integer in [{low}, {high})", "Make `low` less than `high`.")
    return (low + _sample("magnitude", seed, _offsets(shape))[0] % (high - low)).to(torch.int32)


def _fresh_seed(shape: Any, generator: Any) -> Any:
    return wrap(_native.own_seed(builder(), unwrap(current().seed(generator)), lengths(shape)))


def _floats(distribution: str, shape: Any, dtype: Any, generator: Any) -> Any:
    dtype = dtype or torch.float32
    if not dtype.is_floating_point:
        raise exc.TypeInferenceError(f"random floats cannot have the dtype {dtype}", "Use `torch.randint`.")
    numbers = _sample(distribution, _fresh_seed(shape, generator), _offsets(shape))[0]
    if distribution == "uniform" and dtype.itemsize < 4:
        numbers = numbers.clamp(max=1 - torch.finfo(dtype).eps / 2)  # Or it could round up to 1.
    return numbers.to(dtype)


def _require(condition: Any, message: str) -> None:
    """As PyTorch checks the arguments of a distribution."""
    if isinstance(condition, (Block, Scalar)):
        builder().require(unwrap(condition), message)
    elif not condition:
        raise exc.TorchOpTracingError(message)


@implements("rand")
def _rand(*shape: Any, size: Any = (), dtype: Any = None, generator: Any = None) -> Any:
    return _floats("uniform", [shape, size], dtype, generator)


@implements("randn")
def _randn(*shape: Any, size: Any = (), dtype: Any = None, generator: Any = None) -> Any:
    return _floats("normal", [shape, size], dtype, generator)


@implements("rand_like")
def _rand_like(input: Any, dtype: Any = None, generator: Any = None) -> Any:
    return _floats("uniform", input.shape, dtype or input.dtype, generator)


@implements("randn_like")
def _randn_like(input: Any, dtype: Any = None, generator: Any = None) -> Any:
    return _floats("normal", input.shape, dtype or input.dtype, generator)


@implements("randint")
def _randint(*arguments: Any, dtype: Any = None, generator: Any = None, **named: Any) -> Any:
    given = [*arguments, *(named[name] for name in ("low", "high", "size") if name in named)]
    *bounds, shape = given
    low, high = bounds if len(bounds) == 2 else [0, *bounds]
    return randint(shape, low, high, _fresh_seed(shape, generator)).to(dtype or torch.int64)


@implements("randint_like")
def _randint_like(input: Any, *bounds: Any, dtype: Any = None, **named: Any) -> Any:
    return _randint(*bounds, size=input.shape, dtype=dtype or input.dtype, **named)


@implements("bernoulli")
def _bernoulli(input: Any, p: Any = None, generator: Any = None) -> Any:
    return (_rand(input.shape, generator=generator) < (input if p is None else p)).to(input.dtype)


@implements(torch.Tensor.bernoulli_)
def _bernoulli_in_place(input: Block, p: Any = 0.5, generator: Any = None) -> Block:
    return input.update(_bernoulli(input, p, generator))


@implements(torch.Tensor.uniform_)
def _uniform(input: Block, low: Any = 0.0, to: Any = 1.0, generator: Any = None) -> Block:
    return input.update(_rand(input.shape, generator=generator) * (to - low) + low)


@implements(torch.Tensor.normal_)
def _normal_in_place(input: Block, mean: Any = 0.0, std: Any = 1.0, generator: Any = None) -> Block:
    return input.update(_randn(input.shape, generator=generator) * std + mean)


@implements(torch.normal)
def _normal(mean: Any, std: Any = 1.0, size: Any = None, dtype: Any = None, generator: Any = None) -> Any:
    like = mean + std if size is None else full(size, 0.0, dtype)
    return (_randn(like.shape, generator=generator) * std + mean).to(like.dtype)


def _waits(shape: Any, generator: Any) -> Any:
    """Exponential float32 numbers. They are finest near 0, where samplers look, and never 0 itself."""
    return -torch.log1p(-_rand(shape, generator=generator).clamp(min=_LEAST_UNIFORM))


@implements(torch.Tensor.exponential_)
def _exponential(input: Block, lambd: Any = 1.0, generator: Any = None) -> Block:
    if not input.dtype.is_floating_point:
        raise exc.TypeInferenceError(f"`exponential_` needs a block of floats, not of {input.dtype}")
    _require(lambd > 0, "the `lambd` of `exponential_` must be positive")
    least = torch.finfo(input.dtype).tiny * torch.finfo(input.dtype).eps
    return input.update((_waits(input.shape, generator) / lambd).clamp(min=least))


@implements("multinomial")
def _multinomial(input: Any, num_samples: Any, replacement: Any = False, generator: Any = None) -> Any:
    """Each category waits an exponential time at its own rate, and the first ones win. That needs no
    normalising and no running sum, whose rounding would starve the last of many categories.
    """
    count, replacement = constant(num_samples), bool(replacement)
    if input.ndim not in (1, 2) or not input.dtype.is_floating_point:
        raise exc.TorchOpTracingError("`multinomial` needs a block of floats with one or two dimensions")
    _require(count > 0, "`multinomial` needs `num_samples` to be positive")
    rates = torch.log(input if input.dtype == torch.float64 else input.float())
    if count == 1 or replacement:
        rates = rates.unsqueeze(-2)
        scores = rates - torch.log(_waits([*input.shape[:-1], count, input.shape[-1]], generator))
        best, chosen = scores.max(-1)
    else:
        _require(
            torch.ones_like(rates).sum(-1) >= count, "`multinomial` has fewer categories than `num_samples`"
        )
        scores = rates - torch.log(_waits(input.shape, generator))
        best, chosen = scores.amax(-1), scores.topk(count)[1]
    _require(best.isfinite(), "`multinomial` needs finite weights, none negative and not all 0")
    return chosen


@implements(F.gumbel_softmax)
def _gumbel_softmax(logits: Any, tau: Any = 1.0, hard: Any = False, eps: Any = None, dim: Any = -1) -> Any:
    soft = ((logits - torch.log(_waits(logits.shape, None))) / tau).softmax(dim).to(logits.dtype)
    if not hard:
        return soft
    return torch.zeros_like(soft).scatter(dim, soft.argmax(dim, keepdim=True), 1.0) - soft.detach() + soft


@implements("dropout")
def _dropout(input: Any, p: Any = 0.5, training: Any = True, *, train: Any = True) -> Any:
    if not (training and train):
        return input
    return torch.where(_rand(input.shape) >= p, input.float() / (1 - p), 0.0).to(input.dtype)
