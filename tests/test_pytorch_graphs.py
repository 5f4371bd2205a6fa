"""Kernels under `torch.compile` and `torch.export`. Each test's kernels are first called inside the graph."""

import contextlib
import dataclasses
import functools
import importlib
import io
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import ferrion
import ferrion.language as hl
import pytest
import torch
from ferrion import exc
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

kernel = ferrion.kernel(autotune_effort="none", static_shapes=False)
whole = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


@kernel
def row_sums(x, scale=1.0, shift=0):
    out = x.new_empty(x.size(0))
    for rows in hl.tile(x.size(0)):
        out[rows] = x[rows, :].sum(1) * scale + shift
    return out


@kernel
def accumulate(total, x):
    before = torch.empty_like(total)
    flat, flat_before = total.view(-1), before.view(-1)
    for tile in hl.tile(flat.size(0)):
        flat_before[tile] = flat[tile]
        flat[tile] += x[tile]
    return total, before


@kernel
def apply(x, function):
    out = torch.empty_like(x)
    for tile in hl.tile(x.size(0)):
        out[tile] = function(x[tile], tile)
    return out


def test_one_graph_serves_every_size(device):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = whole(lambda x: row_sums(x.sin(), 0.5, shift=x.size(0)).cos(), backend=counter, dynamic=True)
    for rows in (37, 70, 5):
        x = torch.randn(rows, 19, device=device)
        assert_close(compiled(x), (x.sin().sum(1) * 0.5 + rows).cos())
    assert counter.frame_count == 1


def test_a_changing_float_is_never_stale(device):
    compiled, x = whole(lambda x, scale: row_sums(x, scale)), torch.randn(37, 19, device=device)
    for scale in (0.5, 2.0, -3.0):
        assert_close(compiled(x, scale), x.sum(1) * scale)


def test_writes_are_ordered_with_the_rest_of_the_graph(device):
    def step(total, x):
        early = total * 2
        same, before = accumulate(total, x)
        same.add_(1)
        return early, before, total * 3

    total, x = torch.randn(5, 7, device=device), torch.randn(35, device=device)
    old = total.clone()
    new = old + x.view(5, 7) + 1
    assert_close(whole(step)(total, x), (old * 2, old, new * 3))
    assert_close(total, new)


def test_host_writes_count_and_parameters_can_be_updated(device):
    @kernel
    def descend(weight, grad):
        for tile in hl.tile(weight.size(0)):
            weight[tile] -= grad[tile]
        grad.zero_()

    weight, grad = torch.nn.Parameter(torch.randn(37, device=device)), torch.randn(37, device=device)
    expected = weight.detach() - grad
    assert whole(lambda: (descend(weight, grad), grad.sum())[1])() == 0
    assert_close(weight.detach(), expected)


def test_results_that_share_memory(device):
    @kernel
    def halves(x):
        out = x.new_empty(2, x.size(0))
        for tile in hl.tile(x.size(0)):
            out[0, tile], out[1, tile] = x[tile] + 1, x[tile] + 2
        return [out[0], out[1]], x.view(5, -1), x.size(0), None

    def use(x):
        (one, two), view, count, nothing = halves(x)
        view.zero_()
        return one, two * count, nothing

    for count in (35, 40):
        x = torch.randn(count, device=device)
        expected = (x + 1, (x + 2) * count, None)
        assert_close(whole(use)(x), expected)
        assert not x.any()


class Pair(NamedTuple):
    first: torch.Tensor
    second: torch.Tensor


@dataclasses.dataclass(frozen=True)
class Options:
    scale: float
    table: dict


def test_containers_and_constants(device):
    @kernel
    def mix(pair, options, dtype, mode, count):
        out = torch.empty_like(pair.first, dtype=dtype)
        for tile in hl.tile(out.size(0)):
            value = pair.first[tile] * options.scale + options.table["bias"][tile]
            for _ in hl.static_range(count):
                value = value + pair.second[tile] if mode == "add" else value
            out[tile] = value
        return out

    a, b, c = torch.randn(3, 37, device=device)
    compiled = whole(
        lambda: mix(Pair(a, b), Options(2.0, {"bias": c}), torch.float64, "add", hl.constexpr(2))
    )
    assert_close(compiled(), (a * 2 + c + b + b).double())


def add_bias(bias, value, tile):
    return value + bias[tile]


def adding(bias):
    return lambda value, tile: value + bias[tile]


def test_functions_as_arguments(device):
    x = torch.randn(37, device=device)
    assert_close(whole(lambda: apply(x, lambda value, _: value.relu()))(), x.relu())
    assert_close(whole(lambda: apply(x, functools.partial(add_bias, x.sin())))(), x + x.sin())
    compiled = whole(lambda function: apply(x, function))
    for bias in torch.randn(2, 37, device=device):
        assert_close(compiled(adding(bias)), x + bias)


def test_a_closure_made_in_the_graph_stays_right(device):
    def biased(x):
        bias = x.sin()
        once = apply(x, lambda value, tile: torch.relu(value + bias[tile]))
        return apply(once, lambda value, tile, other=x, *, scale=2: value + other[tile] * scale)

    compiled = whole(biased, fullgraph=torch.__version__ >= "2.16")
    for x in torch.randn(2, 37, device=device):
        assert_close(compiled(x), (x + x.sin()).relu() + x * 2)


def test_sizes_that_the_config_or_the_data_decide(device):
    @ferrion.kernel(config={"block_sizes": [8]})
    def partial_sums(x):
        size = hl.register_block_size(x.size(0))
        out = x.new_empty(ferrion.cdiv(x.size(0), size), 3)
        for tile in hl.tile(x.size(0), block_size=size):
            out[tile.id, :] = x[tile, :].sum(0)
        return out

    @kernel
    def head(x, count):
        out = x.new_empty(count.item(), 3)
        for tile in hl.tile(out.size(0)):
            out[tile, :] = x[tile, :]
        return out

    x = torch.randn(37, 3, device=device)
    compiled = whole(lambda x, count: (partial_sums(x).mean(0), head(x, count).sum(0)))
    for count in (9, 20):
        assert_close(compiled(x, torch.tensor(count, device=device)), (x.sum(0) / 5, x[:count].sum(0)))


def test_random_calls_stay_apart(device):
    @kernel
    def noise(x):
        out = torch.empty_like(x)
        for tile in hl.tile(x.size(0)):
            out[tile] = torch.rand_like(x[tile])
        return out

    x = torch.ones(37, device=device, requires_grad=True)
    compiled = whole(lambda x: (noise(x) - noise(x)) * x, backend="aot_eager_decomp_partition")
    assert compiled(x).all()


def test_autocast_and_inference_mode(device):
    @kernel
    def product_plus_one(a, b):
        out = a @ b
        for rows in hl.tile(out.size(0)):
            out[rows, :] += 1
        return out

    a, b = torch.randn(37, 16, device=device), torch.randn(16, 8, device=device)
    compiled = whole(lambda a, b: product_plus_one(a, b) * 2)
    with torch.autocast(device, torch.bfloat16):
        assert_close(compiled(a, b), (a @ b + 1) * 2)
    with torch.inference_mode():
        assert_close(compiled(a, b), (a @ b + 1) * 2)
        total = torch.zeros(37, 16, device=device)
        whole(lambda total, a: accumulate(total, a.flatten()))(total, a)
        assert_close(total, a)


def test_what_a_graph_would_get_wrong_is_refused(device):
    table = torch.zeros(37, device=device)

    @kernel
    def look_up(x):
        for tile in hl.tile(x.size(0)):
            x[tile] = table[tile]

    with pytest.raises(RuntimeError, match="captures the tensor `table`"):
        whole(lambda x: look_up(x))(torch.ones(37, device=device))


def test_a_gradient_through_host_code_alone(device):
    @kernel
    def plus_on_host(x):
        out = torch.empty_like(x)
        for tile in hl.tile(x.size(0)):
            out[tile] = 1
        return out + x

    x, given = torch.ones(37, device=device, requires_grad=True), torch.randn(37, device=device)
    result = whole(lambda x: plus_on_host(x))(x)
    assert_close((result, *torch.autograd.grad(result, x, given)), (x + 1, given))


class Model(torch.nn.Module):
    def forward(self, total, x):
        return accumulate(total, row_sums(x, 2.0))[1] + total


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_size(device, strict):
    rows = {0: torch.export.Dim("rows", min=2)}
    example = (torch.zeros(37, device=device), torch.ones(37, 19, device=device))
    program = torch.export.export(Model(), example, dynamic_shapes=(rows, rows), strict=strict)
    assert not example[0].any()
    file = io.BytesIO()
    torch.export.save(program, file)
    for each in (torch.export.load(file), program.run_decompositions()):
        total, x = torch.randn(50, device=device), torch.randn(50, 19, device=device)
        before, after = total.clone(), total + x.sum(1) * 2
        assert_close((each.module()(total, x), total), (before + after, after))


def test_another_process_runs_a_saved_program(device, tmp_path):
    example = (torch.zeros(37, device=device), torch.ones(37, 19, device=device))
    torch.export.save(torch.export.export(Model(), example), tmp_path / "model.pt2")
    script = f"""
import sys, ferrion, torch
assert "torch._dynamo" not in sys.modules
model = torch.export.load("model.pt2").module()
args = torch.zeros(37, device="{device}"), torch.ones(37, 19, device="{device}")
try:
    model(*args)
except ferrion.exc.InvalidAPIUsage as error:
    print(error.remedy)
sys.path.append({str(Path(__file__).parent)!r})
import {__name__}
print(model(*args).unique().item())
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines() == [f"Import `{__name__}` first.", "38.0"], done.stderr


def test_export_reports_a_kernels_own_error(device):
    class Wrong(torch.nn.Module):
        def forward(self, x):
            return apply(x, lambda value, _: value[:, :, :])

    with pytest.raises(exc.RankMismatch):
        torch.export.export(Wrong(), (torch.ones(37, device=device),))


def test_a_program_that_the_first_release_saved(monkeypatch):
    folder = Path(__file__).with_name("saved_programs")
    monkeypatch.syspath_prepend(folder)
    importlib.import_module("saved_kernels")
    program = torch.export.load(folder / "format1.pt2")
    for each in (program, program.run_decompositions()):
        total, x = torch.randn(50), torch.randn(50, 19)
        before, after = total.clone(), total + x.sum(1) * 2
        assert_close((each.module()(total, x), total), (before + after, after))


@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_tensors_without_memory_give_the_results_shapes(device, kind):
    @ferrion.kernel(config={"block_sizes": [8]})
    def partial_sums(x):
        size = hl.register_block_size(x.size(0))
        out = torch.empty(ferrion.cdiv(x.size(0), size), 3, dtype=torch.float64)
        for tile in hl.tile(x.size(0), block_size=size):
            out[tile.id, :] = x[tile, :].sum(0)
        return out, row_sums(x)

    with FakeTensorMode() if kind == "fake" else contextlib.nullcontext():
        x = torch.empty(37, 3, device=device if kind == "fake" else "meta")
    out, sums = partial_sums(x)
    assert (out.shape, out.dtype, out.device, type(out)) == ((5, 3), torch.float64, x.device, type(x))
    assert sums.shape == (37,)
