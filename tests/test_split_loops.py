"""A root loop that compiles to several launches and a workspace."""

import functools

import ferrion
import ferrion.language as hl
import pytest
import torch
from torch.testing import assert_close

on_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def split(function, block_sizes, parts, whole=None, **settings):
    config = {"block_sizes": block_sizes, "loop_parts": parts, "whole_programs": whole}
    return ferrion.kernel(function, config=config, **settings)


def launches(kernel, *args):
    return ferrion.explain(kernel, args, show="stages").count("After split:")


def is_split(kernel, *args):
    return "bytes of workspace" in ferrion.explain(kernel, args)


def biased_product(a, b, bias):
    out = a.new_empty(a.size(0), b.size(1))
    for i, j in hl.tile(out.size()):
        acc = hl.zeros([i, j]) + bias[j][None, :]
        for k in hl.tile(a.size(1)):
            acc = hl.dot(a[i, k], b[k, j], acc=acc)
        out[i, j] = acc.relu()
    return out


def product_inputs(device, rows=37, depth=203):
    return [torch.randint(-2, 3, shape, device=device).half() for shape in ([rows, depth], [depth, 24], [24])]


def decode(q, k, v, bias, lengths):
    out, top_of = torch.empty_like(q), q.new_empty(q.shape[:2])
    for b in hl.grid(q.size(0)):
        top, norm = hl.full([q.size(1)], float("-inf")), hl.full([q.size(1)], 1.0)
        acc = hl.zeros([q.size(1), q.size(2)])
        for t in hl.tile(lengths[b]):
            scores = q[b, :, :] @ k[b, t, :].T + bias[b, t][None, :]
            higher = torch.maximum(top, scores.amax(1))
            weights, shrink = torch.exp(scores - higher[:, None]), torch.exp(top - higher)
            norm = norm * shrink + weights.sum(1)
            acc = acc * shrink[:, None] + weights @ v[b, t, :]
            top = higher
        out[b, :, :] = acc / norm[:, None]
        top_of[b, :] = top
    return out, top_of


@pytest.mark.parametrize("parts", [3, 40])
def test_a_sum_counts_its_start_once(engine, device, parts):
    kernel = split(biased_product, [16, 16, 16], parts, static_shapes=False)
    for a, b, bias in product_inputs(device), product_inputs(device, rows=5, depth=171):
        assert_close(kernel(a, b, bias), (a.float() @ b.float() + bias).relu().half(), rtol=0, atol=0)
    assert is_split(kernel, a, b, bias)


def test_extrema_and_counts(engine, device):
    def statistics(x):
        out = x.new_empty(3, x.size(0))
        for i in hl.tile(x.size(0)):
            least, most, positive = hl.full([i], 0.5), hl.full([i], -9.0), hl.zeros([i], dtype=torch.int64)
            for j in hl.tile(3, x.size(1)):
                least, most = torch.minimum(least, x[i, j].amin(1)), torch.maximum(most, x[i, j].amax(1))
                positive += (x[i, j] > 0).sum(1)
            out[0, i], out[1, i], out[2, i] = least, most, positive
        return out

    x, kernel = torch.randn(5, 301, device=device), split(statistics, [4, 32], 4)
    assert_close(kernel(x), torch.stack([x[:, 3:].amin(1), x[:, 3:].amax(1), (x[:, 3:] > 0).sum(1)]))
    assert is_split(kernel, x)


def test_online_softmax_with_masked_and_empty_ranges(engine, device):
    q, (k, v) = torch.randn(4, 3, 16, device=device), torch.randn(2, 4, 150, 16, device=device)
    bias, lengths = torch.zeros(4, 150, device=device), torch.tensor([150, 150, 20, 0], device=device)
    bias[0, 20:130], bias[1] = float("-inf"), torch.finfo().min
    kernel = split(decode, [16], 4, dot_precision="ieee")
    out, top = kernel(q, k, v, bias, lengths)
    for b, length in enumerate(lengths.tolist()[:3]):
        scores = q[b] @ k[b, :length].T + bias[b, :length]
        assert_close((out[b], top[b]), (scores.softmax(1) @ v[b, :length], scores.amax(1)))
    assert out[3].eq(0).all() and top[3].isneginf().all()
    assert is_split(kernel, q, k, v, bias, lengths)


def test_a_guarded_softmax_keeps_its_infinite_peak(engine, device):
    def log_sum_exp(x):
        out = x.new_empty(2, x.size(0))
        for i in hl.tile(x.size(0)):
            peak, total = hl.full([i], float("-inf")), hl.zeros([i])
            for j in hl.tile(x.size(1)):
                higher = torch.maximum(peak, x[i, j].amax(1))
                base = torch.where(higher == float("-inf"), 0, higher)
                total = total * torch.exp(peak - base) + torch.exp(x[i, j] - base[:, None]).sum(1)
                peak = higher
            out[0, i], out[1, i] = peak, peak + total.log()
        return out

    x, kernel = torch.randn(3, 150, device=device), split(log_sum_exp, [4, 16], 4)
    x[0], x[1, :100] = float("-inf"), float("-inf")
    assert_close(kernel(x), torch.stack([x.amax(1), x.logsumexp(1)]))
    assert launches(kernel, x) == 2


@pytest.mark.parametrize("last", [False, True])
def test_the_position_of_a_maximum_keeps_its_rule_for_ties(engine, device, last):
    def position(x, last: hl.constexpr):
        out = x.new_empty(x.size(0), dtype=torch.int32)
        for i in hl.tile(x.size(0)):
            best, at = hl.full([i], float("-inf")), hl.full([i], -1, dtype=torch.int32)
            for j in hl.grid(x.size(1)):
                value = x[i, j]
                at = torch.where(value >= best if last else value > best, j, at)
                best = torch.maximum(best, value)
            out[i] = at
        return out

    x, kernel = torch.randint(0, 4, (5, 21), device=device).float(), split(position, [4], 8)
    assert_close(kernel(x, last), (20 - x.flip(1).argmax(1) if last else x.argmax(1)).int())
    assert launches(kernel, x, last) == 2


def test_a_scan_runs_again_from_the_totals(engine, device):
    def running_total(x):
        for i in hl.tile(x.size(0)):
            total = hl.full([i], 2.0)
            for j in hl.tile(x.size(1)):
                part = x[i, j]
                x[i, j] = part.cumsum(1) + total[:, None]
                total += part.sum(1)
        return x

    x, kernel = torch.randn(5, 211, device=device), split(running_total, [4, 16], 4)
    assert_close(kernel(x.clone()), x.cumsum(1) + 2)
    assert launches(kernel, x) == 2


def test_a_recurrence_that_runs_backwards_and_is_reset(engine, device):
    def returns(rewards, ends):
        out, first = torch.empty_like(rewards), rewards.new_empty(rewards.size(1))
        for i in hl.tile(rewards.size(1)):
            value = hl.full([i], 1.0)
            for t in range(rewards.size(0) - 1, -1, -1):
                value = torch.where(ends[t, i], 0, value * 0.9) + rewards[t, i]
                out[t, i] = value
            first[i] = value
        return out, first

    rewards, ends = torch.randn(43, 6, device=device), torch.rand(43, 6, device=device) < 0.05
    rewards[40, :2], ends[:, 0], ends[20, 1] = float("nan"), False, True
    want, value = torch.empty_like(rewards), 1.0
    for t in reversed(range(43)):
        want[t] = value = torch.where(ends[t], 0, value * 0.9) + rewards[t]
    kernel = split(returns, [8], 5, static_shapes=False)
    assert_close(kernel(rewards, ends), (want, want[0]), equal_nan=True)
    assert launches(kernel, rewards, ends) == 3


def recurrence(x):
    return hl.associative_scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (x * 0 + 0.5, x), dim=1)[1]


def halving(x):
    steps = torch.arange(x.size(1), device=x.device)
    return x @ (0.5 ** (steps - steps[:, None]).clamp(min=0)).triu()


@pytest.mark.parametrize(
    ("formula", "reference", "count"),
    [
        (lambda x: x * 2, None, 1),
        (lambda x: x.softmax(1), None, 3),
        (lambda x: x.cumsum(1), None, 2),
        (lambda x: x - x.argmax(1, keepdim=True), None, 3),
        (lambda x: hl.cumsum(x, 1, reverse=True), lambda x: x.flip(1).cumsum(1).flip(1), 2),
        (recurrence, halving, 2),
    ],
)
@pytest.mark.parametrize("static_shapes", [True, False])
def test_a_long_slice(engine, device, formula, reference, count, static_shapes):
    def rows(x, formula):
        out = torch.empty_like(x)
        for i in hl.tile(x.size(0)):
            out[i, :] = formula(x[i, :])
        return out

    x, kernel = torch.randn(3, 203, device=device), split(rows, [2], 3, static_shapes=static_shapes)
    assert_close(kernel(x, formula), (reference or formula)(x))
    assert launches(kernel, x, formula) == count


def test_only_the_last_programs_are_split_and_their_merge_is_dealt_out(engine, device):
    a, b, bias = product_inputs(device, rows=300, depth=130)
    b, bias = b.repeat(1, 3), bias.repeat(3)
    kernel = split(biased_product, [128, 64, 32], 3, whole=5)
    assert_close(kernel(a, b, bias), (a.float() @ b.float() + bias).relu().half(), rtol=0, atol=0)
    assert launches(kernel, a, b, bias) == 2


def test_turns_that_meet_in_memory_stay_in_order(device):
    def smear(x):
        for i in hl.tile(x.size(0)):
            for j in hl.grid(1, x.size(1)):
                x[i, j] += x[i, j - 1]
        return x

    x, kernel = torch.randn(5, 21, device=device), split(smear, [4], 4)
    assert_close(kernel(x.clone()), x.cumsum(1))
    assert not launches(kernel, x)


def test_a_loop_that_does_not_merge_stays_whole(device):
    def bounded(x):
        out = x.new_empty(x.size(0))
        for i in hl.tile(x.size(0)):
            total = hl.zeros([i])
            for j in hl.grid(x.size(1)):
                total = (total + x[i, j]).relu()
            out[i] = total
        return out

    x, kernel = torch.randn(5, 21, device=device), split(bounded, [4], 4)
    assert_close(kernel(x), functools.reduce(lambda total, each: (total + each).relu(), x.T, 0))
    assert not launches(kernel, x)


@on_gpu
def test_streams_and_graphs_each_have_their_own_workspace():
    kernel, streams = split(biased_product, [16, 16, 16], 8), [torch.cuda.Stream() for _ in range(4)]
    inputs = [product_inputs("cuda", depth=4001) for _ in streams]
    wanted = [(a.float() @ b.float() + bias).relu().half() for a, b, bias in inputs]
    kernel(*inputs[0])
    graphs, captured = [torch.cuda.CUDAGraph() for _ in streams], []
    for graph, args in zip(graphs, inputs, strict=True):
        with torch.cuda.graph(graph):
            captured.append(kernel(*args))
    torch.cuda.synchronize()
    results = []
    for _ in range(50):
        for stream, graph, args in zip(streams, graphs, inputs, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
                results.append(kernel(*args))
    torch.cuda.synchronize()
    assert_close([*captured, *results], wanted * 51, rtol=0, atol=0)
