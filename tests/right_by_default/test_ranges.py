"""An index that moves through a loop in equal steps is checked at its two ends, before the loop."""

import ferrion
import ferrion.language as hl
import pytest
import torch
from ferrion import exc
from support import DEVICE, check, host_only

WIDTH = 5


def centred_rows(flat, starts, lengths, width):
    out = torch.zeros_like(flat)
    for b in hl.tile(starts.size(0)):
        first, count = starts[b], lengths[b]
        for m in hl.tile(width):
            total = hl.zeros([b, m], dtype=flat.dtype)
            for k in hl.jagged_tile(count):
                at = (first[:, None] + k.index[None, :])[:, :, None] * width + m.index[None, None, :]
                total += hl.load(flat, [at]).sum(1)
            for k in hl.jagged_tile(count):
                at = (first[:, None] + k.index[None, :])[:, :, None] * width + m.index[None, None, :]
                hl.store(out, [at], hl.load(flat, [at]) - total[:, None, :])
    return out


def masked_sums(flat, starts, lengths, width):
    out = flat.new_empty(starts.size(0))
    for b in hl.tile(starts.size(0)):
        first, count = starts[b], lengths[b]
        total = hl.zeros([b], dtype=flat.dtype)
        for k in hl.tile(count.amax()):
            at = (first[:, None] + k.index[None, :] + 1) * width - 1
            total += hl.load(flat, [at], extra_mask=k.index[None, :] < count[:, None]).sum(1)
        out[b] = total
    return out


def sums_backwards(flat, starts, lengths, width):
    out = flat.new_empty(starts.size(0))
    for b in hl.grid(starts.size(0)):
        last = starts[b] + lengths[b] - 1
        total = hl.zeros([], dtype=flat.dtype)
        for k in hl.tile(lengths[b]):
            total += flat[(last - k.index) * width + width - 1].sum()
        out[b] = total
    return out


def expected(function, flat, starts, lengths):
    rows = [flat.view(-1, WIDTH)[start : start + n] for start, n in zip(starts, lengths, strict=True)]
    if function is centred_rows:
        return torch.cat([row - row.sum(0) for row in rows]).flatten()
    return torch.stack([row[:, -1].sum() for row in rows])


def call(function, starts, lengths, static, dtype=torch.int32):
    flat = torch.arange(12.0 * WIDTH, device=DEVICE)
    kernel = ferrion.kernel(function, autotune_effort="none", static_shapes=static)
    offsets = [torch.tensor(each, dtype=dtype, device=DEVICE) for each in (starts, lengths)]
    return flat, kernel(flat, *offsets, WIDTH)


KERNELS = [centred_rows, masked_sums, sums_backwards]


@pytest.mark.parametrize(("static", "dtype"), [(True, torch.int64), (False, torch.int32)])
@pytest.mark.parametrize("function", KERNELS)
def test_empty_rows_may_start_anywhere(engine, function, static, dtype):
    starts, lengths = [0, 99, 3, 10, 12], [3, 0, 7, 2, 0]
    flat, got = call(function, starts, lengths, static, dtype)
    check(got, expected(function, flat, starts, lengths))


@host_only
@pytest.mark.parametrize(("start", "length"), [(10, 3), (-1, 2), (2**31 - 2, 4)])
@pytest.mark.parametrize("function", KERNELS)
def test_a_row_that_leaves_the_tensor_raises(engine, function, start, length):
    with pytest.raises(exc.IndexOutOfRange, match="`flat`"):
        call(function, [0, start, 4], [3, length, 2], static=False)


def test_a_row_past_the_end_may_be_discarded(engine):
    @ferrion.kernel(autotune_effort="none")
    def windows(x, starts):
        out = x.new_empty(starts.size(0))
        for b in hl.tile(starts.size(0)):
            first, total = starts[b], hl.zeros([b], dtype=x.dtype)
            for k in hl.tile(3):
                total += hl.load(x, [first[:, None] + k.index[None, :]]).sum(1)
            out[b] = torch.where(first + 3 <= x.size(0), total, -1.0)
        return out

    x = torch.arange(7.0, device=DEVICE)
    check(windows(x, torch.tensor([1, 5, 4], device=DEVICE)), [6, -1, 15])


@host_only
def test_a_mask_with_loaded_bounds_says_which_lanes_are_meant(engine):
    @ferrion.kernel(autotune_effort="none")
    def lower_triangle(x, ends):
        out = x.new_zeros(4, 4)
        for _ in hl.grid(1):
            rows = ends[0] + hl.arange(4)
            values = hl.load(x, [rows], extra_mask=rows < ends[1])
            out[:, :] = torch.where(rows[:, None] >= rows[None, :], values[:, None] * values[None, :], 0.0)
        return out

    x = torch.arange(7.0)
    padded = torch.tensor([4.0, 5, 6, 0])
    check(lower_triangle(x, torch.tensor([4, 7])), padded.outer(padded).tril())
    with pytest.raises(exc.IndexOutOfRange, match="`x`"):
        lower_triangle(x, torch.tensor([4, 8]))


@pytest.mark.parametrize("rows", [1, 4])
def test_a_flat_range_over_the_rows_of_a_tile(engine, rows):
    @ferrion.kernel(config={"block_sizes": [rows]})
    def centred(x):
        out, flat = torch.empty_like(x).view(-1), x.view(-1)
        for t in hl.tile(x.size(0)):
            element = hl.arange(t.block_size * 8)
            at = (t.begin + element // 8) * 8 + element % 8
            block = flat[at].reshape(t.block_size, 8)
            out[at] = (block - block.sum(1)[:, None]).reshape(-1)
        return out.view(x.shape)

    x = torch.arange(96.0, device=DEVICE).view(12, 8)
    check(centred(x), x - x.sum(1, keepdim=True))
