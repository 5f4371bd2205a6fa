"""A function along a short last tile sees the elements that PyTorch would, and no invalid lane."""

import math

import ferrion
import ferrion.language as hl
import pytest
import torch
import torch.nn.functional as F
from ferrion import _debug
from support import DEVICE, check, host_only

TILE = 16


def of_each_tile(x, function, width):
    out = x.new_empty(ferrion.cdiv(x.size(0), TILE), width)
    for t in hl.tile(x.size(0), block_size=TILE):
        out[t.id, :] = function(x[t])
    return out


def run(function, x, width):
    return ferrion.kernel(of_each_tile, autotune_effort="none")(x, function, hl.constexpr(width))


@pytest.mark.parametrize(("k", "largest"), [(4, True), (4, False), (12, True), (12, False)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32], ids=str)
def test_topk_is_filled_up_with_what_loses(engine, k, largest, dtype):
    x = (torch.randperm(TILE + 2, device=DEVICE) + 1).to(dtype) * (-1 if largest else 1)
    limits = (-math.inf, math.inf) if dtype.is_floating_point else (-(2**31), 2**31 - 1)
    last = F.pad(x[TILE:].topk(2, largest=largest).values, (0, k - 2), value=limits[not largest])
    want = torch.stack([x[:TILE].topk(k, largest=largest).values, last])
    assert torch.equal(run(lambda v: v.topk(k, largest=largest).values, x, k), want)


@pytest.mark.parametrize("k", [4, 12])
def test_topk_names_no_element_twice(engine, k):
    x = torch.randn(TILE + 2, device=DEVICE)
    positions = run(lambda v: v.topk(k).indices, x, k)[1]
    check(positions[:2], x[TILE:].argsort(descending=True))
    assert (positions[2:] >= 2).all()


def test_sort_is_filled_up_with_what_loses(engine):
    x = torch.tensor([-3.0, -1, -2], device=DEVICE)
    check(run(lambda v: v.sort(descending=True).values, x, TILE)[0], [-1, -2, -3] + [-math.inf] * 13)


def test_topk_of_a_slice_that_ends_at_a_run_time_position(engine):
    @ferrion.kernel(autotune_effort="none")
    def best_so_far(x):
        out = x.new_empty(x.size(0), 2)
        for i in hl.grid(x.size(0)):
            out[i, :] = x[: i + 1].topk(2).values
        return out

    check(best_so_far(torch.tensor([-3.0, -1, -2], device=DEVICE)), [[-3, -math.inf], [-1, -3], [-1, -2]])


@pytest.mark.parametrize(("length", "block_size"), [(3, 4), (12, 16)])
def test_topk_of_one_tuned_tile_that_may_have_too_few_lanes(engine, length, block_size):
    @ferrion.kernel(config=ferrion.Config(block_sizes=[block_size]))
    def best(x):
        out = x.new_empty(1, 10)
        for t in hl.tile(x.size(0)):
            out[0, :] = x[t].topk(10).values
        return out

    x = -1.0 - torch.randperm(length, device=DEVICE)
    check(best(x)[0], F.pad(x, (0, 10), value=-math.inf).topk(10).values)


def weighted(v):
    """A sum that shows both the elements and their order."""
    return v.cumsum(0).sum()


NUMBERS = """
    v.median(); v.nanmedian(); v.kthvalue(3).values; v.quantile(0.9); v.mode().values; v.argmax(); v.argmin()
    v.topk(3).values.sum(); v[-1]; v[-2]; v.select(0, -3); weighted(v[-3:]); weighted(v[:-1])
    weighted(v[1:-2])
    weighted(v[-9:-1]); weighted(v.narrow(0, -2, 2)); weighted(v.diff()); weighted(v.diff(2)); v[1:][-1]
    torch.trapezoid(v); weighted(v.flip(0)); v[1:].flip(0)[0]; weighted(v[1:].roll(2, 0)); weighted(v.roll(2))
    torch.stack([v, v * 2]).roll(1)[0, 0]; F.pad(v, (1, 2), value=3.0)[-2]
    weighted(F.pad(v, (1, 2), value=3.0)); weighted(F.pad(v, (1, -2)))
    weighted(F.pad(v[None], (2, 3), "reflect")[0])
    weighted(F.pad(v[None], (2, 3), "replicate")[0]); weighted(F.pad(v[None], (2, 3), "circular")[0])
    weighted(v.unfold(0, 3, 2).sum(1)); weighted(F.max_pool1d(v[None], 2)[0])
    weighted(F.avg_pool1d(v[None], 3, 2, 1)[0]); weighted(v.select_scatter(v[0], 0, -1))
    weighted(v.slice_scatter(v[:2], 0, -2)); weighted(v.index_fill(0, torch.tensor([-1]), 5.0))
    v.take_along_dim(torch.tensor([-2]), 0)[0]
    F.scaled_dot_product_attention(*[torch.stack([v, v / 2]) / 9] * 3).sum()
"""


@pytest.mark.parametrize("text", [each.strip() for each in NUMBERS.strip().replace("\n", ";").split(";")])
def test_a_short_tile_ends_at_its_last_valid_lane(text):
    function = eval(f"lambda v: {text}", globals())
    x = -1.0 - torch.randperm(TILE + 5)
    with _debug.engine("interpreter" if DEVICE == "cpu" else "native"):
        got = run(function, x.to(DEVICE), 1)
    check(got[:, 0], torch.stack([function(part) for part in x.split(TILE)]))


@host_only
@pytest.mark.parametrize("function", [lambda v: v[2], lambda v: v[-3], lambda v: v.kthvalue(3).values])
def test_an_element_that_a_short_tile_lacks(function):
    x = torch.arange(TILE + 3.0)
    with _debug.engine("interpreter"):
        check(run(function, x, 1)[:, 0], torch.stack([function(part) for part in x.split(TILE)]))
        with pytest.raises(ferrion.exc.IndexOutOfRange):
            run(function, x[:-1], 1)


@pytest.mark.parametrize("function", [lambda v: v.flip(1), lambda v: v.roll(1, 1)], ids=["flip", "roll"])
def test_a_jagged_tile_has_no_common_end(function):
    @ferrion.kernel(config=ferrion.Config(block_sizes=[4]))
    def moved(x, lengths):
        out = torch.zeros_like(x)
        for i in hl.tile(x.size(0), block_size=2):
            for j in hl.jagged_tile(lengths[i]):
                out[i, j] = function(x[i, j])
        return out

    with pytest.raises(ferrion.exc.InvalidJaggedTileUsage):
        moved(torch.ones(2, 4, device=DEVICE), torch.tensor([2, 4], device=DEVICE))
