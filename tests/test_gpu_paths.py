"""The GPU's fast paths for kernels other than dense products are taken, and give PyTorch's result.

On a CPU the kernels run in the simulator, which also reports races and deadlocks.
"""

import os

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
                inside = (
                    (row + down >= 0)
                    & (row + down < height)
                    & (column + right >= 0)
                    & (column + right < width)
                )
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
