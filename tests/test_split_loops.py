"""A root loop that compiles to two launches and a workspace."""

import ferrion
import ferrion.language as hl
import pytest
import torch
from torch.testing import assert_close

on_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def split(function, block_sizes, parts, **settings):
    return ferrion.kernel(function, config={"block_sizes": block_sizes, "loop_parts": parts}, **settings)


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


def test_a_loop_that_does_not_merge_stays_whole(device):
    def running_total(x):
        out = torch.empty_like(x)
        for i in hl.tile(x.size(0)):
            total = hl.zeros([i])
            for j in hl.grid(x.size(1)):
                total += x[i, j]
                out[i, j] = total
        return out

    x, kernel = torch.randn(5, 21, device=device), split(running_total, [4], 4)
    assert_close(kernel(x), x.cumsum(1))
    assert not is_split(kernel, x)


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
