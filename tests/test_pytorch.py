"""Kernels among PyTorch's own features: autograd, autocast, the profiler, streams and CUDA graphs."""

import os
import sys

import ferrion
import ferrion.language as hl
import pytest
import torch
from torch.testing import assert_close

needs_gpu = pytest.mark.skipif(os.environ.get("FERRION_TEST_DEVICE", "cpu") == "cpu", reason="needs a GPU")


@ferrion.kernel(autotune_effort="none")
def doubled(x, out=None):
    if out is None:
        out = torch.empty_like(x)
    for tile in hl.tile(x.size(0)):
        out[tile] = x[tile] * 2
    return out


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[3:], torch.Tensor.detach])
def test_autograd_notices_a_write_to_a_saved_tensor(device, view):
    doubled(torch.ones(37, device=device))
    saved = torch.randn(37, device=device, requires_grad=True).exp()
    with torch.no_grad():
        doubled(torch.ones_like(view(saved)), view(saved))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()


@pytest.mark.parametrize("effort", ["none", "quick"])
def test_reading_a_saved_tensor_leaves_autograd_alone(device, effort):
    x = torch.randn(37, device=device, requires_grad=True)
    saved = x.exp()
    ferrion.kernel(doubled.fn, autotune_effort=effort)(saved)
    saved.sum().backward()
    assert_close(x.grad, saved.detach())


def test_a_write_to_a_captured_tensor_counts(device):
    log = torch.zeros(37, device=device)

    @ferrion.kernel(autotune_effort="none")
    def note(x):
        for tile in hl.tile(x.size(0)):
            log[tile] = x[tile]

    note(torch.ones(37, device=device))
    assert log._version > 0


def test_inference_mode(device):
    with torch.inference_mode():
        x, out = torch.randn(37, device=device), torch.empty(37, device=device)
        assert_close(ferrion.kernel(doubled.fn, autotune_effort="quick")(x, out), x * 2)
    assert_close(doubled(x), x * 2)


def test_autocast_reaches_host_code_and_not_device_code(device):
    @ferrion.kernel(autotune_effort="none", dot_precision="ieee")
    def both_products(a, b):
        on_host, on_device = a @ b, a.new_empty(a.size(0), b.size(1))
        for rows in hl.tile(a.size(0)):
            on_device[rows, :] = a[rows, :] @ b[:, :]
        return on_host, on_device

    a, b = torch.randn(37, 16, device=device), torch.randn(16, 16, device=device)
    with torch.autocast(device, torch.bfloat16):
        (on_host, on_device), expected = both_products(a, b), a @ b
    assert_close(on_host, expected)
    assert_close(on_device, a @ b)


def test_the_profiler_shows_the_kernels_name(device):
    x = torch.ones(37, device=device)
    doubled(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        doubled(x)
        doubled(x)
    assert [event.name for event in profile.events()].count("doubled") == 2


def test_an_eager_call_runs_no_python_of_ours(device):
    @ferrion.kernel(autotune_effort="none")
    def copy(x):
        out = torch.empty_like(x)
        for tile in hl.tile(x.size(0)):
            out[tile] = x[tile]
        return out

    x, called = torch.ones(37, device=device), []
    copy(x)
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_name))
    try:
        copy(x)
    finally:
        sys.setprofile(None)
    assert called == ["copy"]


@needs_gpu
def test_a_side_stream_orders_the_launch(device):
    x, side = torch.zeros(1 << 20, device=device), torch.cuda.Stream()
    doubled(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(20_000_000)
        out = doubled(x.fill_(3))
    side.synchronize()
    assert_close(out, torch.full_like(x, 6))


@needs_gpu
def test_a_cuda_graph_replays_the_launch(device):
    x, graph = torch.zeros(1000, device=device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = doubled(x)
    x.normal_()
    graph.replay()
    assert_close(out, x * 2)


@needs_gpu
def test_the_profiler_shows_the_kernels_name_on_the_gpu(device):
    x = doubled(torch.ones(37, device=device))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        doubled(x)
    assert "doubled_kernel" in [event.name for event in profile.events()]


@needs_gpu
def test_a_kernel_is_tuned_and_replayed_in_inductors_cuda_graphs(device, empty_cache):
    tuned = ferrion.kernel(doubled.fn, autotune_effort="quick")
    compiled = torch.compile(lambda x: tuned(x + 1).sin(), fullgraph=True, mode="reduce-overhead")
    for x in torch.randn(4, 1000, device=device):
        assert_close(compiled(x), ((x + 1) * 2).sin())
