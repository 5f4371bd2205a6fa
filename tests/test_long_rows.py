"""`sort`, `topk` and `gather` on rows that no multiprocessor holds."""

import ferrion
import ferrion.language as hl
import pytest
import torch
from ferrion import _debug
from torch.testing import assert_close

VOCABULARY = 151_936


def top(x, k: hl.constexpr, largest: hl.constexpr):
    values, places = x.new_empty(x.size(0), k), x.new_empty(x.size(0), k, dtype=torch.int64)
    for i in hl.tile(x.size(0)):
        values[i, :], places[i, :] = torch.topk(x[i, :], k, dim=1, largest=largest)
    return values, places


def ordered(x):
    values, places = torch.empty_like(x), torch.empty_like(x, dtype=torch.int64)
    for i in hl.tile(x.size(0)):
        values[i, :], places[i, :] = torch.sort(x[i, :], dim=1, descending=True)
    return values, places


def nucleus(logits, share):
    out = logits.new_empty(logits.size(0), dtype=torch.int64)
    for i in hl.tile(logits.size(0)):
        weights, tokens = torch.sort(logits[i, :].softmax(1), dim=1, descending=True)
        out[i] = tokens.gather(1, (weights.cumsum(1) < share).sum(1, keepdim=True)).squeeze(1)
    return out


def with_ties(rows, length, device, dtype=torch.float32):
    x = torch.randint(-500, 500, (rows, length), device=device).to(dtype)
    if dtype.is_floating_point:
        x[0, length // 3], x[0, -1], x[-1, 5] = float("nan"), float("inf"), float("-inf")
    return x


@pytest.mark.parametrize(
    ("length", "k", "static_shapes"), [(1500, 20, True), (17_001, 5, True), (17_001, 50, False)]
)
def test_topk_is_the_start_of_a_stable_sort(engine, device, length, k, static_shapes):
    x = with_ties(2, length, device)
    kernel = ferrion.kernel(top, autotune_effort="none", static_shapes=static_shapes)
    want = [each[:, :k] for each in x.sort(dim=1, descending=True, stable=True)]
    assert_close(kernel(x, k, True), want, equal_nan=True, rtol=0, atol=0)


@pytest.mark.parametrize(("k", "dtype"), [(1, torch.int64), (50, torch.bfloat16), (2000, torch.float32)])
def test_topk_of_a_vocabulary(device, k, dtype):
    x = with_ties(3, VOCABULARY, device, dtype)
    want = [each[:, :k] for each in x.sort(dim=1, stable=True)]
    assert_close(
        ferrion.kernel(top, autotune_effort="none")(x, k, False), want, equal_nan=True, rtol=0, atol=0
    )


@pytest.mark.parametrize("static_shapes", [True, False])
def test_sort_of_a_vocabulary(device, static_shapes):
    x = with_ties(2, VOCABULARY, device)
    kernel = ferrion.kernel(ordered, autotune_effort="none", static_shapes=static_shapes)
    assert_close(kernel(x), x.sort(dim=1, descending=True, stable=True), equal_nan=True, rtol=0, atol=0)


def test_top_p_of_a_vocabulary(device):
    logits = torch.randn(2, VOCABULARY, device=device) * 5
    weights, tokens = logits.softmax(1).sort(dim=1, descending=True)
    want = tokens.gather(1, (weights.cumsum(1) < 0.6).sum(1, keepdim=True))[:, 0]
    assert_close(ferrion.kernel(nucleus, autotune_effort="none")(logits, 0.6), want)


@pytest.mark.parametrize("parts", [1, 3])
def test_a_gather_from_a_long_scan_passes_through_the_workspace(engine, device, parts):
    def shuffled(x, order):
        out = torch.empty_like(x)
        for i in hl.tile(x.size(0)):
            out[i, :] = x[i, :].cumsum(1).gather(1, order[i, :]) + x[i, :].flip(1)
        return out

    x = torch.randint(-9, 9, (2, 17_001), device=device)
    order = torch.randint(17_001, x.shape, device=device)
    kernel = ferrion.kernel(
        shuffled, config={"block_sizes": [1], "loop_parts": parts, "reduction_loops": [2048]}
    )
    assert_close(kernel(x, order), x.cumsum(1).gather(1, order) + x.flip(1))


@pytest.mark.parametrize(("function", "others"), [(top, (50, True)), (nucleus, (0.9,))])
def test_a_vocabulary_fits_a_gpu(function, others):
    args = (torch.empty(8, VOCABULARY, device="meta"), *others)
    (code,) = _debug.code(function, args, target="sm_90", nvrtc=False)
    assert code.shared_bytes < 1 << 17
