"""Where blocks differ from tensors: axes, subscripts, masks, and the numbers that kernels are given."""

import ferrion
import ferrion.language as hl
import pytest
import torch
import torch.nn.functional as F
from eager import DEVICE
from ferrion import _debug, exc
from torch.testing import assert_close


def randn(*shape):
    return torch.randn(shape).to(DEVICE)


def run(function, *args, blocks=(4,), static=True):
    return ferrion.kernel(function, config={"block_sizes": list(blocks)}, static_shapes=static)(*args)


@pytest.mark.parametrize("blocks", [(4, 4), (2, 8)])
def test_an_operand_of_lower_rank_is_placed_by_its_axis(blocks):
    def kernel(x, rows, columns):
        out = torch.empty_like(x)
        for i, j in hl.tile(x.size()):
            out[i, j] = (x[i, j] + rows[i]) * columns[j] - rows[i].expand_as(x[i, j])
        return out

    x, rows, columns = randn(7, 7), randn(7), randn(7)
    assert_close(run(kernel, x, rows, columns, blocks=blocks), (x + rows[:, None]) * columns - rows[:, None])


@pytest.mark.parametrize("block", [1, 8])
def test_a_tile_does_not_take_the_place_of_a_slice_of_its_length(block):
    def kernel(x, rows, block: hl.constexpr):
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0), block_size=block):
            out[t, :] = x[t, :] + rows[t]
        return out

    x, rows = randn(11, 8), randn(11)
    assert_close(run(kernel, x, rows, block, blocks=()), x + rows[:, None])


@pytest.mark.parametrize("static", [True, False])
def test_slices_of_no_elements(static):
    def kernel(x):
        out = x.new_empty(x.size(0))
        for t in hl.tile(x.size(0)):
            row = x[t, :] + 1
            out[t] = row.prod(1) + (row + x[t, :5]).sum(1) + (row @ x[:3, :].T).sum(1)
        return out

    assert_close(run(kernel, randn(5, 0), static=static), torch.ones(5, device=DEVICE))


def test_a_function_is_the_first_to_need_the_mask_of_a_run_time_length():
    def kernel(x):
        out = x.new_empty(x.size(0))
        for t in hl.tile(x.size(0)):
            out[t] = x[t] + (hl.arange(x.size(0)) - 3).clamp(min=0).sum()
        return out

    x = randn(7)
    assert_close(run(kernel, x, static=False), x + 6)


def test_index_blocks():
    def kernel(x, ids):
        n = ids.size(0)
        outer, paired, apart = x.new_empty(n, 3), x.new_empty(n, 3), x.new_empty(n, 6, 3)
        rows = x.new_empty(n, 3, 6)
        for t in hl.tile(n):
            first, columns = ids[t, 0], hl.arange(3) * 2
            outer[t, :] = x[first, columns, 1]
            paired[t, :] = x[first[:, None], ids[t, :], -1]
            apart[t, :, :] = x[first[:, None], :, columns[None, :]]
            rows[t, :, :] = x[ids[t, :], 2]
        return outer, paired, apart, rows

    x, ids = randn(6, 6, 6), torch.randint(6, (7, 3), dtype=torch.uint8).to(DEVICE)
    first = ids[:, 0].long()
    want = x[first, ::2, 1], x[first[:, None], ids.long(), -1], x[first, :, ::2], x[ids.long(), 2]
    assert_close(run(kernel, x, ids), want)


@pytest.mark.parametrize("static", [True, False])
def test_slices_of_host_tensors(static):
    def kernel(x, width: int):
        out = x.new_empty(x.size(0), 7)
        for t in hl.tile(x.size(0)):
            out[t, 0] = (x[t, 2:] + 1).mean(1)
            out[t, 1] = (x[t, 1:-1:3] + 1).sum(1)
            out[t, 2] = (x[t.begin : t.end, 4:99] + 1).sum(1)
            out[t, 3] = (x[t, width : width + 4] + 1).mean(1)
            out[t, 4] = (x[t, : x.size(1)] + hl.zeros([t, x.size(1)]) + 1).sum(1)
            out[t, 5] = (x[t, 0:width] + 1).mean(1)
            out[t, 6] = (x[t, -width:] + 1).sum(1)
        return out

    compiled = ferrion.kernel(kernel, config={"block_sizes": [4]}, static_shapes=static)
    for columns, width in [(11, 3), (11, 5), (13, 3)]:
        x = randn(7, columns)
        y = x + 1
        want = [y[:, 2:].mean(1), y[:, 1:-1:3].sum(1), y[:, 4:].sum(1), y[:, width : width + 4].mean(1)]
        want += [y.sum(1), y[:, :width].mean(1), y[:, -width:].sum(1)]
        assert_close(compiled(x, width), torch.stack(want, 1))


def test_a_slice_that_ends_at_a_run_time_position():
    def kernel(x):
        out = torch.empty_like(x)
        for i in hl.grid(x.size(0)):
            out[i] = (x[: i + 1] + 1).mean() + (x[i:] - 9).amax()
        return out

    x = randn(7)
    want = torch.stack([(x[: i + 1] + 1).mean() + (x[i:] - 9).amax() for i in range(7)])
    assert_close(run(kernel, x, blocks=()), want)


@pytest.mark.parametrize("block", [1, 4, 16])
def test_axes_derived_from_a_block_size(block):
    def kernel(x):
        n = x.size(0) // 2
        swapped, sums = torch.zeros_like(x), x.new_empty(n)
        for t in hl.tile(n):
            pairs = x[2 * t.begin : 2 * t.end]
            even, odd = hl.split(pairs.reshape(t, 2))
            swapped[2 * t.begin : 2 * t.begin + 2 * t.block_size] = hl.join(odd, even).reshape(-1)
            sums[t] = (pairs + 1).view(-1, 2).sum(1)
            hl.atomic_add(sums, [hl.arange(t.begin, t.end)], 1.0)
        return swapped, sums - 1

    x = randn(14)
    assert_close(run(kernel, x, blocks=[block]), (x.view(7, 2).flip(1).flatten(), (x + 1).view(7, 2).sum(1)))


def test_a_reshaped_tile_fills_a_padded_buffer():
    def kernel(x):
        out = torch.full([2, 2, 4], 7.0, device=x.device)
        for t in hl.tile(x.size(0), block_size=8):
            out[t.id, :, :] = x[t].reshape(2, 4)
        return out

    x = randn(11)
    assert_close(run(kernel, x, blocks=()), F.pad(x, (0, 5)).view(2, 2, 4))


def test_invalid_lanes_add_nothing_to_a_carried_block():
    def kernel(x):
        width = hl.register_block_size(x.size(1))
        plain, shifted, reduced = x.new_empty(3, x.size(0))
        for r in hl.tile(x.size(0)):
            first, second, third = hl.zeros([r, width]), hl.zeros([r, width]), hl.zeros([r, width])
            for c in hl.tile(x.size(1), block_size=width):
                first += x[r, c]
                second += x[r, c] + 1
                third += (x[r, c] + 1)[:, :, None].sum(2)
            plain[r], shifted[r], reduced[r] = first.sum(1), second.sum(1), third.sum(1)
        return plain, shifted, reduced

    x = randn(5, 11)
    assert_close(run(kernel, x, blocks=(8, 4)), (x.sum(1), x.sum(1) + 11, x.sum(1) + 11))


@pytest.mark.parametrize("flag", [True, False])
def test_a_reshaped_mask_leaves_a_loop_and_a_branch(flag):
    def kernel(x, flag):
        out = x.new_zeros(2)
        for t in hl.tile(x.size(1)):
            total = hl.zeros([t.block_size * 2])
            for k in range(x.size(0)):
                total = total + x[k, t, :].reshape(-1) + 1
            if flag[0]:  # noqa: SIM108
                chosen = torch.cat([x[0, t, 0], x[0, t, 1]]) + 1
            else:
                chosen = x[1, t, :].flatten() + 2
            hl.atomic_add(out, [0], total.sum())
            hl.atomic_add(out, [1], chosen.sum())
        return out

    x = randn(3, 7, 2)
    want = torch.stack([(x + 1).sum(), (x[0] + 1 if flag else x[1] + 2).sum()])
    assert_close(run(kernel, x, torch.tensor([flag], device=DEVICE)), want)


def test_nested_jagged_tiles():
    def kernel(x, counts, lengths):
        out = x.new_empty(x.size(0))
        for b in hl.tile(x.size(0)):
            total = hl.zeros([b])
            for i in hl.jagged_tile(counts[b]):
                for j in hl.jagged_tile(lengths[b, i]):
                    total += (x[b, i, j] + 1).sum(2).sum(1)
            out[b] = total
        return out

    x, counts, lengths = randn(5, 6, 7), torch.tensor([0, 6, 3, 1, 5]), torch.randint(8, (5, 6))
    valid = (torch.arange(6) < counts[:, None])[..., None] & (torch.arange(7) < lengths[..., None])
    got = run(kernel, x, counts.to(DEVICE), lengths.to(DEVICE), blocks=(2, 4, 4))
    assert_close(got, ((x + 1) * valid.to(DEVICE)).sum((1, 2)))


def decay(left, right):
    return left[0] * right[0], left[1] * right[0] + right[1]


def first_greatest(value, position, other_value, other_position):
    wins = (value > other_value) | ((value == other_value) & (position < other_position))
    return torch.where(wins, value, other_value), torch.where(wins, position, other_position)


@pytest.mark.parametrize("static", [True, False])
def test_combine_functions_skip_invalid_lanes(static):
    def kernel(gate, x):
        forward, backward, suffix = torch.empty_like(x), torch.empty_like(x), torch.empty_like(x)
        best, product = x.new_empty(x.size(0), dtype=torch.int32), x.new_empty(x.size(0), 1)
        for t in hl.tile(x.size(0)):
            g, v = gate[t, :] + 0.5, x[t, :] + 1
            forward[t, :] = hl.associative_scan(decay, (g, v), 1)[1]
            backward[t, :] = hl.associative_scan(decay, (g, v), -1, reverse=True)[1]
            suffix[t, :] = hl.cumsum(v, 1, reverse=True)
            positions = hl.arange(x.size(1))[None, :]
            best[t] = hl.reduce(first_greatest, (v - 9, positions), 1, other=(float("-inf"), 0))[1]
            product[t, :] = hl.reduce(torch.mul, g, 1, other=1, keep_dims=True)
        return forward, backward, suffix, best, product

    def recurrence(g, v):
        states = [v[:, 0]]
        for at in range(1, v.size(1)):
            states.append(states[-1] * g[:, at] + v[:, at])
        return torch.stack(states, 1)

    gate, x = randn(5, 11).sigmoid(), randn(5, 11)
    g, v = gate + 0.5, x + 1
    want = recurrence(g, v), recurrence(g.flip(1), v.flip(1)).flip(1), v.flip(1).cumsum(1).flip(1)
    assert_close(run(kernel, gate, x, static=static), (*want, x.argmax(1).int(), g.prod(1, keepdim=True)))


def test_atomics_apply_every_duplicate_and_give_the_old_values():
    def kernel(bins, x):
        sums, peaks, bits = x.new_zeros(4), x.new_full([4], -99), x.new_zeros(4)
        slots, old = x.clone(), torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            hl.atomic_add(sums, [bins[t]], x[t] + 1)
            hl.atomic_max(peaks, [bins[t]], x[t] - 50, sem="acq_rel")
            hl.atomic_or(bits, [bins[t]], 1 << x[t])
            old[t] = hl.atomic_cas(slots, [t], 3, -1)
        return sums, peaks, bits, slots, old

    bins, x = torch.arange(11, device=DEVICE) % 4, torch.arange(11, dtype=torch.int32, device=DEVICE)
    zeros = x.new_zeros(4)
    want = zeros.index_add(0, bins, x + 1), x[[8, 9, 10, 7]] - 50, zeros.index_add(0, bins, 1 << x)
    assert_close(run(kernel, bins, x), (*want, x.masked_fill(x == 3, -1), x))


@pytest.mark.parametrize("blocks", [(16, 128), (64, 8)])
def test_a_scan_down_the_rows_is_added_where_a_mask_holds(engine, blocks):
    def kernel(x, rows):
        out, old = torch.zeros_like(x), torch.zeros_like(x)
        for i, j in hl.tile(x.size(), block_size=blocks):
            sums = torch.where(rows[i][:, None] > 0, x[i, j].cumsum(0), 0.0)
            hl.atomic_add(out, [i, j], sums)
            old[i, j] = hl.atomic_add(x, [i, j], sums)
        return out, old

    x, rows = randn(70, 130), randn(70)
    sums = torch.cat([part.cumsum(0) for part in x.split(blocks[0])]) * (rows > 0)[:, None]
    assert_close(run(kernel, x.clone(), rows, blocks=()), (sums, x))


@pytest.mark.parametrize("static", [True, False])
def test_a_few_lanes_are_picked_from_a_row_that_fits_no_shared_memory(engine, static):
    def kernel(x, labels):
        out = x.new_empty(x.size(0), 4)
        for t in hl.tile(x.size(0)):
            out[t, :1] = x[t, :].log_softmax(1).gather(1, labels[t][:, None])
            out[t, 1:] = x[t, :].topk(3).values
        return out

    x, labels = randn(2, 70_001), torch.tensor([70_000, 5], device=DEVICE)
    want = torch.cat([x.log_softmax(1).gather(1, labels[:, None]), x.topk(3).values], 1)
    assert_close(run(kernel, x, labels, blocks=(1,), static=static), want)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_scatter_lane_that_writes_the_old_value_back_undoes_no_other(engine, dtype):
    def kernel(x, rows, count):
        first, second = x.new_ones(9, 3, dtype=dtype), x.new_ones(9, 3, dtype=dtype)
        for t in hl.tile(x.size(0)):
            valid = (t.index < count)[:, None]
            at = rows[torch.where(t.index < count, t.index, 0)]
            first[at, :] = torch.where(valid, x[t, :], first[at, :])
            second[at, :] = torch.where(~valid, second[at, :], x[t, :])
        return first, second

    x, rows = randn(7, 3), torch.randperm(9).to(DEVICE)
    want = x.new_ones(9, 3).index_put([rows[:3]], x[:3]).to(dtype)
    assert_close(run(kernel, x, rows, 3, blocks=[8]), (want, want))


def test_a_scatter_writes_the_old_value_back_over_a_later_store():
    def kernel(x, rows):
        for t in hl.tile(rows.size(0)):
            old = x[rows[t]]
            x[rows[t]] = 5.0
            x[rows[t]] = torch.where(old > 0, 1.0, old)
        return x

    x = randn(9)
    assert_close(run(kernel, x.clone(), torch.randperm(9).to(DEVICE)), torch.where(x > 0, 1.0, x))


@pytest.mark.parametrize("static", [True, False])
def test_a_slice_meets_its_length_rounded_up_to_a_power_of_two(engine, static):
    def kernel(x):
        out, means = torch.empty_like(x[0]), x.new_empty(x.size(1))
        width = hl.specialize(ferrion.next_power_of_2(x.size(2)))
        for t in hl.tile(x.size(1)):
            total = hl.zeros([t, width]) + hl.arange(width)
            for layer in range(x.size(0)):
                total += x[layer, t, :] + 1
            out[t, :], means[t] = total, total.mean(1)
        return out, means

    x = randn(3, 6, 13)
    want = (x + 1).sum(0) + torch.arange(13, device=DEVICE)
    assert_close(run(kernel, x, static=static), (want, want.mean(1)))


def test_a_padded_tile_that_covers_a_dimension_is_stored_to_its_slice():
    def kernel(x):
        out = x.new_zeros(2, x.size(1))
        for t in hl.tile(x.size(1), block_size=32):
            out[0, :] = x[:, t].sum(0) + 1
        return out

    x = randn(5, 21)
    assert_close(run(kernel, x, blocks=()), torch.stack([x.sum(0) + 1, x[0] * 0]))


def test_a_statement_that_updates_a_subscript_in_place_stores():
    def kernel(x):
        outs = [x.clone() for _ in range(4)]
        for t in hl.tile(x.size(0)):
            outs[0][t, :].copy_(x[t, :] * 2)
            outs[1][t, 1:].add_(1).relu_()
            torch.neg(x[t, :], out=outs[2][t, :])
            row = outs[3][t, :]
            row[row < 0] = 7
            outs[3][t, :] += row
        return outs

    x = randn(7, 3)
    shifted = torch.cat([x[:, :1], (x[:, 1:] + 1).relu()], 1)
    assert_close(run(kernel, x), [x * 2, shifted, -x, x + x.masked_fill(x < 0, 7)])


def test_separate_parts_of_a_block_are_updated_in_place():
    def kernel(x):
        out = x.new_empty(x.size(0), 2)
        for t in hl.tile(x.size(0)):
            row = x[t, :]
            copy = row.repeat(1, 2)[:, :2].mul_(3)
            left, right = row.chunk(2, 1)
            out[t, :] = left.mul_(2) * right + copy
        return out

    x = randn(7, 4)
    assert_close(run(kernel, x), x[:, :2] * 2 * x[:, 2:] + x[:, :2] * 3)


def test_a_tile_is_shifted_either_way():
    def kernel(x):
        out = torch.zeros_like(x)
        for t in hl.tile(1, x.size(0) - 1):
            out[t - 1] = x[1 + t] - x[t - 1]
        return out

    x = randn(11)
    assert_close(run(kernel, x), F.pad(x[2:] - x[:-2], (0, 2)))


def test_a_stack_tensor_reaches_each_buffer():
    def kernel(pointers, example):
        out = example.new_empty(example.size(0))
        for t in hl.tile(example.size(0)):
            stack = hl.stacktensor_like(example, pointers[:])
            out[t] = (stack[t] + 1).sum(0)
            stack[t] = out[None, t]
        return out

    buffers = [randn(7) for _ in range(3)]
    want = sum(buffers) + 3
    pointers = torch.tensor([each.data_ptr() for each in buffers], dtype=torch.uint64).to(DEVICE)
    assert_close([run(kernel, pointers, buffers[0]), *buffers], [want] * 4)


def test_numbers_passed_to_torch_functions_stay_run_time_values():
    def formula(x, scale, count):
        y = torch.clamp(x, min=-scale, max=scale) + torch.full_like(x, scale) + torch.add(x, x, alpha=count)
        y = y + F.leaky_relu(x, scale) + F.softplus(x, beta=scale) + torch.where(x > scale, count, x)
        y = y + x.roll(count, 1) + torch.pow(x.abs(), scale) + torch.lerp(x, y, scale)
        return y + torch.full([x.size(0), 1], scale, device=x.device) + F.rms_norm(x, [x.size(1)], eps=scale)

    @ferrion.kernel(config={"block_sizes": [4]}, static_shapes=False)
    def kernel(x, scale, count):
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            out[t, :] = (
                formula(x[t, :], scale, count) + torch.zeros(t, x.size(1)) + torch.reshape(x[t, :], [t, -1])
            )
        return out

    for columns, scale, count in [(11, 0.5, 3), (13, 1.25, -7)]:
        x = randn(7, columns)
        assert_close(kernel(x, scale, count), formula(x, scale, count) + x)
    assert _debug.compiled_variants(kernel) == 1


def test_half_precision_rounds_after_each_operation_but_not_its_factor():
    def kernel(x, factor):
        out = x.new_empty(2, x.size(0))
        for t in hl.tile(x.size(0)):
            out[0, t] = x[t] + 256 - 256
            out[1, t] = x[t] * factor
        return out

    x = randn(50).bfloat16()
    assert_close(run(kernel, x, 1.003), torch.stack([x + 256 - 256, x * 1.003]), rtol=0, atol=0)


def test_integer_constants_do_not_wrap_in_comparisons_and_bounds():
    def kernel(x):
        below, clamped = torch.empty_like(x, dtype=torch.bool), torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            below[t], clamped[t] = x[t] < 200, x[t].clamp(-200, 128)
        return below, clamped

    x = torch.tensor([-128, -57, 0, 127], dtype=torch.int8, device=DEVICE)
    assert_close(run(kernel, x), (x.int() < 200, x))


def test_masked_loads_need_no_selection_before_a_dot_or_a_sum():
    def kernel(a, b, out):
        for i, j in hl.tile(out.size()):
            acc = hl.zeros([i, j])
            for k in hl.tile(a.size(1)):
                acc = hl.dot(a[i, k].half(), b[j, k].T.half(), acc=acc) + (a[i, k] * a[i, k]).sum(1)[:, None]
            out[i, j] = acc

    (text,) = _debug.ir(kernel, (randn(5, 7), randn(9, 7), randn(5, 9)))
    assert " dot " in text and " select " not in text


def apply_to_tiles(function, x):
    for i, j in hl.tile(x.size()):
        function(x, i, j)


@pytest.mark.parametrize(
    ("error", "words", "function"),
    [
        (exc.ShapeMismatch, r"\[i, j\] does not match \[j, i\]", lambda x, i, j: x[i, j] + x[j, i]),
        (exc.ShapeMismatch, "inner axes", lambda x, i, j: x[i, j] @ x[i, j]),
        (exc.ShapeMismatch, "cannot reshape", lambda x, i, j: x[i, j].reshape(i, 4)),
        (exc.ShapeMismatch, "powers of two", lambda x, i, j: x[i, 0].reshape(3, -1)),
        (exc.ShapeMismatch, "add up", lambda x, i, j: torch.cat([x[i, 0], x[j, 0]])),
        (exc.ShapeMismatch, "cannot store", lambda x, i, j: hl.store(x, [i, slice(3)], x[i, :])),
        (exc.RankMismatch, "cannot be stored", lambda x, i, j: hl.store(x, [i, j], x[i, 0])),
        (exc.RankMismatch, "too many", lambda x, i, j: x[i, j, 0]),
        (exc.RankMismatch, "dimension 2", lambda x, i, j: x[i, j].sum(2)),
        (exc.DotBatchDimensionMismatch, "batch", lambda x, i, j: x[i, None, :] @ x[j, :, None]),
        (exc.InvalidIndexingType, "not f32", lambda x, i, j: x[x[i, 0], j]),
        (exc.InvalidIndexingType, "varies", lambda x, i, j: x[i, j][:, 0]),
        (exc.InvalidIndexingType, "out of range", lambda x, i, j: x[i, :][:, 5]),
        (exc.InvalidIndexingType, "simplify", lambda x, i, j: x[i.begin : j.begin]),
        (exc.InvalidSliceStep, "positive", lambda x, i, j: x[i, ::-1]),
        (exc.TensorSliceBound, "arange", lambda x, i, j: x[x[0, 0].int() :]),
        (exc.DataDependentOutputShapeNotSupported, "where", lambda x, i, j: x[x[i, 0] > 0]),
        (exc.ShapeSpecializingAllocation, "position", lambda x, i, j: hl.zeros([i.begin])),
        (exc.LimitExceeded, "limit", lambda x, i, j: hl.zeros([1 << 20, 1 << 20])),
        (exc.LimitExceeded, "limit", lambda x, i, j: hl.arange(1 << 62)),
        (exc.LimitExceeded, "limit", lambda x, i, j: hl.zeros([1] * 99)),
        (exc.TorchOpTracingError, "length -2", lambda x, i, j: hl.zeros([-2])),
        (exc.TorchOpTracingError, "integers", lambda x, i, j: x[i, j] & 1),
        (exc.TorchOpTracingError, "no meaning", lambda x, i, j: torch.linalg.inv(x[:, :])),
        (exc.TorchOpTracingError, "einsum", lambda x, i, j: torch.einsum("abc->a", x[i, j])),
        (exc.TypeInferenceError, "complex", lambda x, i, j: x[i, j].to(torch.complex64)),
        (exc.TypeInferenceError, "64 bits", lambda x, i, j: x[i, j] + (1 << 70)),
        (exc.HostTensorDirectUsage, "without an index", lambda x, i, j: x[i, j] + x),
        (exc.IncorrectTileUsage, "as a number", lambda x, i, j: x[i * 2]),
        (exc.AtomicOnDeviceTensor, "host", lambda x, i, j: hl.atomic_add(x[i, j], [i], 1)),
        (exc.InvalidAPIUsage, "acq_rel", lambda x, i, j: hl.atomic_add(x, [i], 1, sem="strong")),
        (exc.NotAllowedOnDevice, "combine", lambda x, i, j: hl.reduce(lambda a, b: a + x[0, 0], x[i, j], 1)),
    ],
)
def test_mistakes_are_typed_errors_at_the_users_line(error, words, function):
    with pytest.raises(error, match=words) as caught:
        run(apply_to_tiles, function, randn(5, 5), blocks=(4, 4))
    assert "lambda x, i, j" in caught.value.location.text
