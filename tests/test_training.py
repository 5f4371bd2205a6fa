"""Training with derived kernels: graphs, autocast, determinism, tuning, and the user's own rules."""

import functools
import logging
import os
import subprocess
import sys

import ferrion
import ferrion.language as hl
import pytest
import torch
import torch.nn.functional as F
from ferrion import exc
from ferrion._autograd import without_launches
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

DEVICE = os.environ.get("FERRION_TEST_DEVICE", "cpu")
kernel = ferrion.kernel(autotune_effort="none", static_shapes=False)
whole = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
on_a_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape, device=DEVICE, dtype=dtype, requires_grad=True) for shape in shapes]


def outcome(function, inputs):
    result = function(*inputs)
    weights = torch.arange(result.numel(), device=DEVICE).view(result.shape).cos().to(result)
    return result, torch.autograd.grad(result, inputs, weights)


def agree(function, reference, *shapes):
    inputs = leaves(*shapes)
    torch.testing.assert_close(outcome(function, inputs), outcome(reference, inputs), rtol=1e-4, atol=1e-4)


def launches(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        work()
    return [event.name for event in profile.events()]


@kernel
def attention(q, k, v):
    shape, width = q.shape, hl.specialize(q.size(-1))
    q, k, v = (each.reshape(-1, shape[-2], width) for each in (q, k, v))
    out = torch.empty_like(q)
    for head, rows in hl.tile(q.shape[:2], block_size=[1, None]):
        peak, total, mixed = hl.full([rows], -torch.inf), hl.zeros([rows]), hl.zeros([rows, width])
        for keys in hl.tile(k.size(1)):
            scores = hl.dot(q[head.begin, rows, :], k[head.begin, keys, :].T) * width**-0.5
            higher = torch.maximum(peak, scores.amax(1))
            shares, decay = (scores - higher[:, None]).exp(), (peak - higher).exp()
            peak, total = higher, total * decay + shares.sum(1)
            mixed = hl.dot(shares.to(v.dtype), v[head.begin, keys, :], acc=mixed * decay[:, None])
        out[head.begin, rows, :] = mixed / total[:, None]
    return out.view(shape)


@kernel
def mapped(x, function):
    out = torch.empty_like(x)
    for t in hl.tile(x.size(0)):
        out[t] = function(x[t])
    return out


@kernel
def square_in_place(x):
    for t in hl.tile(x.size(0)):
        x[t] = x[t] * x[t]
    return x


def attend(x, attention=attention):
    return attention(x.sin(), x * 2, x).tanh()


plain_attend = functools.partial(attend, attention=F.scaled_dot_product_attention)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_graph_keeps_the_residuals_and_runs_the_forward_once(backend):
    compiled = whole(attend, backend=backend, dynamic=True)
    agree(compiled, plain_attend, (2, 3, 37, 16))
    with torch.compiler.set_stance("fail_on_recompile"):
        agree(compiled, plain_attend, (2, 3, 50, 16))
    inputs = leaves((2, 3, 50, 16))
    ours = [
        [name for name in launches(lambda f=f: outcome(f, inputs)) if name.startswith("attention")]
        for f in (compiled, attend)
    ]
    assert ours[0] == ours[1] != []


@pytest.mark.parametrize(
    "after", [torch.mean, lambda out: out * out, lambda out: out[out.argsort()], torch.clone]
)
def test_host_code_after_the_loop_in_a_graph(after):
    @kernel
    def hosted(x, after):
        scaled, out = x.exp(), torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            out[t] = scaled[t].sin()
        return after(out)

    agree(whole(lambda x: hosted(x, after)), lambda x: after(x.exp().sin()), 37)


def test_a_size_that_the_config_decides_in_a_graph():
    @kernel
    def total(x):
        size = hl.register_block_size(x.size(0))
        parts = x.new_empty(ferrion.cdiv(x.size(0), size))
        for t in hl.tile(x.size(0), block_size=size):
            parts[t.id] = x[t].square().sum()
        return parts.sum().sqrt()

    agree(whole(lambda x: total(x)), torch.norm, 100)


def test_a_graph_differentiates_a_write_to_an_argument():
    def use(x, square):
        base = x.exp() + x
        square(base[1])
        return base

    agree(
        whole(lambda x: use(x, square_in_place)),
        lambda x: use(x, lambda it: it.copy_(it.clone() ** 2)),
        (2, 9),
    )
    agree(lambda x: (whole(lambda y: square_in_place(y)[:0])(y := x * 2), y)[1], lambda x: 4 * x * x, 9)


def test_a_graph_drops_the_same_elements_in_both_passes():
    dropped = whole(lambda x: mapped(x, drop) * 3)
    (x,) = leaves(100)
    result = dropped(x)
    state = torch.get_rng_state()
    torch.testing.assert_close(torch.autograd.grad(result.sum(), x)[0], (result != 0) * 3.0)
    assert torch.equal(state, torch.get_rng_state()) and 20 < (result == 0).sum() < 80


def test_each_call_keeps_its_own_random_numbers():
    (x,) = leaves(100)
    first, second = mapped(x, drop), mapped(x, drop)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], (first != 0).float())
    assert not torch.equal(first, second)


def test_the_eager_mode_has_gradients():
    eager = ferrion.kernel(attention.fn, ref_mode=ferrion.RefMode.EAGER)
    agree(functools.partial(attend, attention=eager), plain_attend, (1, 9, 16))


def drop(v):
    return torch.where(torch.rand_like(v) < 0.5, v, 0)


def nudge(v):
    return (v.view(torch.int32) + 1).view(torch.float32)


def test_a_graph_refuses_only_a_gradient_that_reaches_what_has_none():
    both, (x,) = whole(lambda x: (mapped(x, nudge), x * 3)), leaves(9)
    torch.testing.assert_close(torch.autograd.grad(both(x)[1].sum(), x)[0], torch.full_like(x, 3))
    with pytest.raises(exc.NoDerivative, match="view"):
        both(x)[0].sum().backward()


def test_an_exported_program_trains():
    class Model(torch.nn.Module):
        def forward(self, x):
            return attend(x)

    exported = torch.export.export(Model(), (torch.ones(2, 9, 16, device=DEVICE),)).module()
    for run in exported, whole(exported):
        agree(run, plain_attend, (2, 9, 16))


def test_make_fx_records_the_backward_pass():
    (x,), (y,) = leaves(9), leaves(9)
    graph = make_fx(lambda x: torch.autograd.grad(mapped(x, torch.sin).sum(), x))(x)
    torch.testing.assert_close(graph(y.detach())[0], y.cos())


@pytest.mark.parametrize("how", ["reentrant", "plain", "in a graph", "around a graph"])
def test_activation_checkpointing(how):
    inner = whole(attend) if how == "around a graph" else attend

    def run(x):
        return checkpoint(inner, x, use_reentrant=how == "reentrant")

    (x,) = leaves((2, 9, 16))
    (whole(run) if how == "in a graph" else run)(x).sum().backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(plain_attend(x).sum(), x)[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("compiles", [False, True])
def test_autocast_applies_to_host_code_in_both_passes(compiles):
    @kernel
    def projected(x, weight):
        product = (x @ weight).flatten()
        out = torch.empty_like(product)
        for t in hl.tile(out.size(0)):
            out[t] = product[t] * 2
        return out

    def cast(function):
        return torch.autocast(DEVICE, torch.bfloat16)(function)

    run = whole(lambda x, weight: projected(x, weight)) if compiles else projected
    agree(cast(run), cast(lambda x, weight: (x @ weight).flatten() * 2), (5, 7), (7, 3))


def test_a_result_allocated_as_a_leaf_has_its_gradient():
    @kernel
    def sine(x):
        out = torch.empty(x.shape, device=x.device, requires_grad=x.requires_grad)
        flat = out.view(-1)
        for t in hl.tile(x.size(0)):
            flat[t] = x[t].sin()
        return out

    agree(sine, torch.sin, 9)
    agree(whole(lambda x: sine(x)), torch.sin, 9)


def test_writing_a_leaf_does_not_lose_other_gradients_silently():
    @kernel
    def accumulate(x, total):
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            total[t] += x[t]
            out[t] = total[t] * 2
        return out

    x, total = leaves(9, 9)
    with pytest.raises(exc.NoDerivative, match="leaf that needs a gradient: `total`"):
        (accumulate(x, total) + x).sum().backward()
    assert total.is_leaf


def test_a_result_that_is_given_as_a_leaf_is_refused():
    @kernel
    def double_into(x, out):
        for t in hl.tile(x.size(0)):
            out[t] = x[t] * 2

    x, out = leaves(9, 9)
    before = out.detach().clone()
    with pytest.raises(exc.NoDerivative, match=r"`out` is a leaf .* to `x`"):
        double_into(x, out)
    assert torch.is_grad_enabled() and torch.equal(out, before)
    double_into(x, weight := torch.nn.Parameter(before))
    assert weight.is_leaf and torch.equal(weight, x * 2)


def test_meta_tensors_have_gradients():
    x = torch.empty(2, 9, 16, device="meta", requires_grad=True)
    assert torch.autograd.grad(attend(x).sum(), x)[0].shape == x.shape


def test_attentions_saved_memory_is_linear_in_its_length():
    def saved_bytes(length):
        sizes = {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda _: None):
            attention(*leaves(*[(2, length, 16)] * 3))
        return sum(sizes.values())

    # Beside the queries, keys, values and result, a few numbers for each row.
    assert saved_bytes(2000) <= 10 * saved_bytes(200) <= 2 * 2000 * 4 * (4 * 16 + 4)


@on_a_gpu
@pytest.mark.parametrize("how", ["callable", "inductor"])
def test_cuda_graphs(how):
    if how == "callable":
        graphed = torch.cuda.make_graphed_callables(lambda x: attend(x), tuple(leaves((2, 37, 16))))
    else:
        graphed = whole(attend, backend="inductor", mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        agree(graphed, plain_attend, (2, 37, 16))


def test_derived_kernels_are_tuned_cached_and_explained(native, empty_cache, caplog):
    def tuned_names():
        caplog.clear()
        fresh = ferrion.kernel(mapped.fn, autotune_effort="quick", autotune_budget_seconds=0.1)
        with caplog.at_level(logging.INFO, "ferrion"):
            agree(lambda x: fresh(x, torch.sin), torch.sin, 1000)
        return [message.split()[1] for message in caplog.messages if message.startswith("tuned")]

    forward, backward = tuned_names()
    assert forward == "mapped" != backward and tuned_names() == []
    assert backward in ferrion.explain(mapped, (*leaves(1000), torch.sin), target="sm_90")
    assert backward not in ferrion.explain(mapped, (torch.ones(1000), torch.sin), target="sm_90")


REPEATED = """
import hashlib, sys, torch, ferrion, ferrion.language as hl

@ferrion.kernel(autotune_effort="quick", autotune_budget_seconds=0.1)
def lookup(table, rows, scale):
    out = table.new_empty(rows.size(0), table.size(1))
    for t in hl.tile(rows.size(0)):
        out[t, :] = table[rows[t], :] * scale[None, :]
    return out

torch.manual_seed(0)
device = sys.argv[1]
table, scale = (torch.randn(shape, device=device, requires_grad=True) for shape in [(5, 33), 33])
rows, weights = torch.randint(5, [3000], device=device), torch.randn(3000, 33, device=device)
torch.use_deterministic_algorithms(True)
for _ in range(2):
    found = torch.autograd.grad(lookup(table, rows, scale), [table, scale], weights)
    print(hashlib.sha1(repr([each.tolist() for each in found]).encode()).hexdigest())
wanted = torch.autograd.grad(table[rows] * scale, [table, scale], weights)
torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-3)
"""


def test_deterministic_gradients_repeat_between_processes(tmp_path):
    (file := tmp_path / "repeated.py").write_text(REPEATED)
    runs = [subprocess.run([sys.executable, file, DEVICE], capture_output=True, text=True) for _ in range(2)]
    assert not any(run.returncode or "tuned" in run.stderr for run in runs), runs[0].stderr
    assert len({line for run in runs for line in run.stdout.split()}) == 1


def test_a_tape_too_large_is_refused_with_its_size_and_loop():
    @kernel
    def iterate(x, turns):
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            value = x[t]
            for _turn in range(turns):
                value = value.sin()
            out[t] = value
        return out

    with without_launches():
        result = iterate(*leaves(1 << 22), 1 << 40)
    with pytest.raises(exc.LimitExceeded, match=r"(?s)tape of \d+ bytes.*for _turn in range"):
        result.sum().backward()


class Rounded(torch.autograd.Function):
    """Rounds, and passes the gradient on where the input is small."""

    @staticmethod
    def forward(ctx, x, limit):
        ctx.save_for_backward(x)
        ctx.limit = limit
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (ctx.saved_tensors[0].abs() < ctx.limit), None


rounded = Rounded.apply


@pytest.mark.parametrize(
    "function",
    [
        lambda v: v * v.detach() + v.data,
        lambda v: Rounded.apply(v * 2, 1.0).sin() + v,
        lambda v: rounded(v, 0.5),
    ],
    ids=["detach", "function", "its method"],
)
def test_a_helper_stops_a_gradient_or_has_its_own(function):
    agree(lambda x: mapped(x, function), function, 37)


def test_a_helpers_backward_must_match_its_arguments():
    class Short(Rounded):
        @staticmethod
        def backward(ctx, gradient):
            return gradient

    with pytest.raises(exc.InvalidAPIUsage, match="1 gradients for 2 arguments"):
        mapped(*leaves(4), lambda v: Short.apply(v, 1.0))


@pytest.mark.parametrize("wrap", [lambda it: it, whole], ids=["eager", "graph"])
def test_a_registered_backward(wrap):
    @kernel
    def scaled(x, factors, power=2):
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            out[t] = x[t] ** power * factors[0][t]
        return out

    @scaled.register_backward
    def _(gradient, result, x, factors, power):
        return mapped(gradient, torch.neg) * result * power, [x], None

    (x, y), ones = leaves(9, 9), torch.ones(9, device=DEVICE)
    result = wrap(lambda x, y: scaled(factors=[y], x=x))(x, y)
    torch.testing.assert_close(torch.autograd.grad(result, [x, y], ones), (-2 * x * x * y, x))


def test_a_registered_backward_cannot_lose_a_gradient():
    own, (x, weight) = kernel(mapped.fn), leaves(4, 4)
    own.register_backward(lambda gradient, *_: (gradient, None))
    with pytest.raises(exc.NoDerivative, match="not given"):
        own(x, lambda v: v * weight[0])
