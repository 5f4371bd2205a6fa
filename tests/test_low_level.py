"""Random numbers, packed formats and inline PTX."""

import os

import ferrion
import ferrion.language as hl
import pytest
import torch
from ferrion import _debug, exc

DEVICE = os.environ.get("FERRION_TEST_DEVICE", "cpu")
kernel = ferrion.kernel(autotune_effort="none")
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], device=DEVICE)


def philox(seed, offset):
    words, key = [offset % 2**32, offset // 2**32 % 2**32, 0, 0], [seed % 2**32, seed // 2**32 % 2**32]
    for _ in range(10):
        (high0, low0), (high2, low2) = (
            divmod(words[0] * 0xD2511F53, 2**32),
            divmod(words[2] * 0xCD9E8D57, 2**32),
        )
        words = [high2 ^ words[1] ^ key[0], low2, high0 ^ words[3] ^ key[1], low0]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return words


def signed_words(seed, offsets):
    return torch.tensor([philox(seed, offset) for offset in offsets], device=DEVICE).int().T


def uniform(words):
    return torch.where(words < 0, -words - 1, words).float() * 4.6566127342e-10


def test_reference_gives_the_published_philox_vector():
    assert philox(0, 0) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@pytest.mark.parametrize("block_sizes", [[2, 8, 4], [8, 16, 16]])
def test_seeded_numbers_follow_positions_not_tiles(engine, block_sizes):
    @ferrion.kernel(config=ferrion.Config(block_sizes=block_sizes))
    def draw(floats, ints, seed):
        for i, outer in hl.tile(floats.size()):
            for j in hl.tile(outer.begin, outer.end):
                floats[i, j] = hl.rand([i, j], seed=seed)
                ints[i, j] = hl.randint([i, j], -3, 100, seed=seed)

    floats, ints = torch.empty(5, 19, device=DEVICE), torch.empty(5, 19, dtype=torch.int64, device=DEVICE)
    for seed in (7, -(2**40) - 1):
        draw(floats, ints, seed)
        words = signed_words(seed, range(95))[0].view(5, 19)
        assert torch.equal(floats, uniform(words))
        assert torch.equal(ints, words.long().abs() % 103 - 3)


def test_four_words_at_wide_offsets(engine):
    @kernel
    def draw(offsets):
        out = torch.empty([4, offsets.size(0)], device=offsets.device)
        for t in hl.tile(offsets.size(0)):
            for word, numbers in enumerate(hl.rand4x(11, offsets[t])):
                out[word, t] = numbers
        return out

    offsets = [0, 5, 2**35 + 1]
    assert torch.equal(draw(torch.tensor(offsets, device=DEVICE)), uniform(signed_words(11, offsets)))


def half_dropped(values):
    return torch.nn.functional.dropout(values, 0.5)


def test_function_passed_in_may_draw():
    @kernel
    def apply(x, function):
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            out[t] = function(x[t])
        return out

    x = torch.ones(1000, device=DEVICE)
    assert torch.equal(apply(x, torch.neg), -x)
    assert apply(x, half_dropped).unique().tolist() == [0, 2]
    assert not torch.equal(apply(x, half_dropped), apply(x, half_dropped))


def test_pytorchs_functions_draw_afresh():
    @kernel
    def draw(x, drop):
        out = torch.empty([5, x.size(0)], device=x.device)
        for t in hl.tile(x.size(0)):
            for row in range(2):
                out[row, t] = torch.randn_like(x[t])
            for row in hl.static_range(2, 4):
                out[row, t] = torch.randn([t])
            out[4, t] = (drop(x[t]) - 1) * (torch.randint(1, [t]) + 1)
        return out

    x = torch.ones(10_000, device=DEVICE)
    torch.manual_seed(1)
    first, second = draw(x, half_dropped), draw(x, half_dropped)
    torch.manual_seed(1)
    assert torch.equal(draw(x, half_dropped), first)
    rows = torch.cat([first, second])
    torch.testing.assert_close(rows.cov(), torch.eye(10, device=DEVICE), rtol=0, atol=0.06)
    assert rows.mean(1).abs().max() < 0.05


def nibbles(packed):
    return FP4[torch.stack([packed & 15, packed >> 4], -1).flatten(-2).long()]


def test_fp4_pairs_and_groups(engine):
    @kernel
    def unpack(packed, wide, groups):
        typed = packed.flatten().view(torch.float4_e2m1fn_x2)
        pairs = torch.empty([typed.size(0), 2], device=packed.device)
        lanes = torch.empty([2, groups.size(0), 16], dtype=torch.float16, device=packed.device)
        for t in hl.tile(typed.size(0)):
            pairs[t, 0], pairs[t, 1] = hl.float4_e2m1fn_x2_to_float32(typed[t])
        for t in hl.tile(groups.size(0)):
            small = hl.load_float4_e2m1fn_x16_to_float16(packed, groups[t], extra_mask=t.index != 1)
            large = hl.load_bfloat16_x16_to_float16(wide, groups[t])
            for lane in hl.static_range(16):
                lanes[0, t, lane], lanes[1, t, lane] = small[lane], large[lane]
        return pairs, lanes

    packed = torch.arange(256, device=DEVICE).to(torch.uint8).view(4, 64)
    wide, groups = torch.randn(512, device=DEVICE).bfloat16(), torch.tensor([31, 2, 9, 0, 17], device=DEVICE)
    pairs, lanes = unpack(packed, wide, groups)
    assert torch.equal(pairs.flatten(), nibbles(packed).flatten())
    assert torch.equal(lanes[0].float(), nibbles(packed).view(32, 16)[groups] * (groups != 2)[:, None])
    assert torch.equal(lanes[1], wide.view(32, 16)[groups].half())


def test_scaled_product(engine):
    @kernel
    def product(a, a_scale, b, b_scale):
        out = torch.empty([a.size(0), b.size(1)], device=a.device)
        for i, j in hl.tile(out.size()):
            out[i, j] = hl.dot_scaled(a[i, :], a_scale[i, :], "e2m1", b[:, j], b_scale[j, :], "e4m3")
        return out

    a = torch.randint(256, (19, 48), dtype=torch.uint8, device=DEVICE)
    b = torch.randn(96, 21, device=DEVICE).to(torch.float8_e4m3fn)
    scales = [torch.randint(124, 130, (n, 3), dtype=torch.uint8, device=DEVICE) for n in (19, 21)]
    a_factor, b_factor = (torch.exp2(scale - 127.0).repeat_interleave(32, 1) for scale in scales)
    want = (nibbles(a) * a_factor).double() @ (b.float() * b_factor.T).double()
    torch.testing.assert_close(product(a, scales[0], b, scales[1]), want.float(), rtol=1e-4, atol=1e-3)


def rotate(x, constraints):
    out = torch.empty_like(x)
    for t in hl.tile(x.size(0)):
        out[t] = hl.inline_asm_elementwise(
            "shf.l.wrap.b32 $0, $1, $1, 8;", constraints, [x[t]], x.dtype, True, 1
        )
    return out


def test_inline_ptx_runs_on_a_gpu_and_is_refused_elsewhere(native):
    x = torch.tensor([0x12345678], dtype=torch.int32, device=DEVICE)
    assert "shf.l.wrap.b32" in _debug.code(kernel(rotate), (x, "=r,r"), target="sm_90")[0].source
    if DEVICE == "cuda":
        assert kernel(rotate)(x, "=r,r").item() == 0x34567812
    else:
        with pytest.raises(exc.Unsupported, match="PTX"):
            kernel(rotate)(x, "=r,r")
    with pytest.raises(exc.InvalidAPIUsage, match="1 output and 1 input"):
        kernel(rotate)(x, "=r")
