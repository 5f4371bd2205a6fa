"""Loops, branches and the variables that pass through them."""

import dataclasses
import os

import ferrion
import ferrion.language as hl
import pytest
import torch
from ferrion import _debug

DEVICE = os.environ.get("FERRION_TEST_DEVICE", "cpu")
kernel = ferrion.kernel(autotune_effort="none")


def randn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE)


def check(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def test_tile_properties():
    @kernel
    def describe(out):
        for t in hl.tile(3, 8, block_size=2):
            for column, value in enumerate((t.begin, t.end, t.block_size, t.id, t.count, t.index)):
                out[t, column] = value
        return out

    want = [
        [3, 5, 2, 1, 3, 3],
        [3, 5, 2, 1, 3, 4],
        [5, 7, 2, 2, 3, 5],
        [5, 7, 2, 2, 3, 6],
        [7, 8, 2, 3, 3, 7],
    ]
    assert describe(torch.zeros(9, 6, dtype=torch.int32, device=DEVICE)).tolist() == [[0] * 6] * 3 + want + [
        [0] * 6
    ]


def test_range_and_min_take_run_time_values():
    @kernel
    def window_sums(x, width):
        n = x.size(0)
        out = torch.empty_like(x)
        for i in hl.grid(n):
            total = hl.zeros([])
            for j in range(i, min(i + width, n)):
                total += x[j]
            out[i] = total
        return out

    x = randn(11)
    for width in (3, 0, 20):
        check(window_sums(x, width), torch.stack([x[i : i + width].sum() for i in range(11)]))


def test_while_carries_blocks_and_numbers():
    @kernel
    def collatz_steps(x):
        out = torch.empty_like(x)
        for i in hl.grid(x.size(0)):
            value, steps = x[i], 0
            while value != 1 and steps < 10:
                value = value // 2 if value % 2 == 0 else 3 * value + 1
                steps += 1
            out[i] = steps
        return out

    assert collatz_steps(torch.tensor([1, 2, 3, 6, 27], device=DEVICE)).tolist() == [0, 1, 7, 8, 10]


def test_conditions_on_loaded_values():
    @kernel
    def classify(x):
        out = torch.empty_like(x)
        for i in hl.grid(x.size(0)):
            value = x[i]
            scale = 1.0
            if -0.5 < value < 0.5:
                result = value * 0
            elif not value > 0 or value > 1.5:
                result, scale = -value, 3.0
            else:
                result = value
            out[i] = result * scale
        return out

    x = torch.linspace(-2, 2, 21, device=DEVICE)
    check(classify(x), torch.where(x.abs() < 0.5, 0, torch.where((x <= 0) | (x > 1.5), -3 * x, x)))


def test_updates_in_place_are_carried():
    def accumulate(parts, row):
        parts["sum"] = parts["sum"] + row

    @dataclasses.dataclass
    class Peak:
        value: torch.Tensor

    @kernel
    def statistics(x):
        out = torch.empty([4, x.size(1)], device=x.device)
        for t in hl.tile(x.size(1)):
            listed, parts, peak = [hl.zeros([t]), 2], {"sum": hl.zeros([t])}, Peak(hl.full([t], -9.0))
            alias, squares = listed, hl.zeros([t])
            for i in range(x.size(0)):
                row = x[i, t]
                accumulate(parts, row)
                squares.add_(row * row)
                peak.value = torch.maximum(peak.value, row)
                if i % 2 == 0:
                    alias[0] = alias[0] + row
            for index, value in enumerate((listed[0], parts["sum"], squares, peak.value)):
                out[index, t] = value + hl.zeros([t, listed[1]]).sum(1)
        return out

    x = randn(5, 13)
    check(statistics(x), torch.stack([x[::2].sum(0), x.sum(0), x.square().sum(0), x.amax(0)]))


def test_dead_temporaries_are_not_carried():
    @kernel
    def centre(x):
        out = torch.empty_like(x)
        for r in hl.tile(x.size(0)):
            part = x[r, 0].to(torch.float64)
            total = hl.zeros([r])
            for c in hl.tile(x.size(1)):
                part = x[r, c]
                total += part.sum(1)
            for c in hl.tile(x.size(1)):
                part = x[r, c]
                out[r, c] = part - total[:, None] / x.size(1)
        return out

    x = randn(5, 37)
    check(centre(x), x - x.mean(1, keepdim=True))


def test_jumps_that_constants_decide():
    @kernel
    def some_rows(x, skip: hl.constexpr):
        out = torch.zeros_like(x[0])
        for t in hl.tile(x.size(1)):
            if skip:
                continue
            total = hl.zeros([t])
            for i in hl.static_range(x.size(0)):
                if i == 1:
                    continue
                if i == 4:
                    break
                total += x[i, t]
            out[t] = total
        return out

    x = randn(6, 9)
    check(some_rows(x, False), x[[0, 2, 3]].sum(0))
    check(some_rows(x, True), torch.zeros_like(x[0]))


def test_flag_is_compiled_in_when_one_arm_cannot_be_traced():
    @kernel
    def shift(x, bias, has_bias):
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            if has_bias:
                extra = bias[t]
            value = x[t]
            if has_bias:
                value += extra
            out[t] = value
        return out

    x = randn(9)
    check(shift(x, None, False), x)
    check(shift(x, x, True), 2 * x)
    check(shift(x, x, False), x)


def test_range_is_unrolled_when_it_indexes_a_list():
    @kernel
    def total(tensors):
        out = torch.empty_like(tensors[0])
        for t in hl.tile(out.size(0)):
            acc = 0
            for i in range(len(tensors)):
                acc = acc + tensors[i][t]
            out[t] = acc
        return out

    for count in (3, 2):
        x = randn(count, 9)
        check(total(list(x)), x.sum(0))


@pytest.mark.parametrize("length", [0, 5, 1500])
def test_root_bound_in_memory(length):
    @kernel
    def mark_prefix(out, end):
        for t, j in hl.tile([end, 3], block_size=[2, None]):
            out[t, j] += t.count
        return out

    want = torch.zeros(1600, 3, device=DEVICE)
    want[:length] = (length + 1) // 2
    check(mark_prefix(torch.zeros_like(want), torch.tensor(length, device=DEVICE)), want)


def test_second_root_sees_the_first():
    @kernel
    def reverse_doubled(x):
        n = x.size(0)
        doubled, out = torch.empty_like(x), torch.empty_like(x)
        for t in hl.tile(n):
            doubled[t] = 2 * x[t]
        hl.barrier()
        for t in hl.tile(n):
            out[t] = doubled[n - 1 - t.index]
        return out

    x = randn(100)
    check(reverse_doubled(x), 2 * x.flip(0))


def test_loop_over_a_tensor_of_rank_0():
    @kernel
    def increment(x):
        for t in hl.tile(x.size()):
            x[t] += 1
        return x

    assert increment(torch.tensor(2.0, device=DEVICE)).item() == 3


def test_print_takes_f_strings(capfd):
    @kernel
    def show(x):
        for i in hl.grid(x.size(0)):
            print(f"100%s {x.size(0):02d} x[{i}] =", x[i])

    with _debug.engine("interpreter"):
        show(torch.tensor([7]))
    assert capfd.readouterr().out == "100%s 01 x[0] = 7\n"
