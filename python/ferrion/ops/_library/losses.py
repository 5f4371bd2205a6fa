"""The negative log-likelihood."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ... import language as hl
from .._declined import require
from .bounds import in_range, new_alarm, require_quiet
from .common import Block, dynamic, operator, require_floats, widen, widened
from .elementwise import fill

_NONE, _MEAN, _SUM = range(3)


def _classes(x: Any, target: Block, weight: Any, ignored: Any, alarm: Any) -> tuple[Block, Block, Block]:
    """Each row's class, whether it counts, and its weight."""
    counts = target != ignored
    label = in_range(torch.where(counts, target.long(), 0), x.size(1), alarm)
    scale = counts.to(widened(x.dtype)) if weight is None else torch.where(counts, widen(weight[label]), 0)
    return label, counts, scale


def _losses(x: Any, rows: Any, target: Any, weight: Any, ignored: Any, alarm: Any) -> tuple[Block, Block]:
    label, counts, scale = _classes(x, target[rows], weight, ignored, alarm)
    picked = x[rows.index[:, None], label[:, None]].sum(1)
    return torch.where(counts, -widen(picked) * scale, 0), scale


@dynamic
def _each(out: Tensor, x: Tensor, target: Tensor, weight: Any, ignored: int, alarm: Any) -> None:
    for rows in hl.tile(x.size(0)):
        out[rows] = _losses(x, rows, target, weight, ignored, alarm)[0]


@dynamic
def _total(
    outs: Any, x: Tensor, target: Tensor, weight: Any, ignored: int, alarm: Any, is_mean: hl.constexpr
) -> None:
    for only in hl.grid(1):
        loss = hl.zeros([], widened(x.dtype))
        mass = hl.zeros([], widened(x.dtype))
        for rows in hl.tile(x.size(0)):
            losses, scales = _losses(x, rows, target, weight, ignored, alarm)
            loss, mass = loss + losses.sum(), mass + scales.sum()
        outs[0][only] = loss / mass if is_mean else loss
        outs[1][only] = mass


def at_labels(slopes: Block, label: Block, counts: Block, classes: Block) -> Block:
    """Each row's slope in the column of its class, and 0 elsewhere. It takes whole tensors too."""
    return torch.where(counts[:, None] & (label[:, None] == classes[None, :]), slopes[:, None], 0)


@dynamic
def _gradient(
    out: Tensor, grad: Tensor, target: Tensor, weight: Any, mass: Any, ignored: int, alarm: Any
) -> None:
    for rows, columns in hl.tile(out.size()):
        label, counts, scale = _classes(out, target[rows], weight, ignored, alarm)
        slope = -widen(grad[rows]) if mass is None else -widen(grad[rows]) / widen(mass[0])
        out[rows, columns] = at_labels(slope * scale, label, counts, columns.index)


def _as_batch(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int) -> tuple[Tensor, Tensor]:
    require_floats(x, weight)
    require(x.dim() in (1, 2) and target.dim() <= 1 and reduction in range(3), "a row or a batch of rows")
    require(target.dtype in (torch.int64, torch.uint8) and target.device == x.device, "classes as int64")
    x, target = x if x.dim() == 2 else x[None], target if target.dim() else target[None]
    require(target.size(0) == x.size(0) and (x.size(1) or not x.size(0)), "a class for each row")
    require(weight is None or weight.shape == (x.size(1),), "a weight for each class")
    return x, target


@operator("nll_loss_forward.default")
def nll_loss(
    self: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> tuple[Tensor, Tensor]:
    x, target = _as_batch(self, target, weight, reduction)
    rows, alarm, is_each = x.size(0), new_alarm(x), reduction == _NONE and self.dim() == 2
    out, mass = x.new_empty((rows,) if is_each else ()), x.new_empty(())
    if not rows:
        return fill(out, math.nan if reduction == _MEAN else 0), fill(mass, 0)
    if is_each:
        _each(out, x, target, weight, ignore_index, alarm)
        fill(mass, 0)
    else:
        outs = out.view(1), mass.view(1)
        _total(outs, x, target, weight, ignore_index, alarm, reduction == _MEAN)
    require_quiet(alarm)
    return out, mass


@operator("nll_loss_backward.default")
def nll_loss_backward(
    grad_output: Tensor,
    self: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
) -> Tensor:
    x, target = _as_batch(self, target, weight, reduction)
    require_floats(x, grad_output, total_weight)
    expected = x.size(0) if reduction == _NONE else 1
    require(grad_output.dim() <= 1 and grad_output.numel() == expected, "a gradient like the loss")
    require(total_weight.numel() == 1, "one total weight")
    out, alarm = self.new_empty(self.shape), new_alarm(x)
    if out.numel():
        mass = total_weight.view(1) if reduction == _MEAN else None
        _gradient(out.view(x.shape), grad_output.view(-1), target, weight, mass, ignore_index, alarm)
    require_quiet(alarm)
    return out
