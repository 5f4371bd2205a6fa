"""An index into a block gives PyTorch's result or raises."""

import ferrion
import ferrion.language as hl
import pytest
import torch
import torch.nn.functional as F
from ferrion import _debug, exc
from support import DEVICE, check, host_only

WIDTH = 5


def of_rows(x, index, function):
    out = x.new_empty(x.size(0))
    for t in hl.tile(x.size(0), block_size=4):
        out[t] = function(x[t, :], index[t])
    return out


def of_columns(x, index, function):
    """The indexed dimension is one short tile."""
    out = x.new_empty(x.size(0))
    for t in hl.tile(x.size(1), block_size=8):
        out[:] = function(x[:, t], index[:])
    return out


# Whether a negative index counts from the end, and the call.
CALLS = {
    "gather": (False, lambda v, i: v.gather(1, i[:, None]).sum(1)),
    "take_along_dim": (True, lambda v, i: v.take_along_dim(i[:, None], 1).sum(1)),
    "index_select": (False, lambda v, i: v.amax(0).index_select(0, i) * 0 + i.float()),
    "subscript": (True, lambda v, i: torch.ones_like(v).cumsum(1).amax(0)[i]),
    "take": (True, lambda v, i: torch.ones_like(v).cumsum(1).amax(0).take(i)),
    "scatter": (False, lambda v, i: v.scatter(1, i[:, None], 9.0).sum(1)),
    "scatter_add": (False, lambda v, i: v.scatter_add(1, i[:, None], v.amax(1, True)).sum(1)),
    "scatter_reduce": (False, lambda v, i: v.scatter_reduce(1, i[:, None], v.amax(1, True), "amax").sum(1)),
    "index_fill": (True, lambda v, i: torch.zeros_like(v).index_fill(1, i, 9.0).amax(1)),
    "one_hot": (False, lambda v, i: (F.one_hot(i, v.size(1)) * v).sum(1)),
    "embedding": (False, lambda v, i: F.embedding(i, torch.ones_like(v).cumsum(1).amax(0)[:, None]).sum(1)),
    "nll_loss": (False, lambda v, i: F.nll_loss(v, i, reduction="none")),
    "cross_entropy": (False, lambda v, i: F.cross_entropy(v, i, reduction="none")),
}


@host_only
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("layout", [of_rows, of_columns])
def test_index_out_of_range(name, layout):
    wraps, function = CALLS[name]
    kernel, x = ferrion.kernel(layout, autotune_effort="none"), torch.randn(6, WIDTH)
    with _debug.engine("interpreter"):
        for last in range(-WIDTH - 1, WIDTH + 2):
            index = torch.tensor([0, 1, 2, 3, 4, last])
            if -WIDTH * wraps <= last < WIDTH:
                check(
                    kernel(x, index, function),
                    function(x, index % WIDTH if name == "take_along_dim" else index),
                )
            else:
                with pytest.raises(exc.IndexOutOfRange) as caught:
                    kernel(x, index, function)
                assert name in caught.value.location.text


@host_only
def test_label_out_of_range_on_each_back_end(engine):
    kernel, function = ferrion.kernel(of_rows, autotune_effort="none"), CALLS["cross_entropy"][1]
    x, labels = torch.randn(6, WIDTH), torch.tensor([0, -100, 2, 3, 4, -100])
    check(kernel(x, labels, function), function(x, labels))
    with pytest.raises(exc.IndexOutOfRange):
        kernel(x, labels.clamp(min=0) + 1, function)


def test_lane_that_is_discarded_may_be_out_of_range(engine):
    def picked(v, i):
        return torch.where(i < WIDTH, v.gather(1, i[:, None]).squeeze(1), -1.0)

    x, index = torch.randn(6, WIDTH, device=DEVICE), torch.tensor([0, 9, 2, 3, 4, 70], device=DEVICE)
    want = torch.where(index < WIDTH, x.gather(1, index[:, None] % WIDTH)[:, 0], -1)
    check(ferrion.kernel(of_rows, autotune_effort="none")(x, index, picked), want)


@host_only
@pytest.mark.parametrize(
    "function",
    [
        lambda v, i: v[:, torch.arange(3) * 3].sum(1),
        lambda v, i: v.narrow(1, 3, 3).sum(1),
        lambda v, i: v.narrow(1, i.amax(), 3).sum(1),
        lambda v, i: v[:, i.amax().item() : i.amax().item() + 3].sum(1),
        lambda v, i: v.select_scatter(v[:, 0], 1, WIDTH).sum(1),
        lambda v, i: v.kthvalue(WIDTH + 1).values,
        lambda v, i: v.quantile(i.amax().float(), 1),
    ],
)
def test_other_positions_out_of_range(function):
    with _debug.engine("interpreter"), pytest.raises(exc.Base) as caught:
        ferrion.kernel(of_rows, autotune_effort="none")(torch.randn(6, WIDTH), torch.full([6], 3), function)
    assert not isinstance(caught.value, exc.InternalError)
