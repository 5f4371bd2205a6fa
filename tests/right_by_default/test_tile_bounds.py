"""Code that follows a tile's bounds, or cuts it into parts, is refused unless all sizes give one result."""

import ferrion
import ferrion.language as hl
import pytest
import torch
from ferrion import _debug, exc
from support import DEVICE, check


@pytest.fixture(autouse=True)
def interpreter():
    with _debug.engine("interpreter" if DEVICE == "cpu" else "native"):
        yield


def matrix():
    return torch.randperm(40 * 64, device=DEVICE).float().view(40, 64) - 100


def run(function, x, size):
    """Every tuned tile gets `size`."""
    sites = len(ferrion.kernel(function, autotune_effort="none").bind((x,)).config_spec.block_sizes)
    return ferrion.kernel(function, config=ferrion.Config(block_sizes=[size] * sites))(x)


def odd_tiles_negated(x):
    out = torch.empty_like(x)
    for t in hl.tile(x.size(0)):
        if t.id % 2 == 1:
            out[t, :] = -x[t, :]
        else:
            out[t, :] = x[t, :]
    return out


def first_tile_doubled(x):
    out = torch.empty_like(x)
    for t in hl.tile(x.size(0)):
        rows = x[t, :]
        if t.id == 0:
            rows = rows * 2
        out[t, :] = rows
    return out


def first_tile_left_out(x):
    out = x.new_empty(x.size(0))
    for i in hl.grid(x.size(0)):
        total = hl.zeros([])
        for j in hl.tile(x.size(1)):
            if j.id > 0:
                total = total + x[i, j].sum()
        out[i] = total
    return out


def causal_without_mask(x):
    out = x.new_empty(x.size(0))
    for i in hl.tile(x.size(0)):
        total = hl.zeros([i])
        for j in hl.tile(i.end):
            total = total + x[i, j].sum(1)
        out[i] = total
    return out


def halves_exchanged(x):
    out = torch.empty_like(x)
    for i in hl.grid(x.size(0)):
        for j in hl.tile(x.size(1)):
            first, second = x[i, j].reshape(2, -1).unbind(0)
            out[i, j] = torch.stack([second, first]).reshape(j)
    return out


def halves_multiplied(x):
    out = x.new_zeros(x.size(0))
    for i in hl.grid(x.size(0)):
        for j in hl.tile(x.size(1)):
            first, second = hl.split(x[i, j].reshape(2, -1).T)
            hl.atomic_add(out, [i], (first * second).sum())
    return out


def greatest_argmax(x):
    out = torch.zeros(x.size(0), dtype=torch.int64, device=x.device)
    for i, j in hl.tile(x.size()):
        hl.atomic_max(out, [i], x[i, j].argmax(1) + j.begin)
    return out


@pytest.mark.parametrize(
    "function",
    [
        odd_tiles_negated,
        first_tile_doubled,
        first_tile_left_out,
        causal_without_mask,
        halves_exchanged,
        halves_multiplied,
        greatest_argmax,
    ],
)
def test_a_size_that_reaches_the_result_is_refused(function):
    with pytest.raises((exc.TileDependence, exc.InvalidConfig)):
        run(function, matrix(), 16)


def causal(x):
    out = x.new_empty(x.size(0))
    for i in hl.tile(x.size(0)):
        total = hl.zeros([i])
        for j in hl.tile(i.end):
            total = total + torch.where(i.index[:, None] >= j.index[None, :], x[i, j], 0).sum(1)
        out[i] = total
    return out


def causal_by_skipping(x):
    out = x.new_empty(x.size(0))
    for i in hl.tile(x.size(0)):
        total = hl.zeros([i])
        for j in hl.tile(x.size(1)):
            if j.begin < i.end:
                total = total + torch.where(i.index[:, None] >= j.index[None, :], x[i, j], 0).sum(1)
        out[i] = total
    return out


def started_by_first_tile(x):
    out = x.new_empty(x.size(0))
    for i in hl.tile(x.size(0)):
        total = hl.zeros([i])
        for j in hl.tile(x.size(1)):
            if j.id == 0:  # noqa: SIM108
                total = x[i, j].sum(1)
            else:
                total = total + x[i, j].sum(1)
        out[i] = total
    return out


def within_its_batch(x):
    out = x.new_empty(x.size(0))
    for i in hl.tile(x.size(0)):
        total, start = hl.zeros([i]), i.begin // 32 * 32
        for j in hl.tile(start, start + 32):
            total = total + x[i, j].sum(1)
        out[i] = total
    return out


def summed_in_halves(x):
    out = x.new_zeros(x.size(0))
    for i in hl.grid(x.size(0)):
        for j in hl.tile(x.size(1)):
            hl.atomic_add(out, [i], x[i, j].reshape(2, -1).sum(1).sum())
    return out


def scan_by_branches(x):
    out = torch.empty_like(x)
    for i in hl.tile(x.size(0)):
        for j in hl.tile(x.size(1)):
            if j.begin == 0:
                out[i, j] = x[i, j].cumsum(1)
            else:
                out[i, j] = x[i, j].cumsum(1) + out[i, j.begin - 1][:, None]
    return out


def scan_then_offset(x):
    out = torch.empty_like(x)
    for i in hl.tile(x.size(0)):
        for j in hl.tile(x.size(1)):
            out[i, j] = x[i, j].cumsum(1)
            if j.begin > 0:
                out[i, j] += out[i, j.begin - 1][:, None]
    return out


RIGHT = {
    causal: lambda x: x.tril().sum(1),
    causal_by_skipping: lambda x: x.tril().sum(1),
    started_by_first_tile: lambda x: x.sum(1),
    within_its_batch: lambda x: torch.cat([x[:32, :32].sum(1), x[32:, 32:].sum(1)]),
    summed_in_halves: lambda x: x.sum(1),
    scan_by_branches: lambda x: x.cumsum(1),
    scan_then_offset: lambda x: x.cumsum(1),
}


@pytest.mark.parametrize("function", RIGHT)
def test_bounds_that_do_not_reach_the_result(function):
    x = matrix()
    check(run(function, x, 16), RIGHT[function](x))


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@ferrion.kernel(autotune_effort="none")
def put_rows(x, places, out):
    for t in hl.tile(x.size(0)):
        hl.store(out, [places[t], slice(None)], x[t, :], extra_mask=(places[t] >= 0)[:, None])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_distinct_loaded_indices_repeat_exactly(dtype, deterministic):
    x, places = matrix().to(dtype), torch.randperm(50, device=DEVICE)[:40]
    places[-2:] = -1
    out = x.new_ones(50, 64)
    expected = out.index_put((places[:-2],), x[:-2])
    put_rows(x, places, out)
    assert torch.equal(out, expected)
    if DEVICE == "cpu":
        places[3] = places[30]
        with pytest.raises(exc.NotDeterministic, match="two indices name one element"):
            put_rows(x, places, out)
