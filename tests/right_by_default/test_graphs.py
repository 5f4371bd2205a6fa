"""A graph that holds a kernel gives what the plain calls would, or raises."""

import collections
import ctypes
import functools
import io
import os
import types

import ferrion
import ferrion.language as hl
import pytest
import torch
from ferrion import exc
from support import DEVICE, check, ones, square
from torch.fx.experimental.proxy_tensor import make_fx

kernel = ferrion.kernel(autotune_effort="none", static_shapes=False)
compiled = functools.partial(torch.compile, backend="aot_eager")
whole = functools.partial(compiled, fullgraph=True)

REPEATS = 1


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def repeating(count):
    @kernel
    def repeat(x):
        out = x.new_empty(x.size(0) * count())
        for t in hl.tile(out.size(0)):
            out[t] = x[t.index % x.size(0)]
        return out

    def mean(x):
        y = repeat(x)
        return y.sum() / y.size(0), y.size(0)

    return mean


def test_state_that_sizes_a_result_is_guarded(monkeypatch):
    class Options:
        depth = 1

        def count(self):
            return self.depth * table["inner"][0].width * cell * REPEATS

    options, table, cell = Options(), {"inner": [types.SimpleNamespace(width=1)], "step": 0}, 1
    mean = whole(repeating(options.count))
    assert mean(ones(8)) == (1, 8)
    monkeypatch.setitem(globals(), "REPEATS", 2)
    assert mean(ones(8)) == (1, 16)
    Options.depth = 2
    assert mean(ones(8)) == (1, 32)
    table["inner"][0].width = 2
    assert mean(ones(8)) == (1, 64)
    cell = 2
    assert mean(ones(8)) == (1, 128)
    table["step"] = 1
    with torch.compiler.set_stance("fail_on_recompile"):
        assert mean(ones(8)) == (1, 128)


def test_the_environment_arrays_and_objects_of_c_are_guarded(monkeypatch):
    numpy = pytest.importorskip("numpy")
    array, number, text = numpy.array([1, 1]), ctypes.c_int(1), io.StringIO()

    def count():
        return int(os.environ.get("REPEATS", "1")) * int(array[1]) * number.value * (1 + text.closed)

    mean = whole(repeating(count))
    assert mean(ones(8)) == (1, 8)
    monkeypatch.setenv("REPEATS", "2")
    assert mean(ones(8)) == (1, 16)
    array[1] = 2
    assert mean(ones(8)) == (1, 32)
    number.value = 2
    assert mean(ones(8)) == (1, 64)
    text.close()
    assert mean(ones(8)) == (1, 128)
    monkeypatch.setenv("UNRELATED", "1")
    with torch.compiler.set_stance("fail_on_recompile"):
        assert mean(ones(8)) == (1, 128)


def test_state_that_no_guard_sees_is_caught_when_the_graph_runs(tmp_path):
    (file := tmp_path / "repeats").write_text("1")
    mean = whole(repeating(lambda: int(file.read_text())), dynamic=True)
    assert mean(ones(8)) == (1, 8)
    file.write_text("2")
    with pytest.raises(exc.Unsupported, match="no longer returns or writes"):
        mean(ones(8))


def test_state_that_the_compiled_function_sets():
    options = types.SimpleNamespace(scale=1.0)

    def scaled(v):
        return v * options.scale

    @kernel
    def own(x):
        for t in hl.tile(x.size(0)):
            x[t] = scaled(x[t])

    @compiled
    def run(x):
        for options.scale in 2.0, 3.0:
            own(x)
        return x

    check(run(ones(4)), ones(4) * 6)


def test_state_that_decides_a_write():
    flags = {"clears": False}

    @kernel
    def moved(x):
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            out[t] = x[t]
            if flags["clears"]:
                x[t] = 0
        return out

    def use(x):
        y = x + 1
        return moved(y) + y

    use = whole(use)
    for flags["clears"], want in (False, 4), (True, 2):
        with torch.inference_mode():
            check(use(ones(4)), ones(4) * want)


@pytest.mark.parametrize("is_argument", [False, True])
def test_host_code_that_counts_runs_once_a_call(is_argument):
    outer = {"step": 0}

    @kernel
    def step(x, given):
        state = given or outer
        state["step"] += 1
        count = state["step"]
        for t in hl.tile(x.size(0)):
            x[t] = x[t] + count
        return x

    state = {"step": 0} if is_argument else outer
    run = compiled(lambda x: step(x, state if is_argument else None) * state["step"])
    check(torch.cat([run(ones(1)), run(ones(1))]), [2, 6])


def test_making_a_graph_leaves_a_helpers_state_alone():
    recent = collections.deque()

    def note(log=[]):  # noqa: B006
        log.append(1)
        recent.append(1)
        note.calls += 1
        return len(log), len(recent), note.calls

    note.calls = 0

    @kernel
    def noted(x):
        note()
        for t in hl.tile(x.size(0)):
            x[t] = x[t] + 1

    compiled(lambda x: noted(x))(ones(4))
    assert note() == (2, 2, 2)


def test_host_code_sees_the_callers_gradient_mode():
    @kernel
    def marked(x, weight):
        value = 1.0 + torch.is_grad_enabled() + 2 * x.requires_grad
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            out[t] = value
        return out

    weight = ones(4, requires_grad=True)
    check(whole(lambda: marked(weight * 2, weight) * weight)().detach(), ones(4) * 4)


def test_results_that_share_memory_still_do():
    @kernel
    def both(x):
        out = x.new_empty(2, x.size(0))
        for t in hl.tile(x.size(0)):
            out[0, t], out[1, t] = x[t], x[t] * 2
        return out, out[1]

    def use(x):
        out, row = both(x)
        row.add_(1)
        return out.sum(0)

    check(whole(use, dynamic=True)(ones(5)), ones(5) * 4)


def test_stores_by_address_stay_out_of_a_graph():
    @kernel
    def clear(like, addresses):
        for t in hl.tile(like.size(0)):
            hl.stacktensor_like(like, addresses[:])[t] = 0

    def use(x, like, addresses):
        before = x * 2
        clear(like, addresses)
        return before + x

    x = ones(4)
    check(
        compiled(use)(x, ones(4), torch.tensor([x.data_ptr()], dtype=torch.uint64, device=DEVICE)),
        ones(4) * 2,
    )


def test_make_fx_on_real_tensors():
    function, x = kernel(square), torch.arange(37.0, device=DEVICE)
    check(make_fx(lambda x: function(x) + 1)(x)(x + 5), (x + 5) ** 2 + 1)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has removed it")
def test_jit_trace_is_refused():
    function, x = kernel(square), ones(4)
    function(x)
    with pytest.raises(exc.Unsupported, match="cannot record"):
        torch.jit.trace(lambda x: function(x), x, check_trace=False)
