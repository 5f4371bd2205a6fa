"""A branch or a `break` on a whole tile may save work, but must not let the tile's size reach the result."""

import ferrion
import ferrion.language as hl
import pytest
import torch
from ferrion import _debug, exc
from support import DEVICE, check

LENGTH, LIMIT = 70, 21


@pytest.fixture(autouse=True)
def interpreter():
    with _debug.engine("interpreter" if DEVICE == "cpu" else "native"):
        yield


def mapped(x, keep, skips, function):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        if skips(x[t], keep[t]):
            continue
        out[t] = function(x[t], keep[t])
    return out


def summed(x, keep, skips, function):
    out = x.new_empty([])
    for _ in hl.grid(1):
        total = hl.zeros([])
        for t in hl.tile(x.size(0)):
            if not skips(x[t], keep[t]):
                total += function(x[t], keep[t]).sum()
        out[()] = total
    return out


def added(x, keep, skips, function):
    out = x.new_zeros(1)
    for t in hl.tile(x.size(0)):
        if not skips(x[t], keep[t]):
            hl.atomic_add(out, [0], function(x[t], keep[t]).sum())
    return out[0]


def run(function, size, *args):
    config = size and {"block_sizes": [size]}
    return ferrion.kernel(function, config=config, autotune_effort="none")(*args)


def operands():
    x = torch.arange(LENGTH, device=DEVICE) // 20 * torch.randint(-3, 4, [LENGTH], device=DEVICE)
    return x.float(), torch.arange(LENGTH, device=DEVICE) % 30 == 11


SWAYED = {
    "any": (lambda v, keep: (v > 4).any(), lambda v, keep: v),
    "any_zero": (lambda v, keep: (v == 0).any(), lambda v, keep: v * v),
    "not_any": (lambda v, keep: not (v > 4).any(), lambda v, keep: v * 2),
    "all": (lambda v, keep: (v <= 0).all(), lambda v, keep: v + 1),
    "count": (lambda v, keep: (v > 4).sum() == 0, lambda v, keep: v),
    "greatest": (lambda v, keep: v.amax() < 4, lambda v, keep: v),
    "unused_mask": (lambda v, keep: not keep.any(), lambda v, keep: v),
    "gated_in_vain": (lambda v, keep: keep.any(), lambda v, keep: torch.where(keep, 0, v)),
}
SAVING = {
    "where": (lambda v, keep: not keep.any(), lambda v, keep: torch.where(keep, v, 0)),
    "product": (lambda v, keep: keep.sum() == 0, lambda v, keep: v * keep),
    "threshold": (lambda v, keep: (v <= 4).all(), lambda v, keep: v.masked_fill(v <= 4, 0)),
    "relu": (lambda v, keep: not (v > 0).any(), lambda v, keep: v.relu()),
    "zeros": (lambda v, keep: (v == 0).all(), lambda v, keep: v * 3),
    "magnitude": (lambda v, keep: v.abs().amax() == 0, lambda v, keep: v),
}


@pytest.mark.parametrize("loop", [mapped, summed, added])
@pytest.mark.parametrize("name", [*SWAYED, *SAVING])
def test_a_branch_on_a_tiles_data(loop, name):
    skips, function = (SWAYED | SAVING)[name]
    whole = function(*(given := operands())) * (not skips(*given))
    check(
        run(loop, (name in SAVING and 8) or None, *given, skips, function),
        whole if loop is mapped else whole.sum(),
    )
    if name in SWAYED:
        with pytest.raises(exc.TileDependence, match="block_size="):
            run(loop, 8, *given, skips, function)


def test_lanes_may_be_chosen_after_the_branch():
    def squared_if_large(x):
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            square = x[t]
            if (x[t] > 4).any():
                square = x[t] * x[t]
            out[t] = torch.where(x[t] > 4, square, x[t])
        return out

    x = operands()[0]
    check(run(squared_if_large, 8, x), torch.where(x > 4, x * x, x))


def until(x, limit, stops_before, stops_after, function):
    total, out = x.new_empty([]), torch.zeros_like(x)
    for _ in hl.grid(1):
        running = hl.zeros([])
        for t in hl.tile(x.size(0)):
            if stops_before(t, x[t], limit[0]):
                break
            running += function(t, x[t], limit[0]).sum()
            out[t] = function(t, x[t], limit[0])
            if stops_after(t, x[t], limit[0]):
                break
        total[()] = running
    return total, out


def never(t, v, limit):
    return False


@pytest.mark.parametrize(
    "stops",
    [(lambda t, v, n: t.begin >= n, never), (never, lambda t, v, n: t.end >= n)],
    ids=["before", "after"],
)
def test_a_break_at_a_loaded_limit(stops):
    x, limit = operands()[0] + 1, torch.tensor([LIMIT], device=DEVICE)
    kept = torch.cat([x[:LIMIT], x[LIMIT:] * 0])
    masked, plain = lambda t, v, n: torch.where(t.index < n, v, 0), lambda t, v, n: v
    for size, function in (8, masked), (None, plain), (1, plain):
        total, out = run(until, size, x, limit, *stops, function)
        check(total, kept.sum())
        check(out, kept)
    with pytest.raises(exc.TileDependence, match="limit"):
        run(until, 8, x, limit, *stops, plain)


def test_a_break_on_a_tiles_data():
    given = operands()[0], torch.tensor([4], device=DEVICE), never, lambda t, v, n: (v > n).any()
    check(run(until, None, *given, lambda t, v, n: v)[1], given[0])
    with pytest.raises(exc.TileDependence, match="whole tile"):
        run(until, 8, *given, lambda t, v, n: v)


def test_a_search_may_skip_tiles():
    def greatest(x):
        out, flag = x.new_empty([]), x.new_zeros([])
        for _ in hl.grid(1):
            best = hl.zeros([])
            for t in hl.tile(x.size(0)):
                if (x[t] > 0).any():
                    best, flag[()] = torch.maximum(best, x[t].amax()), 1
            out[()] = best
        return out + flag

    x = operands()[0]
    check(run(greatest, 8, x), x.amax() + 1)


def repeated(x, counts, step):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        total = hl.zeros([t])
        for turn in hl.grid(counts[t].amax()):
            total += step(x[t], turn < counts[t])
        out[t] = total
    return out


def stored(x, counts, step):
    out = x.new_zeros([x.size(0), 5])
    for t in hl.tile(x.size(0)):
        for turn in hl.grid(counts[t].amax()):
            out[t, turn] = step(x[t], turn < counts[t])
    return out.sum(1)


def tiled(x, counts, step):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        total = hl.zeros([t])
        for turns in hl.tile(counts[t].amax(), block_size=2):
            terms = hl.zeros([t, turns]) + x[t][:, None]
            total += step(terms, turns.index[None, :] < counts[t][:, None]).sum(1)
        out[t] = total
    return out


def counted_down(x, counts, step):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        total, left = hl.zeros([t]), counts[t]
        while (left > 0).any():
            total, left = total + step(x[t], left > 0), left - 1
        out[t] = total
    return out


@pytest.mark.parametrize("loop", [repeated, stored, tiled, counted_down])
def test_a_loop_that_runs_for_the_longest_lane(loop):
    x, counts = operands()[0], torch.arange(LENGTH, device=DEVICE) % 5
    for size, step in (8, lambda v, is_own: v * is_own), (None, plain := lambda v, is_own: v):
        check(run(loop, size, x, counts, step), x * counts)
    with pytest.raises(exc.TileDependence, match="any lane"):
        run(loop, 8, x, counts, plain)


def looped_as_the_first(x, counts, group):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        for _ in hl.grid(counts[group(t.begin)]):
            out[t] += x[t]
    return out


def branched_as_the_first(x, counts, group):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        value = hl.zeros([t])
        if counts[group(t.begin)] > 0:
            value = x[t] * 1
        out[t] = value
    return out


def loaded_as_the_first(x, counts, group):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        out[t] = hl.load(x, [t], extra_mask=counts[group(t.begin)] > 0)
    return out


def stored_as_the_first(x, counts, group):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0)):
        hl.store(out, [t], x[t], extra_mask=counts[group(t.begin)] > 0)
    return out


@pytest.mark.parametrize(
    "loop", [looped_as_the_first, branched_as_the_first, loaded_as_the_first, stored_as_the_first]
)
@pytest.mark.parametrize(("group", "largest"), [(lambda at: at, 1), (lambda at: at // 8, 8)], ids=["1", "8"])
def test_control_by_what_stands_at_a_tiles_bound(loop, group, largest):
    x, at = operands()[0], torch.arange(LENGTH, device=DEVICE)
    for size in None, largest:
        check(run(loop, size, x, at % 2, group), x * (group(at) % 2))
    with pytest.raises(exc.TileDependence, match="steers"):
        run(loop, 2 * largest, x, at % 2, group)


def scatter(out, x, slots, t):
    out[slots[t]] = x[t]


def scatter_add(out, x, slots, t):
    hl.atomic_add(out, [slots[t]], x[t])


def gather(out, x, slots, t):
    out[t] = x[slots[t]]


def fill(out, x, slots, t):
    out[t] = 1


@pytest.mark.parametrize("work", [scatter, scatter_add, gather, fill])
def test_padding_that_only_the_first_lane_is_tested_for(work):
    def unless_padding(x, slots):
        out = torch.zeros_like(x)
        for t in hl.tile(x.size(0)):
            if slots[t.begin] >= 0:
                work(out, x, slots, t)
        return out

    x, at = torch.rand(LENGTH, device=DEVICE) + 1, torch.arange(LENGTH, device=DEVICE)
    slots = torch.where(at % 3 == 1, -1, at)
    check(run(unless_padding, None, x, slots), (1.0 if work is fill else x) * (slots >= 0))
    with pytest.raises(exc.TileDependence, match="steers"):
        run(unless_padding, 8, x, slots)


def test_the_check_of_an_index_stops_no_lane():
    def segment_sums(x, offsets):
        out = x.new_empty([offsets.size(0) - 1])
        for t in hl.tile(out.size(0)):
            total = hl.zeros([t])
            for turn in hl.grid((offsets[t.index + 1] - offsets[t]).amax()):
                total += x[offsets[t] + turn]
            out[t] = total
        return out

    x, lengths = operands()[0], torch.arange(20, device=DEVICE) % 5
    offsets = torch.cat([lengths[:1], lengths.cumsum(0)]) + 20
    wanted = torch.stack([part.sum() for part in x[20:60].split(lengths.tolist())])
    check(run(segment_sums, None, x, offsets), wanted)
    with pytest.raises(exc.TileDependence, match="any lane"):
        run(segment_sums, 8, x, offsets)


@pytest.mark.parametrize(
    "masked",
    [
        lambda v, turn, n: torch.where(turn < n, v, 0),
        lambda v, turn, n: torch.where(turn >= n, 0, v),
        lambda v, turn, n: torch.where(~(turn >= n), v, 0),
        lambda v, turn, n: v.masked_fill(turn >= n, 0),
    ],
    ids=["keeps", "drops", "negated", "fills"],
)
def test_a_mask_that_excuses_an_index_still_stops_its_lane(masked):
    def segment_sums(x, offsets):
        out = x.new_empty([offsets.size(0) - 1])
        for t in hl.tile(out.size(0)):
            total, lengths = hl.zeros([t]), offsets[t.index + 1] - offsets[t]
            for turn in hl.grid(lengths.amax()):
                total += masked(x[offsets[t] + turn], turn, lengths)
            out[t] = total
        return out

    x, lengths = operands()[0][30:], torch.arange(20, device=DEVICE).flip(0) % 5
    offsets = torch.cat([lengths[-1:], lengths.cumsum(0)])
    check(run(segment_sums, 8, x, offsets), torch.stack([part.sum() for part in x.split(lengths.tolist())]))


def counted_in_a_branch(x):
    out = x.new_empty([])
    for _ in hl.grid(1):
        count = hl.zeros([])
        for t in hl.tile(x.size(0)):
            if (x[t] > 0).any():
                count += 1
        out[()] = count
    return out


def counted_as_flags(x):
    out = x.new_empty([])
    for _ in hl.grid(1):
        count = hl.zeros([])
        for t in hl.tile(x.size(0)):
            count += (x[t] > 0).any()
        out[()] = count
    return out


def counted_by_atomics(x):
    out = x.new_zeros(1)
    for t in hl.tile(x.size(0)):
        if (x[t] > 0).any():
            hl.atomic_add(out, [0], 1)
    return out[0]


def counted_as_atomic_flags(x):
    out = x.new_zeros(1)
    for t in hl.tile(x.size(0)):
        hl.atomic_add(out, [0], (x[t].amax() > 0).float())
    return out[0]


@pytest.mark.parametrize(
    "loop", [counted_in_a_branch, counted_as_flags, counted_by_atomics, counted_as_atomic_flags]
)
def test_counting_the_tiles_that_pass_a_test(loop):
    x = operands()[0]
    check(run(loop, None, x), (x > 0).any().float())
    with pytest.raises(exc.TileDependence, match="block_size="):
        run(loop, 8, x)


def test_a_tile_that_only_gives_its_first_row():
    def row_sums(x, counts):
        out = torch.zeros_like(x)
        for t in hl.tile(x.size(0)):
            total = hl.zeros([])
            for _ in hl.grid(counts[t.begin]):
                total += x[t.begin]
            out[t.begin] = total
        return out

    x, counts = operands()[0], torch.arange(LENGTH, device=DEVICE) % 5
    check(run(row_sums, None, x, counts), x * counts)
    with pytest.raises(exc.TileDependence, match="begin"):
        run(row_sums, 8, x, counts)


def shifted(x, t):
    x[t] = x[t] + x[t.index - 1]


def over_the_pivot(x, t):
    x[t] = x[t] / x[3]


def over_the_sum(x, t):
    x[t] = x[t] / x[:].sum()


def from_the_parent(x, t):
    x[t] = x[t] + x[t.index // 2]


def into_bins(x, t):
    x[t.index % 4] += 1


def into_pairs(x, t):
    x[(t.index - 1) // 2] += 1


def stored_twice(x, t):
    x[t.index - 1] = 1
    x[t] = 2


@pytest.mark.parametrize(
    "update", [shifted, over_the_pivot, over_the_sum, from_the_parent, into_bins, into_pairs, stored_twice]
)
@pytest.mark.parametrize(("length", "size"), [(18, 8), (37, 32), (37, None)])
def test_an_inner_loop_that_meets_its_own_stores(update, length, size):
    def in_place(x):
        for _ in hl.grid(1):
            for t in hl.tile(1, x.size(0)):
                update(x, t)

    with pytest.raises(exc.TileDependence, match="another stores"):
        run(in_place, size, torch.ones(length, device=DEVICE))


def test_two_loops_may_meet_at_any_lanes_length():
    def prefix_sums(x, counts):
        out = torch.empty_like(counts, dtype=x.dtype)
        for t in hl.tile(x.size(0)):
            total, least = hl.zeros([t]), counts[t].amin()
            for turn in hl.grid(least):
                total += x[t, turn]
            for turn in hl.grid(least, counts[t].amax()):
                total += torch.where(turn < counts[t], x[t, turn], 0)
            out[t] = total
        return out

    x, counts = torch.randn(20, 9, device=DEVICE), torch.arange(20, device=DEVICE) // 3
    check(run(prefix_sums, 8, x, counts), (x * (torch.arange(9, device=DEVICE) < counts[:, None])).sum(1))


def test_a_row_that_its_update_leaves_alone_may_be_read():
    def eliminate(a):
        for _ in hl.grid(1):
            for rows in hl.tile(a.size(0)):
                factors = torch.where(rows.index == 3, 0, a[rows, 0] / a[3, 0])
                a[rows, :] -= factors[:, None] * a[3, :][None, :]
        return a

    a = torch.rand(20, 5, device=DEVICE) + 1
    wanted = a - a[:, :1] / a[3, 0] * a[3]
    wanted[3] = a[3]
    check(run(eliminate, 8, a), wanted)


def test_an_index_check_before_a_loop_leaves_the_sizes_free():
    def bags(x, starts):
        out = x.new_empty([starts.size(0), x.size(1)])
        for t, columns in hl.tile(out.size()):
            total = hl.zeros([t, columns])
            for turn in hl.grid(3):
                total += x[starts[t] + turn, columns]
            out[t, columns] = total
        return out

    x, starts = torch.randn(20, 9, device=DEVICE), torch.arange(13, device=DEVICE)
    found = ferrion.kernel(bags, config={"block_sizes": [8, 8]})(x, starts)
    check(found, sum(x[starts + turn] for turn in range(3)))


def test_explain_says_why_a_size_is_limited():
    given = operands()[0], torch.arange(LENGTH, device=DEVICE), lambda v, is_own: v
    assert "not free: this loop runs as long" in ferrion.explain(
        ferrion.kernel(repeated), given, target="sm_90"
    )
