"""A certain race between programs is refused or made right, and results repeat where that is asked for."""

import ferrion
import ferrion.language as hl
import pytest
import torch
from ferrion import _debug, exc
from support import DEVICE, check, ones

pytestmark = pytest.mark.filterwarnings("error")
N = 50


@pytest.fixture(autouse=True)
def _interpreted():
    with _debug.engine("interpreter"):
        yield


def untuned(function, *sizes, **settings):
    config = ferrion.Config(block_sizes=list(sizes)) if sizes else None
    return ferrion.kernel(function, config=config, autotune_effort="none", **settings)


def numbers(*shape):
    return torch.randperm(torch.Size(shape).numel(), device=DEVICE).float().view(shape) + 1


def in_place(x, read):
    for t in hl.tile(x.size(0)):
        x[t] = read(x, t.index)
    return x


READS = {
    "previous": lambda x, at: x[(at - 1).clamp(min=0)],
    "next": lambda x, at: x[(at + 1).clamp(max=N - 1)],
    "rotated": lambda x, at: x[(at + 20) % N],
    "reversed": lambda x, at: x[N - 1 - at],
    "first": lambda x, at: x[at] / x[0],
    "all": lambda x, at: x[at] - x[:].sum(),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_program_that_reads_what_another_writes(read):
    x = numbers(N)
    check(untuned(in_place)(x.clone(), read), read(x, torch.arange(N, device=DEVICE)))
    with pytest.raises(exc.RacingStores, match=r"(?s)read elements.*x\[t\] = read"):
        untuned(in_place, 16)(x, read)


def test_race_that_a_small_tile_cures():
    x = numbers(N)
    check(untuned(in_place, 2)(x.clone(), lambda x, at: x[at ^ 1]), x.view(-1, 2).flip(1).flatten())
    with pytest.raises(exc.RacingStores, match="at least 2"):
        untuned(in_place, 1)(x, lambda x, at: x[at ^ 1])


def total(x, out):
    for t in hl.tile(x.size(0)):
        out[0] += x[t].sum()
    return out


def test_programs_that_update_one_element(engine):
    check(untuned(total)(ones(1000), ones(1)), [1001])
    with pytest.raises(exc.RacingStores):
        untuned(total, 64)(ones(1000), ones(1))


def row_sums(x, out):
    for i, j in hl.tile(x.size(), block_size=[4, 16]):
        out[i] += x[i, j].sum(1)


def counter(x, out):
    for _ in hl.grid(x.size(0)):
        out[0] += 1


def last_one_wins(x, out):
    for i in hl.grid(x.size(0)):
        out[0] = x[i, 0]


def sums_by_label(x, out):
    labels = torch.arange(x.size(0), device=x.device)
    for i, j in hl.tile(x.size(), block_size=[4, 16]):
        out[labels[i]] = x[i, j].sum(1)


def cleared_by_one_program(x, out):
    for i in hl.grid(x.size(0)):
        if i == 0:
            out[0] = 0
        hl.atomic_add(out, [0], x[i, 0])


def total_read_too_soon(x, out):
    for i in hl.grid(x.size(0)):
        hl.atomic_add(out, [0], x[i, 0])
        x[i, 1] = x[i, 0] / out[0]


def transposed(x, out):
    for i, j in hl.tile(x.size(), block_size=[8, 8]):
        x[i, j] = x[j, i].T


def wrapped_around(x, out):
    buckets = out[:16]
    for i in hl.tile(x.size(0), block_size=8):
        buckets[i.index % 16] = x[i, 0]


def halved_index(x, out):
    for i in hl.tile(x.size(0)):
        out[i.index // 2] += x[i, 0]


def expanded(x, out):
    wide = out[:, None].expand_as(x)
    for i, j in hl.tile(x.size()):
        wide[i, j] = x[i, j]


def overlapping_windows(x, out):
    windows = out.unfold(0, 8, 4)
    for i in hl.grid(windows.size(0)):
        windows[i, :] = x[i, :8]


RACING = [row_sums, counter, last_one_wins, sums_by_label, cleared_by_one_program, total_read_too_soon]
RACING += [transposed, wrapped_around, halved_index, expanded, overlapping_windows]


@pytest.mark.parametrize("static", [True, False])
@pytest.mark.parametrize("function", RACING)
def test_race_that_no_size_cures(function, static):
    with pytest.raises(exc.RacingStores):
        untuned(function, static_shapes=static)(numbers(N, N), numbers(N))


def test_race_that_appears_in_a_longer_call():
    kernel, out = untuned(row_sums, static_shapes=False), ones(5)
    kernel(ones(5, 9), out)
    check(out, ones(5) * 10)
    with pytest.raises(exc.RacingStores):
        kernel(ones(5, 41), out)


@pytest.mark.parametrize("harmless", [0, 20])
def test_race_that_appears_with_another_offset(harmless):
    def moved(x, by):
        for t in hl.tile(20, block_size=8):
            x[t] = x[t + by] + 1

    kernel = untuned(moved)
    kernel(x := ones(N), harmless)
    check(x[:20], ones(20) * 2)
    with pytest.raises(exc.RacingStores):
        kernel(x, 3)


def test_tensors_that_overlap():
    def double(out, x):
        for t in hl.tile(x.size(0), block_size=8):
            out[t] = x[t] * 2

    kernel, x = untuned(double), ones(N + 4, 2)
    kernel(x[:N, 0], x[:N, 0])
    kernel(x[:N, 1], x[:N, 0])
    check(x[:N], ones(N, 2) * torch.tensor([2, 4], device=DEVICE))
    with pytest.raises(exc.RacingStores, match="`out`, which overlaps `x`"):
        kernel(x[4:, 0], x[:N, 0])


def equal_values(x, out):
    for i, _j in hl.tile(x.size()):
        out[i] = x[i, :].sum(1)


def one_writer(x, out):
    for i, j in hl.tile(x.size()):
        if j.begin == 0:
            out[i] = x[i, :].sum(1)


def read_back(x, out):
    copy = torch.empty_like(x)
    for i, j in hl.tile(x.size()):
        out[i] = x[i, :].sum(1)
        copy[i, j] = out[i][:, None]


def under_a_lock(x, out):
    busy = torch.zeros(x.size(0), dtype=torch.int32, device=x.device)
    for i, j in hl.tile(x.size()):
        share = x[i, j].sum(1)
        while hl.atomic_cas(busy, [i.id], 0, 1, sem="acquire") != 0:
            pass
        out[i] = out[i] + share
        hl.atomic_xchg(busy, [i.id], 0, sem="release")


def last_arrival(x, out):
    sums, arrived = torch.zeros_like(out), torch.zeros(x.size(0), dtype=torch.int32, device=x.device)
    for i, j in hl.tile(x.size()):
        hl.atomic_add(sums, [i], x[i, j].sum(1))
        if hl.atomic_add(arrived, [i.id], 1, sem="acq_rel") == j.count - 1:
            out[i] = sums[i]


def atomically(x, out):
    for i, j in hl.tile(x.size()):
        hl.atomic_add(out, [i], x[i, j].sum(1))


@pytest.mark.parametrize(
    "function", [equal_values, one_writer, read_back, under_a_lock, last_arrival, atomically]
)
def test_no_alarm(function):
    untuned(function, 4, 16)(x := numbers(9, N), out := ones(9) * 0)
    check(out, x.sum(1))


def test_lanes_that_are_discarded_or_left_as_they_were():
    def odd_from_even(x, at):
        return torch.where(at % 2 == 1, x[(at - 1).clamp(min=0)], x[at])

    x = numbers(N)
    check(untuned(in_place, 1)(x.clone(), odd_from_even), x[::2].repeat_interleave(2))


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def scatter(x, out):
    places = torch.zeros(x.size(0), dtype=torch.int64, device=x.device)
    for i in hl.tile(x.size(0)):
        out[places[i]] = x[i, 0]


def tickets(x, out):
    taken = torch.zeros(1, dtype=torch.int32, device=x.device)
    for i in hl.grid(x.size(0)):
        out[i] = hl.atomic_add(taken, [0], 1)


def any_positive(x, out):
    for i in hl.grid(x.size(0)):
        if x[i, 0] > 0:
            out[0] = i


def neighbours(x, out):
    for i in hl.tile(x.size(0) - 1):
        hl.atomic_add(out, [i], x[i, 0])
        hl.atomic_add(out, [i + 1], x[i, 1])


@pytest.mark.parametrize("function", [atomically, under_a_lock, scatter, tickets, any_positive, neighbours])
def test_order_that_would_reach_the_result(function):
    if function is scatter and DEVICE != "cpu":
        pytest.skip("a failed device assertion ends the context")

    kernel, arguments = untuned(function), (numbers(9, N), ones(9))
    kernel(*arguments)
    try:
        torch.use_deterministic_algorithms(True, warn_only=True)
        with pytest.warns(Warning, match="repeat exactly"):
            kernel(*arguments)
        torch.use_deterministic_algorithms(True)
        with pytest.raises(exc.NotDeterministic):
            kernel(*arguments)
    finally:
        torch.use_deterministic_algorithms(False)


def test_atomics_whose_order_does_not_matter(deterministic):
    def statistics(x, labels):
        counts, top = torch.zeros_like(labels), x.new_zeros(1)
        doubled, seen = x.clone(), torch.zeros_like(x)
        for t in hl.tile(x.size(0)):
            hl.atomic_add(counts, [labels[t]], 1)
            hl.atomic_max(top, [0], x[t].amax())
            hl.atomic_add(doubled, [t], x[t])
            seen[labels[t]] = 1
        return torch.cat([counts, top, doubled, seen])

    x, labels = numbers(N), torch.arange(N, device=DEVICE) // 10
    counts = labels.bincount(minlength=N)
    check(untuned(statistics)(x, labels), torch.cat([counts, x.amax(0, True), x * 2, counts > 0]))
