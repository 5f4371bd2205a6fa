"""`break`, `continue` and `return` at run time, and helpers that have loops and branches of their own."""

import functools
import math
import os
import runpy

import ferrion
import ferrion.language as hl
import pytest
import torch
from ferrion import _debug, exc

DEVICE = os.environ.get("FERRION_TEST_DEVICE", "cpu")


@pytest.fixture(params=["native", "sm_90", "eager"] if DEVICE == "cpu" else ["native", "eager"])
def kernel(request):
    """The decorator, for each way to run a kernel."""
    mode = ferrion.RefMode.EAGER if request.param == "eager" else ferrion.RefMode.OFF
    with _debug.engine("native" if request.param == "eager" else request.param):
        yield functools.partial(ferrion.kernel, autotune_effort="none", ref_mode=mode)


def untuned(function, **settings):
    return ferrion.kernel(function, autotune_effort="none", **settings)


def randn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE)


def check(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def by_rows(function, x):
    """`function` is plain Python on a list of numbers."""
    return torch.tensor([function(row) for row in x.tolist()], dtype=torch.float32, device=DEVICE)


def test_break_and_continue(kernel):
    @kernel
    def sums(x):
        out = torch.full([x.size(0), 2], 7.0)
        for r in hl.grid(x.size(0)):
            if x[r, 0] > 1:
                continue
            total, k = hl.zeros([]), -1
            for k in range(x.size(1)):
                if x[r, k] < 0:
                    if x[r, k] < -1.5:
                        break
                    if k % 2 == 0:
                        continue
                    weight = 2.0
                else:
                    weight = 1.0
                total += x[r, k] * weight
            out[r, 0], out[r, 1] = total, k
        return out

    def plain(row):
        stop = next((k for k, value in enumerate(row) if value < -1.5), len(row))
        total = sum(value if value >= 0 else 2 * value * (k % 2) for k, value in enumerate(row[:stop]))
        return [7, 7] if row[0] > 1 else [total, min(stop, len(row) - 1)]

    x = randn(23, 13)
    check(sums(x), by_rows(plain, x))


def test_a_break_ends_all_dimensions_and_skips_the_test_of_a_while(kernel):
    @kernel
    def search(x, tests):
        out = torch.empty([x.size(0), 2], dtype=torch.int64)
        for r in hl.grid(x.size(0)):
            seen = 0
            for i, j in hl.grid([3, 4]):
                if x[r, i * 4 + j] > 1:
                    break
                seen += 1
            turns = 0
            while hl.atomic_add(tests, [r], 1) < 12:
                if x[r, turns] > 1:
                    break
                turns += 1
            out[r, 0], out[r, 1] = seen, turns
        return out

    x, tests = randn(19, 12), torch.zeros(19, dtype=torch.int32, device=DEVICE)
    want = by_rows(lambda row: next((k for k, value in enumerate(row) if value > 1), 12), x).long()
    check(search(x, tests), want[:, None].expand(-1, 2))
    check(tests.long(), want + 1)


def test_jumps_in_an_unrolled_loop(kernel):
    @kernel
    def first_large(tensors):
        out = torch.empty_like(tensors[0])
        for i in hl.grid(out.size(0)):
            total = hl.zeros([])
            for count, tensor in enumerate([tensor[i] for tensor in tensors]):  # noqa: B007
                if tensor < 0:
                    continue
                if tensor > 1:
                    break
                total += tensor
            out[i] = total + 10 * count
        return out

    def plain(row):
        stop = next((k for k, value in enumerate(row) if value > 1), 4)
        return sum(max(value, 0) for value in row[:stop]) + 10 * min(stop, 3)

    x = randn(31, 4)
    check(first_large(list(x.T)), by_rows(plain, x))


def row_sums(x, rows):
    total = hl.zeros([rows])
    for columns in hl.tile(x.size(1)):
        total += x[rows, columns].sum(1)
    return total


def test_each_call_of_a_helper_has_its_own_block_sizes(kernel):
    @kernel(config={"block_sizes": [4, 16, 2, 8]})
    def both(x, y):
        out = torch.empty([x.size(0)])
        for r in hl.tile(x.size(0)):
            total = row_sums(x, r)
            for c in hl.tile(3):
                total += x[r, c].sum(1)
            out[r] = total * row_sums(y, r)
        return out

    x, y = randn(9, 37), randn(9, 5)
    check(both(x, y), (x.sum(1) + x[:, :3].sum(1)) * y.sum(1))
    assert [each.size_hint for each in both.bind((x, y)).config_spec.block_sizes] == [9, 37, 3, 5]


def first_tile_over(x, r, limit):
    """Returns blocks from inside two loops."""
    for half in range(2):
        for c in hl.tile(half * 8, half * 8 + 7, block_size=4):
            values = x[r, c]
            if values.amax() > limit:
                return values.sum(), x[r, 0:3] * 2, c.begin
    if x[r, 0] > 0:
        return 0.0, x[r, 0:3], -1
    return x[r, 1], hl.zeros([3]), -2


def test_early_returns(kernel):
    @kernel
    def find(x, limit):
        out = torch.empty([x.size(0), 5])
        for r in hl.grid(x.size(0)):
            out[r, 0], out[r, 1:4], out[r, 4] = first_tile_over(x, r, limit)
        return out

    def plain(row, limit):
        for begin, end in [(0, 4), (4, 7), (8, 12), (12, 15)]:
            if max(row[begin:end]) > limit:
                return [sum(row[begin:end]), *(2 * value for value in row[:3]), begin]
        return [0, *row[:3], -1] if row[0] > 0 else [row[1], 0, 0, 0, -2]

    x = randn(29, 16)
    for limit in (1.6, 9.0):
        check(find(x, limit), by_rows(functools.partial(plain, limit=limit), x))
    assert _debug.compiled_variants(find) == 1


def halvings(value):
    steps = 0
    while True:
        if value < 1:
            return steps
        value, steps = value / 2, steps + 1


def first_over(x, r):
    for k in range(x.size(1)):
        if x[r, k] > 2.7:
            break
    else:
        return -1
    return k


def test_what_is_known_after_a_break(kernel):
    @kernel(static_shapes=False)
    def search(x):
        out = torch.empty([x.size(0), 2])
        for r in hl.grid(x.size(0)):
            value = x[r, 0].abs()
            while True:
                half = value / 2
                if half < 0.1:
                    break
                value = half
            out[r, 0], out[r, 1] = first_over(x, r), half
        return out

    def plain(row):
        halves = (abs(row[0]) / 2**count for count in range(1, 9))
        return [
            next((k for k, value in enumerate(row) if value > 2.7), -1),
            next(h for h in halves if h < 0.1),
        ]

    x = randn(7, 90)
    check(search(x), by_rows(plain, x))


def power_of_2(n):
    size = 1
    while size < n:
        size *= 2
    return size


def test_while_in_a_helper_is_python_for_constants(kernel):
    @kernel
    def count(x):
        out = torch.empty_like(x)
        for i in hl.grid(x.size(0)):
            out[i] = halvings(x[i]) + hl.arange(power_of_2(halvings(20))).sum() + power_of_2(i)
        return out

    x = torch.tensor([0.5, 1, 7, 100], device=DEVICE)
    check(
        count(x), torch.tensor([0.0, 1, 3, 7], device=DEVICE) + 28 + torch.tensor([1, 1, 2, 4], device=DEVICE)
    )


def for_each_tile(n, visit):
    for c in hl.tile(n):
        visit(c)


def test_functions_of_the_kernel_and_what_they_capture(kernel):
    @kernel
    def moments(x):
        out = torch.empty([x.size(0)])

        def squares(r):
            total = hl.zeros([r])
            for c in hl.tile(x.size(1)):
                total += x[r, c].square().sum(1)
            return total

        for r in hl.tile(x.size(0)):
            total = hl.zeros([r])

            def clipped(value):
                if value > 1:
                    return 1.0
                return value

            def count_turns():
                for _ in hl.grid(3):
                    turns[0] += 1  # noqa: B023

            turns = [0]
            count_turns()
            for_each_tile(x.size(1), lambda c: total.add_(x[r, c].sum(1)))  # noqa: B023
            out[r] = total * clipped(x[0, 0]) + squares(r) + turns[0]
        return out

    x = randn(7, 41)
    check(moments(x), x.sum(1) * x[0, 0].clamp(max=1) + x.square().sum(1) + 3)


def test_a_helper_settles_what_the_host_knows_if_nothing_else_traces():
    def width(is_wide):
        if is_wide:
            return 4
        return 2

    def power(value, n):
        return value if n == 1 else value * power(value, n - 1)

    def heads(x, bias, is_wide, n):
        out = torch.empty([x.size(0)])
        for r in hl.tile(x.size(0)):
            out[r] = power(x[r, hl.arange(width(is_wide))].sum(1), n) + (is_wide and bias[0])
        return out

    x, run = randn(5, 6), untuned(heads)
    with _debug.engine("interpreter"):
        check(run(x, x[0], True, 3), x[:, :4].sum(1) ** 3 + x[0, 0])
        check(run(x, None, False, 2), x[:, :2].sum(1) ** 2)


def test_a_break_never_shows_a_tuned_block_size():
    def until_large(x):
        out = torch.empty([x.size(0)])
        for r in hl.grid(x.size(0)):
            total = hl.zeros([])
            for c in hl.tile(x.size(1)):
                total += x[r, c].sum()
                if x[r, c].amax() > 1:
                    break
            out[r] = total
        return out

    def first_large(x):
        out = torch.empty([x.size(0)], dtype=torch.int32)
        for r in hl.grid(x.size(0)):
            found = hl.full([], x.size(1), dtype=torch.int32)
            for c in hl.tile(x.size(1)):
                found = torch.minimum(found, torch.where(x[r, c] > 2, c.index, x.size(1)).amin())
                if found < x.size(1):
                    break
            out[r] = found
        return out

    x = randn(5, 70)
    with _debug.engine("interpreter"):
        check(untuned(until_large)(x), x.sum(1))
        want = torch.where(x > 2, torch.arange(70, device=DEVICE), 70).amin(1).int()
        check(untuned(first_large, config={"block_sizes": [8]})(x), want)
        with pytest.raises(exc.TileDependence):
            untuned(until_large, config={"block_sizes": [8]})(x)


def test_a_loop_with_a_break_really_ends(native):
    def root(x):
        out = torch.empty_like(x)
        for r in hl.grid(x.size(0)):
            k = 0
            for k in range(1 << 60):
                if k * k >= x[r]:
                    break
            out[r] = k
        return out

    assert untuned(root)(torch.tensor([0, 17, 81], device=DEVICE)).tolist() == [0, 5, 9]


def test_an_assertion_in_a_helper_has_its_message_and_line():
    def checked(values, limit):
        assert values < limit, f"the limit is {limit}, and {values} passes it"
        return values

    def copy(x):
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            out[t] = checked(x[t], 3)
        return out

    run = untuned(copy)
    with pytest.raises(exc.AssertionFailed, match=r"the limit is 3, and \.\.\. passes it") as caught:
        run(torch.arange(5.0))
    assert "assert values < limit" in caught.value.location.text
    check(run(torch.ones(5)), torch.ones(5))


def test_single_dispatch():
    @functools.singledispatch
    def scaled(value):
        return value + 100

    @scaled.register
    def _(value: torch.Tensor):
        return value * 2

    def apply(x, n):
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            out[t] = scaled(x[t]) + scaled(n)
        return out

    x, run = randn(5), untuned(apply)
    with _debug.engine("interpreter"):
        check(run(x, 1), x * 2 + 101)
        scaled.register(int, lambda value: -value)
        check(run(x, 1), x * 2 - 1)


def test_no_grad_in_a_helper_detaches():
    @torch.no_grad()
    def decorated(value):
        return value * 3

    def scale(value):
        with torch.no_grad():
            factor = value + 1
        return value * factor + decorated(value)

    def apply(x):
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            out[t] = scale(x[t])
        return out

    (trace,) = _debug.traces(apply, [randn(5)])
    assert trace.kernel.whole_text().count("detach") == 2


@pytest.mark.parametrize(
    "expression", [" + ".join(["v"] * 600), "v" + ".add(1)" * 195], ids=["sum", "methods"]
)
def test_a_long_expression_compiles_in_a_helper_and_meets_a_limit_in_a_kernel(expression, tmp_path):
    lines = ["import ferrion.language as hl", "def helper(v):", f"    return {expression}"]
    for name, value in [("direct", expression), ("indirect", "helper(v)")]:
        lines += [
            f"def {name}(x):",
            "    for t in hl.tile(x.size(0)):",
            "        v = x[t]",
            f"        x[t] = {value}",
        ]
    (file := tmp_path / "long.py").write_text("\n".join(lines))
    module, x = runpy.run_path(str(file)), torch.ones(3)
    with _debug.engine("interpreter"):
        with pytest.raises(exc.LimitExceeded, match="statements"):
            untuned(module["direct"])(x)
        untuned(module["indirect"])(x)
    check(x, module["helper"](torch.ones(3)))


def test_a_bound_is_any_float_that_is_surely_whole():
    def count(items, parts):
        out = torch.zeros_like(items)
        for i in hl.grid(parts // 2.0):
            for _ in hl.grid(torch.round(items[i] / 3).clamp(max=2) + 1):
                out[i] += 1
            for _ in range(math.ceil(items[i] / 4)):
                out[i] += 10
        return out

    items = torch.tensor([0, 4, 13, 7], device=DEVICE)
    assert ferrion.kernel(count, autotune_effort="none")(items, 7).tolist() == [1, 12, 43, 0]


def test_and_and_or_cut_short_what_could_act(kernel):
    def is_large(value):
        assert value > 0
        return value > 2

    def count(x):
        calls, large = torch.zeros(1, dtype=torch.int32), torch.zeros_like(x)
        for i in hl.grid(x.size(0)):
            if x[i] > 0 and is_large(x[i]):
                large[i] = 1
            if x[i] > 0 or hl.atomic_add(calls, [0], 1) < 0:
                large[i] += 10
        return calls, large

    calls, large = kernel(count)(torch.tensor([3, -1, 2, 0], device=DEVICE))
    assert (calls.item(), large.tolist()) == (2, [11, 0, 10, 0])


def test_any_all_and_chained_comparisons_cut_short(kernel):
    def count(x):
        calls, found = torch.zeros(x.size(0), 3, dtype=torch.int32), torch.zeros_like(x)
        for i in hl.grid(x.size(0)):

            def seen(slot, value):
                hl.atomic_add(calls, [i, slot], 1)  # noqa: B023
                return value

            found[i, 0] = any(seen(0, x[i, k]) > 2 for k in (0, 1, 2))
            found[i, 1] = all(seen(1, x[i, k]) for k in (0, 1, 2))
            found[i, 2] = x[i, 0] < x[i, 1] < seen(2, x[i, 2]) and any(1 // k for k in (1, 0))
        return calls, found

    calls, found = kernel(count)(torch.tensor([[3, 0, 1], [0, 1, 2], [1, 3, 2]], device=DEVICE))
    assert calls.tolist() == [[1, 2, 0], [3, 1, 1], [2, 3, 1]]
    assert found.tolist() == [[1, 0, 0], [0, 0, 1], [1, 1, 0]]


def test_an_expression_that_branches_merges_what_its_arms_update(kernel):
    class Tally:
        def __init__(self):
            self.total = 0.0

        def add(self, value):
            self.total = self.total + value
            return self.total > 4

    def tally(x):
        out = torch.empty_like(x)
        for i in hl.grid(x.size(0)):
            one, other = Tally(), Tally()
            is_over = one.add(x[i]) if x[i] > 0 else other.add(x[i])
            if is_over or other.add(100.0):
                out[i] = one.total + 2 * other.total
        return out

    assert kernel(tally)(torch.tensor([5.0, 3.0, -1.0], device=DEVICE)).tolist() == [5, 203, 198]


def test_the_test_of_a_while_may_not_update_in_place():
    def count(x):
        for i in hl.grid(x.size(0)):
            left = x[i] + 0
            while left.sub_(1) > 0:
                x[i] += 10

    with pytest.raises(exc.NotAllowedOnDevice, match="updates `left`"):
        untuned(count)(torch.tensor([3], device=DEVICE))


def test_a_continue_never_shows_a_tuned_block_size():
    def small_rows(x):
        out = torch.zeros_like(x)
        for t in hl.tile(x.size(0)):
            if x[t].amax() > 1:
                continue
            out[t] = x[t]
        return out

    with pytest.raises(exc.TileDependence):
        untuned(small_rows, config={"block_sizes": [8]})(randn(70))


@pytest.mark.parametrize(
    ("make", "change"),
    [(set, lambda it: it.add(1)), (lambda: iter([1, 2]), next), (lambda: (n for n in (1, 2)), next)],
)
def test_state_that_cannot_be_merged_is_refused(make, change):
    def touch(x):
        for i in hl.grid(x.size(0)):
            state = make()
            if x[i] > 0:
                change(state)

    with pytest.raises(exc.CantCombineTypesInControlFlow, match="`state` changes"):
        untuned(touch)(randn(3))
