"""The scalar builder under the back ends: its divisions are PyTorch's, and each formula is computed once."""

import ferrion
import ferrion.language as hl
import pytest
import torch
from ferrion import _debug


@ferrion.kernel(config=ferrion.Config(block_sizes=[512], num_warps=1))
def divide(x, divisors, natural: hl.constexpr):
    out = torch.empty(4, divisors.size(0), x.size(0), dtype=x.dtype, device=x.device)
    for t in hl.tile(x.size(0)):
        for at in range(divisors.size(0)):
            a, b = x[t], divisors[at]
            a, b = (a.clamp(min=0), b.clamp(min=0)) if natural else (a, b)
            out[0, at, t], out[1, at, t] = a // b, a % b
            out[2, at, t], out[3, at, t] = torch.div(a, b, rounding_mode="trunc"), torch.fmod(a, b)
    return out


def exactly(a, b):
    """Each division by 0 gives 0."""
    truncated = b and abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)
    return (b and a // b, b and a % b, truncated, b and a - truncated * b)


@pytest.mark.parametrize(
    ("dtype", "natural"),
    [
        (torch.int32, False),
        (torch.int32, True),
        (torch.int64, False),
        (torch.int8, False),
        (torch.uint8, False),
    ],
)
def test_divisions_at_the_ends_of_the_range(engine, device, dtype, natural):
    least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    ends = [n for end in (least, least // 2, 0, 7, most // 3, most) for n in range(end - 2, end + 3)]
    divisors = [n for n in ends if least <= n <= most]
    x = divisors + torch.randint(least, most, (70,), dtype=dtype).tolist()
    floor = 0 if natural else least
    want = [[exactly(max(a, floor), max(b, floor)) for a in x] for b in divisors]
    want = [[[(n - least) % (most - least + 1) + least for n in cell] for cell in row] for row in want]
    got = divide(*(torch.tensor(it, dtype=dtype, device=device) for it in (x, divisors)), natural)
    assert got.permute(1, 2, 0).tolist() == want


def test_a_thread_divides_once_for_each_divisor():
    """Written out for each use and each register, these divisions took NVRTC up to a minute."""

    def unravel(out, radices):
        for t in hl.tile(out.size(0)):
            index = t.index
            for radix in radices:
                index = index // radix + index % radix
            out[t] = index

    arguments = torch.empty(1 << 20, device="meta"), (3, 5)
    config = ferrion.Config(block_sizes=[4096], num_warps=4)
    (code,) = _debug.code(unravel, arguments, config, "sm_90", nvrtc=False)
    divisions = [line for line in code.source.splitlines() if " / " in line and "//" not in line]
    assert len(divisions) == 2
    assert not any(line.startswith("    ") for line in divisions), "they stand outside every loop"


def segment_sum(left, left_starts, right, right_starts):
    return torch.where(right_starts != 0, right, left + right), left_starts | right_starts


@ferrion.kernel(config=ferrion.Config(block_sizes=[1], num_warps=1))
def sum_segments(x):
    out = torch.empty_like(x)
    for t in hl.tile(x.size(1)):
        block = x[:, t].reshape(-1).reshape([x.size(0), t])
        out[:, t] = hl.associative_scan(segment_sum, (block, (block > 2).to(torch.int32)), 0, reverse=True)[0]
    return out


def test_a_scan_whose_mask_is_constant(engine, device):
    """ptxas miscompiled the shuffles of such a mask."""
    x = torch.randint(0, 5, (8, 64), device=device).float()
    want = x.clone()
    for row in reversed(range(7)):
        want[row] = torch.where(x[row] > 2, x[row], x[row] + want[row + 1])
    assert torch.equal(sum_segments(x), want)
    assert "__ballot_sync" in _debug.code(sum_segments, (x,), target="sm_90", nvrtc=False)[0].source
