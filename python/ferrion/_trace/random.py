"""Random numbers: `hl.rand` and its like take a seed, and PyTorch's functions draw one at each call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .. import _native, exc
from .context import current
from .registry import implements
from .values import Block, builder, lengths, unwrap, wrap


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


def _fresh_seed(shape: Any) -> Any:
    return wrap(_native.own_seed(builder(), unwrap(current().seeds.next()), lengths(shape)))


def _floats(distribution: str, shape: Any, dtype: Any) -> Any:
    dtype = dtype or torch.float32
    if not dtype.is_floating_point:
        raise exc.TypeInferenceError(f"random floats cannot have the dtype {dtype}", "Use `torch.randint`.")
    numbers = _sample(distribution, _fresh_seed(shape), _offsets(shape))[0]
    if distribution == "uniform" and dtype.itemsize < 4:
        numbers = numbers.clamp(max=1 - torch.finfo(dtype).eps / 2)  # Or it could round up to 1.
    return numbers.to(dtype)


@implements("rand")
def _rand(*shape: Any, size: Any = (), dtype: Any = None) -> Any:
    return _floats("uniform", [shape, size], dtype)


@implements("randn")
def _randn(*shape: Any, size: Any = (), dtype: Any = None) -> Any:
    return _floats("normal", [shape, size], dtype)


@implements("rand_like")
def _rand_like(input: Any, dtype: Any = None) -> Any:
    return _floats("uniform", input.shape, dtype or input.dtype)


@implements("randn_like")
def _randn_like(input: Any, dtype: Any = None) -> Any:
    return _floats("normal", input.shape, dtype or input.dtype)


@implements("randint")
def _randint(*arguments: Any, dtype: Any = None, **named: Any) -> Any:
    given = [*arguments, *(named[name] for name in ("low", "high", "size") if name in named)]
    *bounds, shape = given
    low, high = bounds if len(bounds) == 2 else [0, *bounds]
    return randint(shape, low, high, _fresh_seed(shape)).to(dtype or torch.int64)


@implements("randint_like")
def _randint_like(input: Any, *bounds: Any, dtype: Any = None, **named: Any) -> Any:
    return _randint(*bounds, size=input.shape, dtype=dtype or input.dtype, **named)


@implements("bernoulli")
def _bernoulli(input: Any, p: Any = None) -> Any:
    return (_rand(input.shape) < (input if p is None else p)).to(input.dtype)


@implements(torch.Tensor.uniform_)
def _uniform(input: Block, low: Any = 0.0, to: Any = 1.0) -> Block:
    return input.update(_rand(input.shape) * (to - low) + low)


@implements(torch.Tensor.normal_)
def _normal(input: Block, mean: Any = 0.0, std: Any = 1.0) -> Block:
    return input.update(_randn(input.shape) * std + mean)


@implements("dropout")
def _dropout(input: Any, p: Any = 0.5, training: Any = True, *, train: Any = True) -> Any:
    if not (training and train):
        return input
    return torch.where(_rand(input.shape) >= p, input.float() / (1 - p), 0.0).to(input.dtype)
