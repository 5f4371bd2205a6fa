"""A product that is meant to cancel is rounded first, as in eager PyTorch, in any spelling."""

import math

import ferrion
import ferrion.language as hl
import pytest
import torch
from ferrion import _debug
from support import DEVICE, check

LOG2_E = 1 / math.log(2)
GAIN = 3.3e5


def by_hand(shifted):
    weights = torch.exp(shifted)
    return weights / weights.sum(-1, keepdim=True)


def peak(x):
    return x.amax(-1, keepdim=True)


def biased_apart(x, gain):
    scaled = x * gain
    return by_hand(scaled + x - (peak(x) * gain + peak(x)))


SOFTMAXES = {
    "softmax": lambda x, gain: torch.softmax(x * gain, -1),
    "log_softmax": lambda x, gain: torch.log_softmax(x * gain, -1).exp(),
    "by_hand": lambda x, gain: by_hand(x * gain - peak(x * gain)),
    "maximum_first": lambda x, gain: by_hand(x * gain - peak(x) * gain),
    "temperature": lambda x, gain: by_hand(x / (1 / GAIN) - peak(x) / (1 / GAIN)),
    "added_negation": lambda x, gain: by_hand(x * gain + (-peak(x)) * gain),
    "least_of_negations": lambda x, gain: by_hand(x * gain + (-x).amin(-1, keepdim=True) * gain),
    "negated_difference": lambda x, gain: by_hand(-(peak(x) * gain - x * gain)),
    "biased": lambda x, gain: torch.softmax(x * gain + x, -1),
    "biased_apart": biased_apart,
}


@ferrion.kernel(autotune_effort="none")
def by_rows(x, other, function, dtype: hl.constexpr):
    out = torch.empty_like(x, dtype=dtype)
    for t in hl.tile(x.size(0)):
        out[t, :] = function(x[t, :], other).to(dtype)
    return out


@pytest.mark.parametrize("spelling", SOFTMAXES)
def test_scaled_softmax_of_huge_scores(engine, spelling):
    scores = torch.randn(9, 21).to(DEVICE) * 1e5
    # A narrow result allows the approximate division, which is a product too.
    dtype = torch.bfloat16 if spelling == "temperature" else torch.float32
    check(by_rows(scores, GAIN, SOFTMAXES[spelling], dtype), torch.softmax(scores * GAIN, -1))


@pytest.mark.parametrize("base", [2, math.e])
def test_online_softmax_of_huge_scores(engine, base):
    @ferrion.kernel(config=ferrion.Config(block_sizes=[16, 16]))
    def attend(scores, values, gain, power):
        out = torch.empty_like(scores[:, 0], dtype=torch.bfloat16)
        for i in hl.tile(scores.size(0)):
            top, total, acc = hl.full([i], -math.inf), hl.zeros([i]), hl.zeros([i])
            for j in hl.tile(scores.size(1)):
                s = scores[i, j]
                higher = torch.maximum(top, s.amax(1) * gain)
                p, decay = power(s * gain - higher[:, None]), power(top - higher)
                total = total * decay + p.sum(1)
                acc = acc * decay + (p * values[j][None, :]).sum(1)
                top = higher
            out[i] = (acc / total).to(out.dtype)
        return out

    scores, values = torch.randn(9, 37).to(DEVICE) * 1e5, torch.arange(37.0).to(DEVICE)
    got = attend(scores, values, GAIN * LOG2_E, torch.exp2 if base == 2 else torch.exp)
    check(got, scores.argmax(1))


@ferrion.kernel(config=ferrion.Config(block_sizes=[64, 32]))
def attention(q, k, v, scale, keeps_raw_peak: hl.constexpr):
    out = torch.empty_like(q)
    for i in hl.tile(q.size(0)):
        top, total, acc = hl.full([i], -math.inf), hl.zeros([i]), hl.zeros([i, 16])
        for j in hl.tile(k.size(0)):
            s = hl.dot(q[i, :], k[j, :].T, out_dtype=torch.float32)
            s = torch.where(i.index[:, None] >= j.index[None, :], s, -math.inf)
            if keeps_raw_peak:
                higher = torch.maximum(top, s.amax(1))
                p, decay = torch.exp2(s * scale - higher[:, None] * scale), torch.exp2((top - higher) * scale)
            else:
                higher = torch.maximum(top, s.amax(1) * scale)
                p, decay = torch.exp2(s * scale - higher[:, None]), torch.exp2(top - higher)
            total = total * decay + p.sum(1)
            acc = hl.dot(p.to(v.dtype), v[j, :], acc=acc * decay[:, None])
            top = higher
        out[i, :] = (acc / total[:, None]).to(out.dtype)
    return out


@pytest.mark.parametrize("keeps_raw_peak", [False, True])
def test_attention_at_any_scale(engine, keeps_raw_peak):
    """The scores are whole numbers, so that each dot is exact and some are tied."""
    q, k, v = torch.randint(-4, 5, (3, 75, 16)).to(DEVICE, torch.float16)
    scores = (q.double() @ k.double().T).masked_fill(torch.ones(75, 75, device=DEVICE).triu(1) > 0, -math.inf)
    for scale in (0.3, 3.3e5, 1.7e6, 7.1e7, 3.3e9, 1.1e30):
        want = torch.softmax(scores * scale / LOG2_E, -1) @ v.double()
        torch.testing.assert_close(attention(q, k, v, scale, keeps_raw_peak), want.half(), atol=1e-2, rtol=0)


@pytest.mark.parametrize("keeps_raw_peak", [False, True])
def test_attention_takes_one_instruction_to_shift_a_score(keeps_raw_peak):
    x = torch.empty(256, 16, dtype=torch.float16)
    (code,) = _debug.code(attention, (x, x, x, 0.3, keeps_raw_peak), target="sm_90", nvrtc=False)
    assert any("fmaf(" in line and " == " in line for line in code.source.splitlines())


CANCELLATIONS = {
    "same_product": lambda x, y: x * y - y * x,
    "opposite_products": lambda x, y: x * y + (-x) * y,
    "root": lambda x, y: torch.sqrt(x * x - (x * x).amin(-1, keepdim=True)) == 0,
    "comparison": lambda x, y: x * y + (-x).amin(-1, keepdim=True) * y >= 0,
}


@pytest.mark.parametrize("name", CANCELLATIONS)
def test_products_cancel_exactly(engine, name):
    x = torch.randn(9, 21).to(DEVICE)
    check(by_rows(x, 0.7, CANCELLATIONS[name], torch.float32), CANCELLATIONS[name](x, 0.7))


def test_sums_that_cannot_mean_to_cancel_stay_fused():
    def function(x, y):
        return torch.nn.functional.gelu(x * y + x, approximate="tanh")

    (code,) = _debug.code(
        by_rows, (torch.empty(9, 21), 0.7, function, torch.bfloat16), target="sm_90", nvrtc=False
    )
    assert code.source.count("fmaf(") == 2


@pytest.mark.parametrize(
    ("function", "is_approximate"),
    [
        (lambda x, _: torch.softmax(x, -1), True),
        (lambda x, _: x.logsumexp(-1, keepdim=True) + torch.sigmoid(x), True),
        (lambda x, _: torch.softmax(x, -1).log(), False),
        (lambda x, _: by_hand(x), False),
    ],
)
def test_an_exponential_keeps_subnormals_that_come_back_into_range(function, is_approximate):
    arguments = torch.empty(9, 21), 0, function, torch.bfloat16
    (code,) = _debug.code(by_rows, arguments, target="sm_90", nvrtc=False)
    assert ("fast_exp(" in code.source, "expf(" in code.source) == (is_approximate, not is_approximate)
