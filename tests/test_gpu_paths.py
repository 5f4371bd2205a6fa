"""The GPU's fast paths for kernels other than dense products are taken, and give PyTorch's result.

On a CPU the kernels run in the simulator, which also reports races and deadlocks.
"""

import os
import re

import ferrion
import ferrion.language as hl
import pytest
import torch
import torch.nn.functional as F
from ferrion import _debug

PERSISTENT = {"pid_type": "persistent_interleaved"}
AMPERE = {"gpu_wgmma": 0, "gpu_tma": 0}


@pytest.fixture(autouse=True)
def _gpu(device):
    with _debug.engine(os.environ.get("FERRION_SIMULATE", "sm_90") if device == "cpu" else "native"):
        yield


def run(fn, args, block_sizes, *, shows=(), static_shapes=True, **config):
    """`shows` is text that the source for a Hopper must have."""
    config = ferrion.Config(block_sizes=block_sizes, **config)
    kernel = ferrion.kernel(fn, config=config, static_shapes=static_shapes)
    if shows:
        (code,) = _debug.code(kernel, args, target="sm_90", nvrtc=False)
        assert [text for text in shows if text not in code.source] == []
    return kernel(*args)


def integers(*shape, device, dtype=torch.float16):
    """Their products are exact in every dtype, so results can be compared exactly."""
    return torch.randint(-3, 4, shape).to(dtype).to(device)


def offsets_of(counts, device):
    return torch.tensor([0, *counts]).cumsum(0).to(device, torch.int32)


def assert_equal(got, want):
    torch.testing.assert_close(got.double(), want.double(), rtol=0, atol=0, equal_nan=True)


def expert_linear(x, w, offsets, out):
    for e, j in hl.tile([w.size(0), w.size(1)], block_size=[1, None]):
        for i in hl.tile(offsets[e.begin], offsets[e.begin + 1]):
            acc = hl.zeros([i, j])
            for k in hl.tile(w.size(2)):
                acc = hl.dot(x[i, k], w[e.begin, j, k].T, acc=acc)
            out[i, j] = acc.to(out.dtype)


def grouped_linear(x, w, offsets, out):
    for e in hl.grid(w.size(0)):
        first = offsets[e]
        count = offsets[e + 1] - first
        if count != 0:
            for j, i in hl.tile([w.size(1), count]):
                acc = hl.zeros([i, j])
                for k in hl.tile(w.size(2)):
                    acc = hl.dot(x[first + i.index, k], w[e, j, k].T, acc=acc)
                out[first + i.index, j] = acc.to(out.dtype)


@pytest.mark.parametrize("fn", [expert_linear, grouped_linear])
@pytest.mark.parametrize(
    "config",
    [{}, {"static_shapes": False, "l2_groupings": []}, {"gpu_cluster": 2}, {"pid_type": "flat"}, AMPERE],
    ids=str,
)
def test_grouped_products(device, fn, config):
    counts = [70, 3, 0, 128]
    x, w = integers(sum(counts) + 2, 72, device=device), integers(4, 128, 72, device=device)
    out = torch.full((len(x), 128), 999.0, dtype=x.dtype, device=device)
    want = torch.cat([rows @ weights.T for rows, weights in zip(x[:-2].split(counts), w, strict=True)])
    shows = [] if config == AMPERE else ["tensor_store"] + ["group_"] * ("pid_type" not in config)
    run(fn, (x, w, offsets_of(counts, device), out), [64, 64, 32], shows=shows, **config)
    assert_equal(out, F.pad(want, (0, 0, 0, 2), value=999.0))


def ragged_copy(x, offsets, out):
    for e in hl.grid(offsets.size(0) - 1):
        for i in hl.tile(offsets[e], offsets[e + 1]):
            out[i] = x[i] + e


def test_more_turns_than_blocks_are_each_run_once(device):
    counts = [2500, 0, 33, 2300]
    x = integers(sum(counts), device=device, dtype=torch.int32)
    want = x + torch.arange(4).repeat_interleave(torch.tensor(counts)).to(device)
    out = torch.empty_like(x)
    run(ragged_copy, (x, offsets_of(counts, device), out), [16], shows=["group_"], num_warps=1, **PERSISTENT)
    assert_equal(out, want)


def last_tile_wins(x, offsets, out):
    for e in hl.grid(offsets.size(0) - 1):
        for i in hl.grid(offsets[e], offsets[e + 1]):
            out[e] = x[i]


def test_turns_that_meet_keep_their_order(device):
    x, out = torch.arange(300, device=device), torch.zeros(2, dtype=torch.int64, device=device)
    run(last_tile_wins, (x, offsets_of([140, 160], device), out), [], num_warps=1, **PERSISTENT)
    assert out.tolist() == [139, 299]


def grouped_gradient(dy, x, offsets):
    out = torch.empty([offsets.size(0) - 1, dy.size(1), x.size(1)], device=x.device)
    for e, i, j in hl.tile(out.size(), block_size=[1, None, None]):
        acc = hl.zeros([i, j])
        for t in hl.tile(offsets[e.begin], offsets[e.begin + 1]):
            acc = hl.dot(dy[t, i].T, x[t, j], acc=acc)
        out[e.begin, i, j] = acc
    return out


@pytest.mark.parametrize("config", [{}, {"num_stages": 2, "static_shapes": False}, {"gpu_wgmma": 0}], ids=str)
def test_a_neighbours_nan_stays_out_of_a_ragged_sum(device, config):
    counts = [45, 1, 0, 64]
    dy, x = integers(sum(counts), 64, device=device), integers(sum(counts), 40, device=device)
    dy[45], x[45] = float("nan"), float("inf")
    want = torch.stack(
        [a.T.float() @ b.float() for a, b in zip(dy.split(counts), x.split(counts), strict=True)]
    )
    args = dy, x, offsets_of(counts, device)
    assert_equal(run(grouped_gradient, args, [64, 64, 32], shows=["tensor_load"], **config), want)


def ragged_attention(q, k, v, offsets, longest):
    out = torch.zeros_like(q)
    for s, i in hl.tile([offsets.size(0) - 1, longest], block_size=[1, None]):
        start = offsets[s.begin]
        length = offsets[s.begin + 1] - start
        if i.begin < length:
            rows, inside = start + i.index, (i.index < length)[:, None]
            queries = hl.load(q, [rows, slice(None)], extra_mask=inside)
            peak, total = hl.full([i], float("-inf")), hl.zeros([i])
            acc = hl.zeros([i, q.size(1)])
            for j in hl.tile(start, start + length):
                scores = hl.dot(queries, k[j, :].T, out_dtype=torch.float32) * 32**-0.5
                higher = torch.maximum(peak, scores.amax(1))
                p, decay = torch.exp(scores - higher[:, None]), torch.exp(peak - higher)
                total = total * decay + p.sum(1)
                acc = hl.dot(p.to(v.dtype), v[j, :], acc=acc * decay[:, None])
                peak = higher
            hl.store(out, [rows, slice(None)], (acc / total[:, None]).to(out.dtype), extra_mask=inside)
    return out


@pytest.mark.parametrize("config", [{"gpu_ping_pong": 1, **PERSISTENT}, {"gpu_skew": 0}], ids=str)
def test_attention_over_loaded_lengths(device, config):
    counts = [150, 5, 70]
    q, k, v = (torch.randn(sum(counts), 32, device=device).half() for _ in range(3))
    parts = zip(*(it.float().split(counts) for it in (q, k, v)), strict=True)
    want = torch.cat([F.scaled_dot_product_attention(*part) for part in parts])
    args = q, k, v, offsets_of(counts, device), max(counts)
    got = run(ragged_attention, args, [128, 64], shows=["tensor_load", "tensor_store"], num_warps=8, **config)
    torch.testing.assert_close(got.float(), want, rtol=2e-3, atol=2e-3)


def counted_offsets(x, w, counts, out):
    for j in hl.tile(w.size(1)):
        first = hl.zeros([], dtype=torch.int32)
        for e in hl.grid(counts.size(0)):
            rows = first + hl.arange(64)
            is_used = (hl.arange(64) < counts[e])[:, None]
            product = hl.dot(hl.load(x, [rows, slice(None)], extra_mask=is_used), w[e, j, :].T)
            hl.store(out, [rows, j], product, extra_mask=is_used)
            first = first + counts[e]


def test_the_producer_follows_a_carried_offset(device):
    counts = [64, 7, 30]
    x, w = integers(101, 32, device=device), integers(3, 48, 32, device=device)
    out, sizes = torch.empty(101, 48, device=device), torch.tensor(counts, dtype=torch.int32, device=device)
    run(counted_offsets, (x, w, sizes, out), [32], shows=["tensor_load_2d", "tensor_load_3d"])
    assert_equal(out, torch.cat([rows @ weights.T for rows, weights in zip(x.split(counts), w, strict=True)]))


def convolution_nhwc(x, w):
    batch, height, width, channels = x.size()
    pixels = x.view(-1, channels)
    out = torch.empty([pixels.size(0), w.size(0)], device=x.device)
    for p, f in hl.tile(out.size()):
        row, column = p.index // width % height, p.index % width
        acc = hl.zeros([p, f])
        for down in hl.grid(-1, 2):
            for right in hl.grid(-1, 2):
                y, z = row + down, column + right
                inside = (y >= 0) & (y < height) & (z >= 0) & (z < width)
                for c in hl.tile(channels):
                    patch = hl.load(pixels, [p.index + down * width + right, c], extra_mask=inside[:, None])
                    acc = hl.dot(patch, w[f, down + 1, right + 1, c].T, acc=acc)
        out[p, f] = acc
    return out.view(batch, height, width, -1)


@pytest.mark.parametrize("config", [{}, {"gpu_blocks_per_program": 2}, AMPERE], ids=str)
def test_convolution_with_channels_last(device, config):
    x, w = integers(2, 5, 7, 40, device=device), integers(24, 3, 3, 40, device=device)
    want = F.conv2d(x.permute(0, 3, 1, 2).double(), w.permute(0, 3, 1, 2).double(), padding=1)
    shows = [] if config == AMPERE else ["tensor_load_2d"]
    assert_equal(run(convolution_nhwc, (x, w), [64, 32, 32], shows=shows, **config), want.permute(0, 2, 3, 1))


def backward(q, k, v, dout, dq):
    dk, dv = torch.empty_like(k), torch.empty_like(v)
    for j in hl.tile(k.size(0)):
        keys, values = k[j, :], v[j, :]
        dk_sum, dv_sum = hl.zeros([j, k.size(1)]), hl.zeros([j, k.size(1)])
        for i in hl.tile(q.size(0)):
            queries, g = q[i, :], dout[i, :]
            p = hl.dot(keys, queries.T, out_dtype=torch.float32).sign()
            dv_sum = hl.dot(p.to(g.dtype), g, acc=dv_sum)
            ds = (p * hl.dot(values, g.T, out_dtype=torch.float32).sign()).to(q.dtype)
            dk_sum = hl.dot(ds, queries, acc=dk_sum)
            hl.atomic_add(dq, [i, slice(None)], hl.dot(ds.T, keys, out_dtype=torch.float32).to(dq.dtype))
        dk[j, :], dv[j, :] = dk_sum.to(dk.dtype), dv_sum.to(dv.dtype)
    return dk, dv


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("rows", "config"), [(64, {"num_warps": 4}), (128, {"num_warps": 8, **PERSISTENT})], ids=str
)
def test_a_backward_pass_adds_through_tma(device, dtype, rows, config):
    q, k, v, dout = (integers(150, 64, device=device) for _ in range(4))
    dq, p = torch.ones(150, 64, dtype=dtype, device=device), (k @ q.T).sign()
    ds = p * (v @ dout.T).sign()
    dk, dv = run(backward, (q, k, v, dout, dq), [rows, rows], shows=["cp.reduce.async.bulk"], **config)
    assert_equal(torch.stack([dq, dk, dv]), torch.stack([ds.T @ k + 1, ds @ q, p @ dout]))


def convolution_nchw(x, w):
    batch, channels, height, width = x.size()
    planes, taps = x.view(batch, channels, -1), w.view(w.size(0), channels, 9)
    out = torch.empty([batch, w.size(0), height * width], device=x.device)
    for b, f, p in hl.tile(out.size(), block_size=[1, None, None]):
        row, column = p.index // width, p.index % width
        acc = hl.zeros([f, p])
        for tap in hl.grid(9):
            y, z = row + tap // 3 - 1, column + tap % 3 - 1
            inside = (y >= 0) & (y < height) & (z >= 0) & (z < width)
            for c in hl.tile(channels):
                at = p.index + (tap // 3 - 1) * width + tap % 3 - 1
                patch = hl.load(planes, [b.begin, c, at], extra_mask=inside[None, :])
                acc = hl.dot(taps[f, c, tap], patch, acc=acc)
        out[b.begin, f, p] = acc
    return out.view(batch, -1, height, width)


@pytest.mark.parametrize("config", [{}, {"num_stages": 2}, AMPERE], ids=str)
def test_convolution_with_channels_first(device, config):
    x, w = integers(1, 20, 5, 7, device=device), integers(40, 20, 3, 3, device=device)
    got = run(convolution_nchw, (x, w), [64, 64, 16], shows=["ahead_"], **config)
    assert_equal(got, F.conv2d(x.double(), w.double(), padding=1))


@pytest.mark.parametrize("config", [{}, AMPERE], ids=str)
def test_scattered_weights_are_copied_first(device, config):
    x, w = integers(1, 24, 5, 7, device=device), integers(40, 24, 3, 3, device=device)
    kernel = ferrion.kernel(convolution_nchw, config={"block_sizes": [64, 64, 16], "gpu_repack": 1, **config})
    assert "convolution_nchw_repack" in ferrion.explain(kernel, (x, w), show=["source"])
    for _ in range(2):
        assert_equal(kernel(x, w.neg_()), F.conv2d(x.double(), w.double(), padding=1))


def nibble_linear(x, packed, scales, is_signed: hl.constexpr):
    out = torch.empty([x.size(0), packed.size(1)], device=x.device)
    for i, j in hl.tile(out.size()):
        acc = hl.zeros([i, j])
        for k in hl.tile(packed.size(0), block_size=16):
            byte = packed[k, j]
            halves = [(byte << 4) >> 4, byte >> 4] if is_signed else [byte & 15, byte >> 4]
            levels = torch.stack(halves, dim=1).reshape([32, j.block_size]).to(x.dtype)
            weights = (levels if is_signed else levels - 8) * scales[k.id, j][None, :]
            acc = hl.dot(x[i, k.begin * 2 + hl.arange(32)], weights, acc=acc)
        out[i, j] = acc
    return out


@pytest.mark.parametrize(
    ("dtype", "is_signed", "transposed", "block_sizes", "config"),
    [
        (torch.bfloat16, False, False, [16, 64], {"num_warps": 4}),
        (torch.float16, True, False, [64, 128], {"num_warps": 4}),
        (torch.bfloat16, True, True, [16, 128], {"num_warps": 8, "gpu_blocks_per_program": 2}),
        (torch.float16, False, False, [8, 64], {"num_warps": 2, **AMPERE}),
    ],
    ids=str,
)
def test_weights_of_four_bits_are_unpacked_in_pairs(
    device, dtype, is_signed, transposed, block_sizes, config
):
    packed = torch.randint(0, 256, (48, 144), dtype=torch.uint8, device=device)
    packed = (packed.T.contiguous().T if transposed else packed).view(
        torch.int8 if is_signed else torch.uint8
    )
    x, scales = integers(11, 96, device=device, dtype=dtype), torch.rand(3, 144, device=device).to(dtype)
    halves = [(packed << 4) >> 4, packed >> 4] if is_signed else [packed & 15, packed >> 4]
    levels = torch.stack(halves, 1).view(3, 32, 144).to(dtype) - (0 if is_signed else 8)
    got = run(nibble_linear, (x, packed, scales, is_signed), block_sizes, shows=["and_xor"], **config)
    torch.testing.assert_close(got, x.float() @ (levels * scales[:, None]).flatten(0, 1).float())


def rescaled(q, scales, offset: hl.constexpr):
    out = torch.empty_like(scales)
    for t in hl.tile(q.size(0)):
        out[t] = (q[t].to(scales.dtype) - offset) * scales[t] + scales[t]
    return out


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("integer", "offset"), [(torch.int8, 0), (torch.int8, 3), (torch.uint8, 128)], ids=str
)
def test_packed_arithmetic_rounds_as_pytorch_does(device, dtype, integer, offset):
    q = torch.arange(1024, device=device).to(integer)
    scales = (torch.randn(1024, device=device) * 2.0 ** torch.randint(-30, 12, (1024,), device=device)).to(
        dtype
    )
    got = run(rescaled, (q, scales, offset), [256], shows=["fma_"], num_warps=1)
    assert_equal(got, (q.to(dtype) - offset) * scales + scales)


def histogram(bins, weights, out):
    for t in hl.tile(bins.size(0)):
        hl.atomic_add(out, [bins[t]], 1 if weights is None else weights[t])


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("count", "static_shapes"), [(37, True), (700, False)])
def test_a_histogram_is_gathered_in_shared_memory(device, is_weighted, dtype, count, static_shapes):
    bins, weights = (
        torch.randint(-count, count, (1500,), device=device),
        integers(1500, device=device, dtype=dtype),
    )
    weights = weights * 3**20 if dtype == torch.int64 else weights
    out = torch.ones(count, dtype=dtype, device=device)
    want = out.index_add(0, bins % count, weights if is_weighted else torch.ones_like(weights))
    args = bins, weights if is_weighted else None, out
    run(histogram, args, [1024], shows=["atom.shared"], static_shapes=static_shapes, num_warps=2)
    assert_equal(out, want)


def row_maxima(bins, x, out):
    for r in hl.tile(x.size(0)):
        for c in hl.tile(x.size(1)):
            hl.atomic_max(out, [r.index[:, None], bins[r, c]], x[r, c])


@pytest.mark.parametrize("config", [{}, PERSISTENT], ids=str)
def test_each_program_has_a_table_of_its_own_rows(device, config):
    bins, x = (
        torch.randint(11, (301, 70), device=device),
        torch.randint(-99, 0, (301, 70), device=device).int(),
    )
    out = torch.full((301, 11), -50, dtype=torch.int32, device=device)
    want = out.scatter_reduce(1, bins, x, "amax")
    run(row_maxima, (bins, x, out), [2, 32], shows=["atom.shared.max"], num_warps=2, **config)
    assert_equal(out, want)


def column_sums(x, out, positives):
    for r in hl.tile(x.size(0)):
        hl.atomic_add(out, [hl.arange(x.size(1))], x[r, :].sum(0))
        hl.atomic_add(positives, [r.index * 0], torch.where(x[r, 0] > 0, 1, 0))


def test_updates_of_one_place_are_gathered_in_registers(device):
    x, out = integers(701, 20, device=device, dtype=torch.float32), torch.ones(20, device=device)
    positives = torch.ones(1, dtype=torch.int64, device=device)
    config = {"block_sizes": [4], "num_warps": 1, **PERSISTENT}
    text = ferrion.explain(ferrion.kernel(column_sums, config=config), (x, out, positives), target="sm_90")
    assert text.count("gathered in registers") == 2
    run(column_sums, (x, out, positives), **config)
    assert_equal(out, x.sum(0) + 1)
    assert_equal(positives, (x[:, :1] > 0).sum(0) + 1)


def sparse_times_vector(offsets, columns, values, x):
    out = torch.empty([offsets.size(0) - 1], device=x.device)
    for row in hl.grid(out.size(0)):
        total = hl.full([], 2.0)
        for j in hl.grid(offsets[row], offsets[row + 1]):
            total = total + values[j] * x[columns[j]]
        out[row] = total
    return out


def sparse_times_matrix(offsets, columns, values, x):
    out = torch.empty([offsets.size(0) - 1, x.size(1)], device=x.device)
    for row, c in hl.tile(out.size(), block_size=[1, None]):
        total = hl.full([c], 2.0)
        for j in hl.grid(offsets[row.begin], offsets[row.begin + 1]):
            total = total + values[j] * x[columns[j], c]
        out[row.begin, c] = total
    return out


@pytest.mark.parametrize(("fn", "sizes"), [(sparse_times_vector, []), (sparse_times_matrix, [32])])
def test_threads_share_the_turns_of_a_sparse_row(device, fn, sizes):
    counts = [70, 0, 1, 33]
    columns, values = (
        torch.randint(50, (104,), device=device),
        integers(104, device=device, dtype=torch.float32),
    )
    x = integers(50, *[40] * len(sizes), device=device, dtype=torch.float32)
    args = offsets_of(counts, device), columns, values, x
    config = {"block_sizes": sizes, "num_warps": 2}
    assert "threads share" in ferrion.explain(ferrion.kernel(fn, config=config), args, target="sm_90")
    rows = zip(values.split(counts), x[columns].split(counts), strict=True)
    assert_equal(run(fn, args, **config), torch.stack([weights @ picked + 2 for weights, picked in rows]))


def test_a_wrong_column_is_still_found():
    args = offsets_of([3], "cpu"), torch.tensor([0, 1, 9, 99]), torch.ones(4), torch.ones(9)
    with _debug.engine("sm_90"), pytest.raises(ferrion.exc.IndexOutOfRange):
        run(sparse_times_vector, args, [], num_warps=1)


def recurrence(signs, x, first, last):
    out = torch.zeros_like(x)
    for c in hl.tile(x.size(1)):
        state = hl.zeros([c])
        for t in hl.grid(first, last):
            state = state * signs[t] + x[t, c]
            out[t, c] = state
    return out


@pytest.mark.parametrize(("first", "last"), [(3, 24), (0, 16), (2, 7), (20, 1)])
def test_an_unrolled_recurrence_makes_each_turn_once(device, first, last):
    x = integers(24, 70, device=device, dtype=torch.float32)
    signs, want, state = x[:, 0].sign(), torch.zeros_like(x), 0
    for t in range(first, last):
        want[t] = state = state * signs[t] + x[t]
    args = signs, x, first, last
    assert_equal(run(recurrence, args, [32], static_shapes=False, num_warps=1, gpu_backwards=1), want)


def test_the_size_of_a_chosen_zero_has_no_sign(device):
    def sizes(x):
        for t in hl.tile(x.size(0)):
            x[t] = torch.where(x[t] > 0, -0.0, 2.0).abs()
        return x

    assert not run(sizes, (torch.randn(100, device=device),), [128]).signbit().any()


def swap_outer_dims(x, out, shift):
    outer, middle, inner = x.size()
    flat = x.view(-1)
    for t in hl.tile(flat.size(0)):
        at = t.index + shift
        out[t] = flat[(at // inner % outer * middle + at // inner // outer % middle) * inner + at % inner]


@pytest.mark.parametrize("inner, shift, shows", [(24, 0, ["x4"]), (24, 4, ["x2"]), (24, -3, []), (6, 0, [])])
def test_indices_from_quotients_and_remainders_keep_their_vectors(device, inner, shift, shows):
    x = torch.randn(5, 7, inner, device=device).half()
    fn = ferrion.kernel(swap_outer_dims, config=ferrion.Config(block_sizes=[256], num_warps=1))
    args = (x, torch.empty(x.numel(), dtype=x.dtype, device=device), hl.constexpr(shift))
    (code,) = _debug.code(fn, args, target="sm_90", nvrtc=False)
    assert [width for width in ("x2", "x4") if re.search(rf"load_\w+{width}", code.source)] == shows
    fn(*args)
    assert_equal(args[1], x.transpose(0, 1).flatten().roll(-shift))


def scale_rows(x, divisors):
    out = torch.empty_like(x)
    for row in hl.tile(x.size(0)):
        out[row, :] = x[row, :] / divisors[row][:, None]
    return out


def test_a_row_is_divided_as_each_of_its_elements_would_be(device):
    edges = torch.tensor([0.0, 1e-45, 3e-39, 1e-30, 0.1, 1.0, 448.0, 1e30, 3e38, float("inf"), float("nan")])
    spread = torch.randn(490) * torch.exp2(torch.randint(-60, 60, (490,)))
    numbers = torch.cat([edges, -edges, spread])
    x, divisors = numbers.repeat(64, 1), numbers[:64]
    got = run(
        scale_rows, (x.to(device), divisors.to(device)), [1], shows=["straight_divide"], num_warps=1
    ).cpu()
    want = x / divisors[:, None]
    is_tiny = want.abs() < 2.0**-100
    assert_equal(got[~is_tiny], want[~is_tiny])
    assert torch.equal(got[is_tiny].signbit(), want[is_tiny].signbit())
    torch.testing.assert_close(got[is_tiny], want[is_tiny], rtol=2.0**-22, atol=2.0**-148)


def two_layers(x, w):
    out = torch.empty_like(x)
    for t in hl.tile(x.size(0)):
        out[t, :] = torch.relu(x[t, :] @ w[:, :]) @ w[:, :].T
    return out


def from_the_left(x, w):
    out = torch.empty_like(x)
    for t in hl.tile(x.size(0)):
        out[t, :] = ((w[:, :] + 1) @ x[t, :].T).T
    return out


@pytest.mark.parametrize(
    ("fn", "reference"),
    [(two_layers, lambda x, w: (x @ w).relu() @ w.T), (from_the_left, lambda x, w: x @ (w + 1).T)],
)
def test_a_square_operand_larger_than_shared_memory(device, fn, reference):
    x, w = (integers(rows, 200, device=device, dtype=torch.float32) for rows in (19, 200))
    kernel = ferrion.kernel(fn, autotune_effort="none", static_shapes=True)
    assert_equal(kernel(x, w), reference(x.double(), w.double()))


def test_a_crowded_scan_gets_more_warps(device):
    def running_sums(x):
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            out[t, :] = x[t, :].cumsum(1)
        return out

    x = integers(300, 30, device=device, dtype=torch.float32)
    assert_equal(run(running_sums, [x], [512], num_warps=1, shows=["__launch_bounds__(128"]), x.cumsum(1))
