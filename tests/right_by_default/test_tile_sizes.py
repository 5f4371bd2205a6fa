"""A tuned tile's size does not reach the result: Ferrion takes a right size, and refuses the others."""

import ferrion
import ferrion.language as hl
import pytest
import torch
from ferrion import _debug, exc
from support import DEVICE, check, ones

ROWS, COLUMNS = 5, 75


def matrix(columns=COLUMNS):
    """Distinct whole numbers, so that sums are exact and no positions tie."""
    return torch.randperm(ROWS * columns, device=DEVICE).float().view(ROWS, columns) - 100


def untuned(function, *sizes, **settings):
    config = ferrion.Config(block_sizes=list(sizes)) if sizes else None
    return ferrion.kernel(function, config=config, autotune_effort="none", **settings)


def in_root_loop(x, function):
    out = torch.empty_like(x)
    for i, j in hl.tile(x.size()):
        out[i, j] = function(x[i, j], j)
    return out


def in_inner_loop(x, function):
    out = torch.empty_like(x)
    for i in hl.tile(x.size(0)):
        for j in hl.tile(x.size(1)):
            out[i, j] = function(x[i, j], j)
    return out


def carried(x, start, step):
    out = x.new_empty(x.size(0))
    for i in hl.tile(x.size(0)):
        state = hl.full([i], start)
        for j in hl.tile(x.size(1)):
            state = step(state, x[i, j], j)
        out[i] = state
    return out


def added_atomically(x, part):
    out = x.new_zeros(x.size(0))
    for i, j in hl.tile(x.size()):
        hl.atomic_add(out, [i], part(x[i, j], j))
    return out


class Whole:
    """The tile that PyTorch works on."""

    begin, end, id, count = 0, COLUMNS, 0, 1
    index = torch.arange(COLUMNS, device=DEVICE)


PER_TILE = {
    "scan": lambda v, t: v.cumsum(1),
    "running_maximum": lambda v, t: v.cummax(1).values,
    "softmax": lambda v, t: torch.softmax(v / 64, 1),
    "centred": lambda v, t: v - v.amax(1, keepdim=True),
    "sort": lambda v, t: v.sort(1).values,
    "topk": lambda v, t: v + v.topk(10, 1).values.sum(1, keepdim=True),
    "argsort": lambda v, t: v.argsort(1),
    "argmax": lambda v, t: v + v.argmax(1, keepdim=True),
    "arange": lambda v, t: v + torch.arange(v.size(1), device=v.device)[None, :],
    "position": lambda v, t: v + (t.index - t.begin)[None, :],
    "id": lambda v, t: v + t.id,
    "begin": lambda v, t: v + t.begin,
    "count": lambda v, t: v * t.count,
    "length": lambda v, t: v * (t.end - t.begin),
    "first_lane": lambda v, t: torch.where(t.index[None, :] == t.begin, 0.0, v),
    "product": lambda v, t: (v @ v.T).sum(1, keepdim=True) * 0 + v.sum(1, keepdim=True),
}


@pytest.mark.parametrize("function", PER_TILE.values(), ids=PER_TILE)
@pytest.mark.parametrize("loop", [in_root_loop, in_inner_loop])
def test_result_of_each_tile(loop, function):
    x = matrix()
    with _debug.engine("interpreter"):
        check(untuned(loop)(x, function), function(x, Whole).expand_as(x))
        with pytest.raises(exc.TileDependence, match="block_size="):
            untuned(loop, 8, 16)(x, function)


@pytest.mark.parametrize("name", ["tril", "flip", "roll"])
def test_lanes_that_move_within_a_tile(name):
    function = {
        "tril": lambda v, t: v.tril(),
        "flip": lambda v, t: v.flip(1),
        "roll": lambda v, t: v.roll(1, 1),
    }[name]
    x = matrix()
    with _debug.engine("interpreter"):
        check(untuned(in_root_loop)(x, function), function(x, Whole))
        with pytest.raises(exc.TileDependence):
            untuned(in_root_loop, 8, 16)(x, function)


def test_error_names_the_line_and_the_sizes_that_are_right():
    def running_sum(x):
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            sums = torch.cumsum(x[t], 0)
            out[t] = sums * 2
        return out

    with pytest.raises(exc.TileDependence, match=r"(?s)scans.*`out`.*torch\.cumsum.*at least 128"):
        untuned(running_sum, 16)(ones(100))
    with pytest.raises(exc.TileDependence, match="cumsum"):
        untuned(running_sum)(ones((1 << 20) + 1))


def test_covering_tile(engine):
    x = matrix()
    check(untuned(in_root_loop)(x, PER_TILE["scan"]), x.cumsum(1))
    check(untuned(in_root_loop, 2, 128)(x, PER_TILE["scan"]), x.cumsum(1))


def test_search_keeps_to_covering_tiles(native):
    kernel, x = ferrion.kernel(in_root_loop, autotune_effort="quick"), matrix(300)
    candidates = _debug.candidates(kernel, (x, PER_TILE["scan"]))
    assert candidates and all(config["block_sizes"][1] >= 300 for config in candidates)


@pytest.mark.parametrize("loop", [in_root_loop, in_inner_loop])
def test_changing_shapes_outgrow_a_covering_tile(loop):
    free, given = untuned(loop, static_shapes=False), untuned(loop, 8, 64, static_shapes=False)
    with _debug.engine("interpreter"):
        for columns in 19, 51, 301, 3:
            check(free(x := matrix(columns), PER_TILE["scan"]), x.cumsum(1))
        for columns in 19, 51:
            check(given(x := matrix(columns), PER_TILE["scan"]), x.cumsum(1))
        with pytest.raises(exc.TileDependence):
            given(matrix(67), PER_TILE["scan"])


BADLY_CARRIED = {
    "means": (0.0, lambda s, v, t: s + v.mean(1)),
    "sum_of_maxima": (0.0, lambda s, v, t: s + v.amax(1)),
    "greatest_sum": (-1e9, lambda s, v, t: torch.maximum(s, v.sum(1))),
    "norms": (0.0, lambda s, v, t: s + v.square().sum(1).sqrt()),
    "softmax": (0.0, lambda s, v, t: s + (torch.softmax(v / 64, 1) * v).sum(1)),
    "product_of_sums": (0.0, lambda s, v, t: s + v.sum(1) * v.abs().sum(1)),
    "bias_each_turn": (0.0, lambda s, v, t: s + v.sum(1) + 1),
    "decay_each_turn": (1.0, lambda s, v, t: s * 0.5 + v.sum(1)),
    "turns": (0.0, lambda s, v, t: s + 1),
    "overwritten": (0.0, lambda s, v, t: v.sum(1)),
    "positions": (0.0, lambda s, v, t: s + (v * torch.arange(v.size(1), device=v.device)[None, :]).sum(1)),
    "greatest_running_sum": (-1e9, lambda s, v, t: torch.maximum(s, v.cumsum(1).amax(1))),
}


@pytest.mark.parametrize(("start", "step"), BADLY_CARRIED.values(), ids=BADLY_CARRIED)
def test_carried_value_that_does_not_merge_the_parts(start, step):
    x = matrix()
    with _debug.engine("interpreter"):
        check(untuned(carried)(x, start, step), step(torch.full_like(x[:, 0], start), x, Whole))
        with pytest.raises(exc.TileDependence):
            untuned(carried, 8, 16)(x, start, step)


PARTS = {
    "sum": lambda v, t: v.sum(1),
    "scaled": lambda v, t: -v.sum(1) / 4 + v.abs().sum(1),
    "weighted_mean": lambda v, t: (v * 0 + 2).mean(1) * (t.end - t.begin),
    "bias_once": lambda v, t: v.sum(1) + (t.begin == 0) * 3,
    "end_of_a_scan": lambda v, t: torch.where(t.index[None, :] == t.end - 1, v.cumsum(1), 0.0).sum(1),
    "moved_lanes": lambda v, t: torch.cat([v, v * 2], 1).sum(1),
    "positions": lambda v, t: (v * t.index[None, :]).sum(1),
    "valid_lanes": lambda v, t: torch.where(t.index[None, :] < t.end, v + 1, 0.0).sum(1),
    "length": lambda v, t: v.sum(1) + (t.end - t.begin),
}


@pytest.mark.parametrize("part", PARTS.values(), ids=PARTS)
def test_parts_that_a_sum_merges(part):
    x = matrix()
    with _debug.engine("interpreter"):
        check(untuned(added_atomically, 2, 16)(x, part), part(x, Whole))
        check(untuned(carried, 2, 16)(x, 0.0, lambda s, v, t: s + part(v, t)), part(x, Whole))


@pytest.mark.parametrize(
    "part",
    [lambda v, t: v.mean(1), lambda v, t: v.amax(1), lambda v, t: v.sum(1) + 1, lambda v, t: 1.0],
    ids=["mean", "maximum", "bias", "constant"],
)
def test_parts_that_an_atomic_does_not_merge(part):
    x = matrix()
    with _debug.engine("interpreter"):
        check(untuned(added_atomically)(x, part), x[:, 0] * 0 + part(x, Whole))
        with pytest.raises(exc.TileDependence):
            untuned(added_atomically, 8, 16)(x, part)


def row_mean(x):
    out = x.new_empty(x.size(0))
    for i in hl.tile(x.size(0)):
        total, count = hl.zeros([i]), 0
        for j in hl.tile(x.size(1)):
            chunk = x[i, j]
            total += chunk.sum(1)
            count += chunk.size(1)
        out[i] = total / count
    return out


def test_size_of_a_tile_as_its_length():
    given, free = untuned(row_mean, 4, 16, static_shapes=False), untuned(row_mean, static_shapes=False)
    with _debug.engine("interpreter"):
        check(given(ones(4, 64)), ones(4))
        for columns in 64, 48, 44, 75:
            check(free(ones(4, columns)), ones(4))
        for columns in 56, 75:
            with pytest.raises(exc.TileDependence, match=r"count \+= chunk"):
                given(ones(4, columns))
        with pytest.raises(exc.TileDependence):
            untuned(in_root_loop)(matrix(), lambda v, t: v / t.block_size)


def position_of_maximum(x, offset):
    out = x.new_empty(x.size(0), dtype=torch.int64)
    for i in hl.tile(x.size(0)):
        best, where = hl.full([i], -1e9), hl.zeros([i], dtype=torch.int64)
        for j in hl.tile(x.size(1)):
            value, at = x[i, j].max(1)
            where = torch.where(value > best, at + offset(j), where)
            best = torch.maximum(best, value)
        out[i] = where
    return out


def test_position_that_the_tiles_begin_completes():
    x = matrix()
    with _debug.engine("interpreter"):
        check(untuned(position_of_maximum, 2, 16)(x, lambda t: t.begin), x.argmax(1))
        check(untuned(position_of_maximum, 2, 16)(x, lambda t: t.id * t.block_size), x.argmax(1))
        with pytest.raises(exc.TileDependence, match="positions"):
            untuned(position_of_maximum, 2, 16)(x, lambda t: 0)


def chained_scan(x):
    out = torch.empty_like(x)
    for i in hl.tile(x.size(0)):
        before = hl.zeros([i])
        for j in hl.tile(x.size(1)):
            out[i, j] = x[i, j].cumsum(1) + before[:, None]
            before += x[i, j].sum(1)
    return out


def scan_after_a_prefix(x):
    out = torch.empty_like(x)
    for i, j in hl.tile(x.size()):
        before = hl.zeros([i])
        for k in hl.tile(j.begin, block_size=8):
            before += x[i, k].sum(1)
        out[i, j] = x[i, j].cumsum(1) + before[:, None]
    return out


def scan_in_two_passes(x):
    size = hl.register_block_size(x.size(1))
    out, totals = torch.empty_like(x), x.new_empty(x.size(0), ferrion.cdiv(x.size(1), size))
    for i, j in hl.tile(x.size(), block_size=[2, size]):
        out[i, j] = x[i, j].cumsum(1)
        totals[i, j.id] = x[i, j].sum(1)
    for i, j in hl.tile(x.size(), block_size=[None, size]):
        for k in range(j.id):
            out[i, j] += totals[i, k][:, None]
    return out


def scan_from_the_last_result(x):
    out = torch.empty_like(x)
    for i in hl.tile(x.size(0)):
        for j in hl.tile(x.size(1)):
            out[i, j] = x[i, j].cumsum(1) + torch.where(j.begin > 0, out[i, j.begin - 1], 0.0)[:, None]
    return out


def scan_as_a_product(x):
    out = torch.empty_like(x)
    for i in hl.tile(x.size(0)):
        before = hl.zeros([i])
        for j in hl.tile(x.size(1)):
            out[i, j] = x[i, j] @ (j.index[:, None] <= j.index[None, :]).float() + before[:, None]
            before += x[i, j].sum(1)
    return out


@pytest.mark.parametrize(
    "function",
    [chained_scan, scan_after_a_prefix, scan_in_two_passes, scan_from_the_last_result, scan_as_a_product],
)
def test_scan_that_goes_on_from_the_tiles_before(function):
    with _debug.engine("interpreter"):
        check(untuned(function, 16, 16)(x := matrix()), x.cumsum(1))


def test_carried_value_used_before_it_is_complete():
    def shares(x):
        out = torch.empty_like(x)
        for i in hl.tile(x.size(0)):
            top = hl.full([i], -1e9)
            for j in hl.tile(x.size(1)):
                top = torch.maximum(top, x[i, j].amax(1))
                out[i, j] = x[i, j] - top[:, None]
        return out

    with _debug.engine("interpreter"):
        check(untuned(shares)(x := matrix()), x - x.amax(1, keepdim=True))
        with pytest.raises(exc.TileDependence):
            untuned(shares, 8, 16)(x)


def never_rescaled(x):
    out = x.new_empty(x.size(0))
    for i in hl.tile(x.size(0)):
        top, total = hl.full([i], -1e9), hl.zeros([i])
        for j in hl.tile(x.size(1)):
            top = torch.maximum(top, x[i, j].amax(1))
            total += torch.exp(x[i, j] - top[:, None]).sum(1)
        out[i] = top + total.log()
    return out


def halved_if_large(x):
    for i, j in hl.tile(x.size(), block_size=[1, None]):
        if x[i, j].amax() > 250:
            x[i, j] = x[i, j] / 2
    return x


def test_sum_that_is_never_rescaled_and_branch_on_a_tiles_maximum():
    x = matrix()
    with _debug.engine("interpreter"):
        check(untuned(never_rescaled)(x), x.logsumexp(1))
        check(untuned(halved_if_large)(x.clone()), torch.where(x.amax(1, keepdim=True) > 250, x / 2, x))
        for kernel in untuned(never_rescaled, 8, 16), untuned(halved_if_large, 16):
            with pytest.raises(exc.TileDependence):
                kernel(x)


def test_parts_stored_by_the_tiles_id():
    def registered(x):
        size = hl.register_block_size(x.size(0))
        parts = x.new_empty(ferrion.cdiv(x.size(0), size))
        for t in hl.tile(x.size(0), block_size=size):
            parts[t.id] = x[t].sum()
        return parts.sum()

    def assumed(x):
        parts = x.new_empty(ferrion.cdiv(x.size(0), 16))
        for t in hl.tile(x.size(0)):
            parts[t.id] = x[t].sum()
        return parts

    with _debug.engine("interpreter"):
        for sizes in (), (4,), (256,):
            check(untuned(registered, *sizes)(ones(20)), 20)
        with pytest.raises(exc.TileDependence, match="register_block_size"):
            untuned(assumed)(ones(100))


def test_tile_within_what_its_begin_names():
    def scaled(x, scales):
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            out[t] = x[t] * scales[t.begin // 16]
        return out

    def by_rows(x):
        out = torch.empty_like(x)
        for i, j in hl.tile(x.size()):
            out[i.begin, j] = x[i.begin, j] + 1
        return out

    x, scales = matrix(), torch.arange(5.0, device=DEVICE)
    with _debug.engine("interpreter"):
        for sizes in (), (8,), (16,):
            check(untuned(scaled, *sizes)(ones(75), scales), scales.repeat_interleave(16)[:75])
        check(untuned(by_rows)(x), x + 1)
        for function, sizes, arguments in (scaled, [32], (ones(75), scales)), (by_rows, [2, 16], (x,)):
            with pytest.raises(exc.TileDependence):
                untuned(function, *sizes)(*arguments)


def test_shift_in_place_along_an_inner_tile():
    def shift(x, by: hl.constexpr):
        for i in hl.tile(x.size(0)):
            for j in hl.tile(1, x.size(1) - 1):
                x[i, j] = x[i, j + by]
        return x[:, 1:-1]

    x = matrix()
    with _debug.engine("interpreter"):
        check(untuned(shift, 2, 16)(x.clone(), 1), x[:, 2:])
        check(untuned(shift, 2, 128)(x.clone(), -1), x[:, :-2])
        with pytest.raises(exc.TileDependence):
            untuned(shift, 2, 16)(x.clone(), -1)


def test_size_that_the_kernel_fixes_is_the_users():
    def maxima(x):
        out = x.new_empty(ferrion.cdiv(x.size(0), 16))
        for t in hl.tile(x.size(0), block_size=16):
            out[t.id] = x[t].cumsum(0).amax()
        return out

    with _debug.engine("interpreter"):
        check(untuned(maxima)(ones(40)), [16, 16, 8])


def test_kernel_that_reports_its_tiling():
    def ids(out):
        for t in hl.tile(out.size(0)):
            out[t] = t.id + 1
        return out

    with _debug.engine("interpreter"):
        check(untuned(ids, 4)(ones(6)), [1, 1, 1, 1, 2, 2])
        check(untuned(ids)(ones(600)), ones(600))
