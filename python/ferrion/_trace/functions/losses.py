"""The losses of `torch.nn.functional`. Narrow floats are computed in float32 and rounded once."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from ..registry import Implementation, implements
from ..values import Block, apply
from .creation import index_range
from .elementwise import choose, where


def _loss(function: object) -> Callable[[Implementation], Implementation]:
    """Registers a function that gives a loss per element, or that and the weight of each in a mean."""

    def register(elementwise: Implementation) -> Implementation:
        @functools.wraps(elementwise)
        def loss(input: Any, *others: Any, reduction: str = "mean", **keywords: Any) -> Any:
            for deprecated in ("size_average", "reduce"):
                choose(deprecated, keywords.pop(deprecated, None), {None: None})
            result = elementwise(
                input.to(torch.promote_types(input.dtype, torch.float32)), *others, **keywords
            )
            losses, weights = (result, None) if isinstance(result, Block) else result
            reductions = {
                "none": lambda: losses,
                "sum": losses.sum,
                "mean": losses.mean if weights is None else lambda: losses.sum() / weights.sum(),
                "batchmean": lambda: (
                    losses.sum(list(range(1, losses.ndim))).mean() if losses.ndim > 1 else losses.mean()
                ),
            }
            blocks = (each for each in (input, *others) if isinstance(each, Block))
            dtype = functools.reduce(torch.promote_types, (each.dtype for each in blocks))
            return choose("reduction", reduction, reductions)().to(dtype)

        implements(function)(loss)
        return elementwise

    return register


def _weighted(losses: Any, weight: Any) -> Any:
    return losses if weight is None else losses * weight


@_loss(F.mse_loss)
def mse_loss(input: Any, target: Any, weight: Any = None) -> Any:
    return _weighted((input - target) ** 2, weight), weight


@_loss(F.l1_loss)
def l1_loss(input: Any, target: Any, weight: Any = None) -> Any:
    return _weighted(abs(input - target), weight), weight


@_loss(F.smooth_l1_loss)
def smooth_l1_loss(input: Any, target: Any, beta: Any = 1.0) -> Any:
    error = abs(input - target)
    return where(error < beta, 0.5 * error * error / beta, error - 0.5 * beta)


@_loss(F.huber_loss)
def huber_loss(input: Any, target: Any, delta: Any = 1.0, weight: Any = None) -> Any:
    return _weighted(smooth_l1_loss(input, target, delta) * delta, weight)


@_loss(F.kl_div)
def kl_div(input: Any, target: Any, log_target: bool = False) -> Any:
    target = target.to(torch.promote_types(target.dtype, input.dtype))
    return target.exp() * (target - input) if log_target else apply("xlogy", target, target) - target * input


@_loss(F.binary_cross_entropy)
def binary_cross_entropy(input: Any, target: Any, weight: Any = None) -> Any:
    hit, miss = (each.clamp(min=-100) for each in (input.log(), (-input).log1p()))
    return _weighted(target * (miss - hit) - miss, weight)


@_loss(F.binary_cross_entropy_with_logits)
def binary_cross_entropy_with_logits(
    input: Any, target: Any, weight: Any = None, pos_weight: Any = None
) -> Any:
    log_sigmoid = apply("logsigmoid", input)
    if pos_weight is not None:
        log_sigmoid = log_sigmoid + log_sigmoid * target * (pos_weight - 1)
    return _weighted(input - input * target - log_sigmoid, weight)


@_loss(F.soft_margin_loss)
def soft_margin_loss(input: Any, target: Any) -> Any:
    return -apply("logsigmoid", input * target)


@_loss(F.hinge_embedding_loss)
def hinge_embedding_loss(input: Any, target: Any, margin: Any = 1.0) -> Any:
    return where(target != 1, (margin - input).relu(), 0) + where(target != -1, input, 0)


@_loss(F.margin_ranking_loss)
def margin_ranking_loss(input1: Any, input2: Any, target: Any, margin: Any = 0.0) -> Any:
    return (margin - target * (input1 - input2)).relu()


@_loss(F.poisson_nll_loss)
def poisson_nll_loss(
    input: Any, target: Any, log_input: bool = True, full: bool = False, eps: Any = 1e-8
) -> Any:
    losses = input.exp() - target * input if log_input else input - target * (input + eps).log()
    stirling = target * target.log() - target + 0.5 * (2 * math.pi * target).log()
    return losses + where(target > 1, stirling, 0) if full else losses


@_loss(F.gaussian_nll_loss)
def gaussian_nll_loss(input: Any, target: Any, var: Any, full: bool = False, eps: Any = 1e-6) -> Any:
    var = var[..., None] if isinstance(var, Block) and 0 < var.ndim < input.ndim else var
    var = apply("maximum", var, eps)
    return 0.5 * (apply("log", var) + (input - target) ** 2 / var + math.log(2 * math.pi) * bool(full))


@_loss(F.cosine_embedding_loss)
def cosine_embedding_loss(input1: Any, input2: Any, target: Any, margin: Any = 0.0) -> Any:
    first, second = ((each * each).sum(-1) + 1e-12 for each in (input1, input2))
    cosine = (input1 * input2).sum(-1) / (first * second).sqrt()
    return where(target == 1, 1 - cosine, 0) + where(target == -1, (cosine - margin).relu(), 0)


@_loss(F.triplet_margin_loss)
def triplet_margin_loss(
    anchor: Any,
    positive: Any,
    negative: Any,
    margin: Any = 1.0,
    p: Any = 2,
    eps: Any = 1e-6,
    swap: bool = False,
) -> Any:
    far = F.pairwise_distance(anchor, negative, p, eps)
    far = torch.minimum(far, F.pairwise_distance(positive, negative, p, eps)) if swap else far
    return (margin + F.pairwise_distance(anchor, positive, p, eps) - far).relu()


@_loss(F.multilabel_soft_margin_loss)
def multilabel_soft_margin_loss(input: Any, target: Any, weight: Any = None) -> Any:
    return binary_cross_entropy_with_logits(input, target, weight).mean(-1)


def _per_class(input: Any, vector: Any) -> Any:
    """A vector over the classes, as a block with the rank of `input`."""
    return vector if input.ndim == 1 else vector[(None, slice(None)) + (None,) * (input.ndim - 2)]


@_loss(F.nll_loss)
def nll_loss(input: Any, target: Any, weight: Any = None, ignore_index: Any = -100) -> Any:
    dim = min(input.ndim - 1, 1)
    counted = target != ignore_index
    hits = (_per_class(input, index_range(input.size(dim))) == target.unsqueeze(dim)) & counted.unsqueeze(dim)
    weights = counted if weight is None else where(hits, _per_class(input, weight), 0).sum(dim)
    return -where(hits, input, 0).sum(dim) * weights, weights


@_loss(F.cross_entropy)
def cross_entropy(
    input: Any, target: Any, weight: Any = None, ignore_index: Any = -100, label_smoothing: float = 0.0
) -> Any:
    dim = min(input.ndim - 1, 1)
    logs = input.log_softmax(dim)
    weighted = logs if weight is None else logs * _per_class(input, weight)
    if target.dtype.is_floating_point:
        losses, weights, counted = -(weighted * target).sum(dim), None, True
    else:
        (losses, weights), counted = nll_loss(logs, target, weight, ignore_index), target != ignore_index
    if label_smoothing:
        losses = losses * (1 - label_smoothing) - where(counted, weighted.mean(dim), 0) * label_smoothing
    return losses, weights
