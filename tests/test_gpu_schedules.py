"""Every way in which the GPU back end can run a kernel gives PyTorch's result.

On a CPU the kernels run in the simulator, which also reports races and deadlocks.
"""

import os
import random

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


def run(fn, args, block_sizes, static_shapes=True, dot_precision="tf32", **config):
    config = ferrion.Config(block_sizes=block_sizes, **config)
    return ferrion.kernel(fn, config=config, static_shapes=static_shapes, dot_precision=dot_precision)(*args)


def small_integers(*shape, dtype, device):
    """Their products are exact in every dtype, so results can be compared exactly."""
    return torch.randint(-3, 4, shape).to(dtype).to(device)


def product(a, b, out):
    for i, j in hl.tile(out.size()):
        acc = hl.zeros([i, j], dtype=torch.int32 if a.dtype == torch.int8 else torch.float32)
        for k in hl.tile(a.size(1)):
            acc = hl.dot(a[i, k], b[k, j], acc=acc)
        out[i, j] = acc
    return out


def check_product(device, sizes, dtype, block_sizes, transposed="", out_dtype=torch.float16, **config):
    m, k, n = sizes
    a, b = (
        small_integers(*shape[::-1], dtype=dtype, device=device).T
        if name in transposed
        else small_integers(*shape, dtype=dtype, device=device)
        for name, shape in (("a", (m, k)), ("b", (k, n)))
    )
    out = torch.full((m, n), 999, dtype=out_dtype, device=device)
    run(product, (a, b, out), block_sizes, **config)
    torch.testing.assert_close(out.float(), a.float() @ b.float(), rtol=0, atol=0)


@pytest.mark.parametrize("way", [{}, {"gpu_tma": 0}, {"gpu_wgmma": 0}, AMPERE], ids=str)
@pytest.mark.parametrize("transposed", ["", "a", "b", "ab"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.int8], ids=str)
def test_products_of_each_dtype_and_orientation(device, dtype, transposed, way):
    check_product(device, (80, 144, 80), dtype, [64, 64, 64], transposed, **way)


@pytest.mark.parametrize("way", [{}, AMPERE], ids=str)
@pytest.mark.parametrize(
    ("block_sizes", "config"),
    [
        ([128, 256, 64], {"num_warps": 8, "gpu_cluster": 2, "loop_orders": [[0, 1]], **PERSISTENT}),
        ([128, 128, 32], {"num_warps": 4, "num_stages": 2, "gpu_cluster": 2, "gpu_store_buffers": 4}),
        ([64, 128, 16], {"num_warps": 8, "num_stages": 3, "l2_groupings": [2], "gpu_store_buffers": 0}),
        ([128, 128, 128], {"num_warps": 16, "num_stages": 1}),
        ([16, 64, 64], {"num_warps": 4, "gpu_blocks_per_sm": 2, **PERSISTENT}),
        ([32, 16, 32], {"num_warps": 1}),
        ([64, 4, 32], {"num_warps": 2}),
        ([2, 128, 4], {}),
    ],
    ids=str,
)
def test_product_tilings(device, block_sizes, config, way):
    check_product(device, (136, 104, 200), torch.float16, block_sizes, **config, **way)


@pytest.mark.parametrize(
    "sizes", [(65, 67, 69), (66, 70, 74), (80, 96, 48), (1, 40, 72), (72, 0, 8)], ids=str
)
@pytest.mark.parametrize("static_shapes", [True, False])
def test_products_of_odd_sizes(device, sizes, static_shapes):
    check_product(device, sizes, torch.bfloat16, [64, 64, 32], static_shapes=static_shapes)


def test_a_block_walks_over_many_tiles(device):
    config = {"gpu_cluster": 2, "loop_orders": [[0, 1]], "l2_groupings": [4], **PERSISTENT}
    check_product(device, (360, 48, 770), torch.float16, [64, 32, 32], "b", torch.float32, **config)


def test_a_store_stops_at_the_end_of_a_padded_row(device):
    a, b = (small_integers(64, 128, dtype=torch.float16, device=device) for _ in range(2))
    padded = torch.full((64, 64), 999.0, dtype=torch.float16, device=device)
    run(product, (a, b[:50].T, padded[:, :50]), [64, 64, 32])
    torch.testing.assert_close(padded, F.pad(a @ b[:50].T, (0, 14), value=999.0), rtol=0, atol=0)


@pytest.mark.parametrize("way", [{}, {"gpu_tma": 0}, AMPERE], ids=str)
@pytest.mark.parametrize(
    ("dtype", "block_sizes", "config"),
    [
        (torch.bfloat16, [64, 64, 32], {"gpu_blocks_per_program": 3}),
        (torch.int8, [128, 128, 64], {"gpu_blocks_per_program": 2, "num_warps": 8, **PERSISTENT}),
        (torch.float16, [64, 8, 64], {"gpu_blocks_per_program": 8, "static_shapes": False}),
        (torch.float32, [4, 4, 4], {"gpu_blocks_per_program": 2, "num_warps": 1}),
    ],
    ids=str,
)
def test_a_cluster_splits_the_sum(device, dtype, block_sizes, config, way):
    check_product(device, (min(72, 3 * block_sizes[0]), 208, 16), dtype, block_sizes, "b", **config, **way)


def biased_with_row_sums(a, b, bias, out, decay: hl.constexpr):
    for i, j in hl.tile(out.size()):
        acc, sums = bias[i, j], hl.full([i], 3.0)
        for k in hl.tile(a.size(1)):
            acc = hl.dot(a[i, k], b[k, j], acc=acc if decay is None else acc * decay)
            sums = sums + a[i, k].float().sum(1)
        out[i, j] += torch.relu(acc) - sums[:, None]


@pytest.mark.parametrize("decay", [None, 0.0])
def test_only_plain_sums_are_split_and_the_rest_runs_once(device, decay):
    a, b = (small_integers(*s, dtype=torch.float16, device=device) for s in ((70, 200), (200, 40)))
    bias, out = (small_integers(70, 40, dtype=torch.float32, device=device) for _ in range(2))
    acc = bias + a.float() @ b.float() if decay is None else a[:, 192:].float() @ b[192:].float()
    want = out + acc.relu() - 3 - a.float().sum(1, keepdim=True)
    args, config = (a, b, bias, out, decay), {"block_sizes": [64, 32, 32], "gpu_blocks_per_program": 4}
    (code,) = _debug.code(biased_with_row_sums, args, config, target="sm_90")
    assert ("__cluster_dims__(4" in code.source) == (decay is None)
    run(biased_with_row_sums, args, **config)
    torch.testing.assert_close(out, want, rtol=0, atol=0)


def block_scaled_product(a, b, scales):
    out = torch.empty([a.size(0), b.size(1)], device=a.device)
    for i, j in hl.tile(out.size()):
        acc = hl.zeros([i, j])
        for k in hl.tile(a.size(1), block_size=32):
            scale = scales[k.id, i] * 2
            acc = acc + hl.dot(a[i, k], b[k, j]) * scale[:, None]
        out[i, j] = acc
    return out


@pytest.mark.parametrize("way", [{}, {"gpu_tma": 0}, AMPERE], ids=str)
def test_scales_are_fetched_beside_the_operands(device, way):
    a, b = (small_integers(*s, dtype=torch.float16, device=device) for s in ((200, 160), (160, 72)))
    scales = small_integers(5, 200, dtype=torch.float32, device=device)
    want = (a * 2 * scales.T.repeat_interleave(32, 1)) @ b.float()
    got = run(block_scaled_product, (a, b, scales), [128, 64], num_warps=8, **way)
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_float32_products_in_full_precision(device):
    a, b = torch.randn(50, 70, device=device), torch.randn(70, 90, device=device)
    out = run(product, (a, b, a.new_empty(50, 90)), [32, 64, 16], dot_precision="ieee")
    torch.testing.assert_close(out, (a.double() @ b.double()).float())


def attention(q, k, v, causal: hl.constexpr):
    heads, length, dim = q.size()
    dim = hl.specialize(dim)
    out = torch.empty_like(q)
    for h, i in hl.tile([heads, length]):
        peak = hl.full([h, i], float("-inf"))
        total = hl.zeros([h, i])
        acc = hl.zeros([h, i, dim])
        queries = q[h, i, :]
        for j in hl.tile(i.end if causal else length):
            s = hl.dot(queries, k[h, j, :].transpose(1, 2)) * dim**-0.5
            if causal:
                s = torch.where(i.index[None, :, None] >= j.index[None, None, :], s, float("-inf"))
            higher = torch.maximum(peak, torch.amax(s, dim=2))
            p = torch.exp(s - higher[:, :, None])
            decay = torch.exp(peak - higher)
            total = total * decay + torch.sum(p, dim=2)
            acc = hl.dot(p.to(v.dtype), v[h, j, :], acc=acc * decay[:, :, None])
            peak = higher
        out[h, i, :] = acc / total[:, :, None]
    return out


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("block_sizes", "config"),
    [
        ([1, 128, 64], {"num_warps": 8, "num_stages": 2, "gpu_ping_pong": 1, **PERSISTENT}),
        ([1, 128, 128], {"num_warps": 8, "gpu_cluster": 2}),
        ([1, 128, 32], {"num_warps": 4, "gpu_skew": 0}),
        ([1, 64, 64], {"num_warps": 8, "num_stages": 1}),
        ([2, 64, 32], {"num_warps": 8}),
        ([1, 128, 64], {"num_warps": 8, "gpu_tma": 0, "gpu_ping_pong": 1}),
        ([1, 64, 32], {"num_warps": 4, "num_stages": 2, **AMPERE}),
        ([2, 16, 16], {"num_warps": 4, **AMPERE}),
    ],
    ids=str,
)
def test_attention(device, causal, block_sizes, config):
    q, k, v = (torch.randn(2, 200, 32, device=device).half() for _ in range(3))
    want = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=causal)
    got = run(attention, (q, k, v, causal), block_sizes, **config)
    torch.testing.assert_close(got.float(), want, rtol=2e-3, atol=2e-3)


def test_uneven_programs_are_each_run_once(device):
    q, k, v = (torch.randn(59, 80, 16, device=device).half() for _ in range(3))
    want = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True)
    got = run(attention, (q, k, v, True), [1, 16, 32], num_warps=1, **PERSISTENT)
    torch.testing.assert_close(got.float(), want, rtol=2e-3, atol=2e-3)


def gated_lookup(x, rows, gate, up):
    out = torch.empty([rows.size(0), gate.size(1)], device=x.device)
    for i, j in hl.tile(out.size()):
        opened, lifted = hl.zeros([i, j]), hl.zeros([i, j])
        for k in hl.tile(x.size(1)):
            picked = x[rows[i], k]
            opened = hl.dot(picked, gate[k, j], acc=opened)
            lifted = hl.dot(picked, up[k, j].to(x.dtype), acc=lifted)
        out[i, j] = torch.relu(opened) * lifted
    return out


@pytest.mark.parametrize("way", [{}, {"gpu_tma": 0}, AMPERE], ids=str)
@pytest.mark.parametrize("up_dtype", [torch.float16, torch.int8], ids=str)
def test_gathered_and_converted_operands(device, up_dtype, way):
    x, gate = (small_integers(*s, dtype=torch.float16, device=device) for s in ((50, 168), (168, 80)))
    up, rows = small_integers(168, 80, dtype=up_dtype, device=device), torch.randint(50, (70,), device=device)
    want = torch.relu(x[rows].float() @ gate.float()) * (x[rows].float() @ up.float())
    torch.testing.assert_close(
        run(gated_lookup, (x, rows, gate, up), [64, 64, 32], **way), want, rtol=0, atol=0
    )


def shifted_window(x, out, first):
    for r, c in hl.tile([x.size(0), x.size(1) - 3]):
        out[r, c] = hl.load(x, [r, c], extra_mask=(c.index >= first)[None, :]) + 1


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("static_shapes", [True, False])
def test_vectors_that_a_mask_cuts(device, dtype, static_shapes):
    x = small_integers(3, 1200, dtype=dtype, device=device)
    out, want = torch.full_like(x, 99), x + 1
    want[:, :5], want[:, -3:] = 1, 99
    run(shifted_window, (x, out, 5), [1, 512], static_shapes, num_warps=1)
    torch.testing.assert_close(out, want, rtol=0, atol=0)


def scatter_rows(x, rows, out):
    for r, c in hl.tile([x.size(0), x.size(1) - 3]):
        hl.atomic_add(out, [rows[r], c], x[r, c])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [96, 100, 102])
def test_atomics_add_whole_vectors_up_to_the_mask(device, dtype, width):
    x, rows = small_integers(21, width, dtype=dtype, device=device), torch.randint(5, (21,), device=device)
    out = torch.ones(5, width, dtype=dtype, device=device)
    want = out.index_add(0, rows, F.pad(x[:, :-3], (0, 3)))
    (code,) = _debug.code(
        scatter_rows, (x, rows, out), {"block_sizes": [8, 64], "num_warps": 1}, target="sm_90"
    )
    assert code.cubin
    assert "red.relaxed" in code.source
    run(scatter_rows, (x, rows, out), [8, 64], num_warps=1)
    torch.testing.assert_close(out, want, rtol=0, atol=0)


def row_statistics(x):
    rows, columns = x.size()
    scanned = torch.empty([columns, rows], dtype=torch.float32, device=x.device)
    totals = torch.zeros([columns], device=x.device)
    for r in hl.tile(rows):
        row = x[r, :].float()
        scanned[:, r] = torch.cumsum(row - row.amax(1, keepdim=True), 1).T
        hl.atomic_add(totals, [hl.arange(columns)], row.sum(0))
    return scanned, totals


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize(
    ("block_size", "config"),
    [
        (1, {"num_warps": 1, "num_stages": 3, **PERSISTENT}),
        (1, {"num_warps": 32}),
        (4, {"num_warps": 4, "reduction_loops": [256], "num_stages": 2}),
        (32, {"num_warps": 8}),
        (1, {"num_warps": 2, "gpu_blocks_per_program": 4}),
        (8, {"num_warps": 1, "gpu_blocks_per_program": 2}),
    ],
    ids=str,
)
def test_reductions_scans_and_transposes(device, dtype, block_size, config):
    x = small_integers(140 if config.get("pid_type") else 37, 600, dtype=dtype, device=device)
    scanned, totals = run(row_statistics, (x,), [block_size], **config)
    x = x.float()
    torch.testing.assert_close(scanned, (x - x.amax(1, keepdim=True)).cumsum(1).T, rtol=0, atol=0)
    torch.testing.assert_close(totals, x.sum(0), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("block_sizes", "config", "cause"),
    [
        ([512, 512, 512], {"num_warps": 16}, "shared memory"),
        ([2048, 1024, 16], {"num_warps": 1}, "too large"),
        ([64, 64, 64], {"gpu_cluster": 3}, "gpu_cluster"),
    ],
    ids=str,
)
def test_a_config_that_cannot_run_is_refused_before_anything_is_written(device, block_sizes, config, cause):
    a, out = torch.ones(1024, 1024, device=device).half(), torch.zeros(1024, 1024, device=device)
    with pytest.raises(ferrion.exc.InvalidConfig, match=cause):
        run(product, (a, a, out), block_sizes, **config)
    assert not out.any()


def larger(a, b):
    return torch.maximum(a, b)


def suffix_maxima(x, out):
    for t in hl.tile(16):
        out[:, t] = hl.associative_scan(larger, x[:, t], dim=0, reverse=True)
    return out


def test_a_scan_whose_lanes_are_all_valid(device):
    """On a GPU, ptxas 13.0 miscompiled the shuffles of their flags."""
    x = torch.randn(4, 16, device=device)
    out = run(suffix_maxima, (x, torch.empty(16, 4, device=device).T), [16], static_shapes=False, num_warps=4)
    torch.testing.assert_close(out, x.flip(0).cummax(0).values.flip(0), rtol=0, atol=0)


def positive_fp8(*shape, device):
    return torch.rand(shape, device=device).to(torch.float8_e4m3fn)


def scaled_products(a, b, c, scales, out):
    for i, j in hl.tile(out.size()):
        first, second = hl.zeros([i, j]), hl.zeros([i, j])
        for k in hl.tile(a.size(1)):
            first = hl.dot(a[i, k], b[j, k].T, acc=first)
            if c is not None:
                second = hl.dot(a[i, k], c[j, k].T, acc=second)
                second = hl.dot(a[i, k].half(), b[j, k].T.half(), acc=second)
        out[i, j] = (first + second) * scales[j][None, :]
    return out


@pytest.mark.parametrize(
    ("block_sizes", "several", "config"),
    [
        ([64, 256, 128], False, PERSISTENT),
        ([128, 64, 512], False, {}),
        ([8, 64, 64], False, {"gpu_tma": 0, "dot_precision": "ieee"}),
        ([64, 16, 256], False, {"gpu_blocks_per_program": 2}),
        ([64, 16, 128], True, {}),
        ([16, 16, 128], False, AMPERE),
    ],
    ids=str,
)
def test_long_sums_of_fp8_products_are_promoted(device, block_sizes, several, config):
    a, b, c = (positive_fp8(rows, 2064, device=device) for rows in (20, 72, 72))
    scales, out = torch.rand(72, device=device), torch.empty(20, 72, device=device)
    run(scaled_products, (a, b, c if several else None, scales, out), block_sizes, num_warps=4, **config)
    want = a.double() @ (2 * b.double() + c.double() if several else b.double()).T * scales
    torch.testing.assert_close(out.double(), want, rtol=1e-3, atol=0)


def test_the_simulator_keeps_as_little_of_an_fp8_sum_as_hopper_does():
    a, b = (positive_fp8(rows, 2048, device="cpu") for rows in (64, 8))
    with _debug.engine("sm_90"):
        fast = ferrion.kernel(product, config=ferrion.Config(block_sizes=[64, 8, 128]), fast_math=True)
        lost = 1 - fast(a, b.T, torch.empty(64, 8)) / (a.float() @ b.float().T)
    assert lost.min() > 0.01 and lost.max() < 0.1


def random_options(dice, way):
    choices = {
        "num_warps": [1, 2, 4, 4, 8, 8, 16],
        "num_stages": [1, 2, 3, 4, 6],
        "pid_type": ["flat", "persistent_blocked", "persistent_interleaved"],
        "l2_groupings": [[2], [3], [8]],
        "gpu_cluster": [1, 2],
        "gpu_skew": [0, 1],
        "gpu_ping_pong": [0, 1],
        "gpu_store_buffers": [0, 1, 2, 4],
        "gpu_blocks_per_sm": [1, 2],
        "gpu_blocks_per_program": [1, 1, 2, 4, 6],
    }
    return {key: dice.choice(values) for key, values in choices.items() if dice.random() < 0.6} | way


def random_product(dice, device, length, options):
    dtype = dice.choice([torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.int8])
    sizes = length(), min(length(), 208), length()
    block_sizes = [dice.choice([16, 64, 128]), dice.choice([16, 64, 128, 256]), dice.choice([32, 64, 128])]
    transposed, out_dtype = dice.choice(["", "a", "b", "ab"]), dice.choice([torch.float16, torch.float32])
    check_product(device, sizes, dtype, block_sizes, transposed, out_dtype, **options)


def random_multiply_adds(dice, device, length, options):
    transposed = dice.choice(["", "a", "b", "ab"])
    block_sizes = [dice.choice([4, 16, 32, 64, 128]) for _ in range(3)]
    sizes = [min(length(), 2 * size + 16) for size in (block_sizes[0], block_sizes[2], block_sizes[1])]
    options |= {"dot_precision": "ieee", "num_warps": dice.choice([2, 4, 8])}
    check_product(device, sizes, torch.float32, block_sizes, transposed, torch.float32, **options)


def random_attention(dice, device, length, options):
    shape, causal = (dice.randint(1, 3), length(), dice.choice([16, 40, 64, 128])), dice.random() < 0.5
    q, k, v = (torch.randn(shape, device=device).half() for _ in range(3))
    want = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=causal)
    block_sizes = [1, dice.choice([16, 64, 128]), dice.choice([32, 64, 128])]
    got = run(attention, (q, k, v, causal), block_sizes, **options)
    torch.testing.assert_close(got.double(), want, rtol=2e-3, atol=2e-3)


def random_rows(dice, device, length, options):
    dtype = dice.choice([torch.float32, torch.bfloat16, torch.int8])
    x = small_integers(length() // 4 + 1, length() * 2, dtype=dtype, device=device)
    options |= {"reduction_loops": [dice.choice([None, None, 64, 256])], "l2_groupings": []}
    scanned, totals = run(row_statistics, (x,), [dice.choice([1, 1, 2, 8])], **options)
    x = x.float()
    torch.testing.assert_close(scanned, (x - x.amax(1, keepdim=True)).cumsum(1).T, rtol=0, atol=0)
    torch.testing.assert_close(totals, x.sum(0), rtol=0, atol=0)


SEEDS = int(os.environ.get("FERRION_TEST_SEEDS", "2"))


@pytest.mark.parametrize("way", [{}, AMPERE], ids=["sm_90", "sm_80"])
@pytest.mark.parametrize("check", [random_product, random_multiply_adds, random_attention, random_rows])
@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_configs(device, seed, check, way):
    check_a_random_config(device, check, random.Random(f"{seed} {check.__name__} {way}"), way)


@pytest.mark.parametrize("target", ["sm_75", "sm_86", "sm_89", "sm_100", "sm_120"])
@pytest.mark.parametrize("check", [random_product, random_attention, random_rows])
@pytest.mark.parametrize("seed", range(SEEDS // 2))
def test_random_configs_of_other_gpus(seed, check, target):
    with _debug.engine(target):
        check_a_random_config("cpu", check, random.Random(f"{seed} {check.__name__} {target}"), {})


def check_a_random_config(device, check, dice, way):
    longest = 200 if device == "cpu" else 2500

    def length():
        return dice.randint(1, longest) if dice.random() < 0.3 else dice.randint(1, longest // 16) * 16

    for _ in range(10):
        try:
            options = random_options(dice, way) | {"static_shapes": dice.random() < 0.7}
            return check(dice, device, length, options)
        except ferrion.exc.InvalidConfig:
            continue
    pytest.fail("ten configs in a row were refused")
