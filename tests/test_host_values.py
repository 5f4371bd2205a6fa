"""What the host passes to a root loop: which values are compiled in, and that none goes stale."""

import collections
import dataclasses
import functools
import linecache
import math
import os
import sys
from types import SimpleNamespace

import ferrion
import ferrion.language as hl
import pytest
import torch
from ferrion import _debug
from ferrion._host import HostCode
from ferrion.autotuner import PowerOfTwoFragment
from ferrion.language import tile as each_tile

DEVICE = os.environ.get("FERRION_TEST_DEVICE", "cpu")
kernel = ferrion.kernel(autotune_effort="none")
dynamic = ferrion.kernel(autotune_effort="none", static_shapes=False)
SCALE, OFFSETS = 2.0, None


def randn(*shape):
    return torch.randn(*shape).to(DEVICE)


def check(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.fixture
def traces(monkeypatch):
    """The distinct programs that are traced."""
    seen, trace = set(), HostCode.trace

    def recording(*arguments):
        result = trace(*arguments)
        seen.add((str(result.kernel), repr(result.guards)))
        return result

    monkeypatch.setattr(HostCode, "trace", recording)
    return seen


def apply(x, function):
    out = torch.empty_like(x)
    for t in each_tile(x.size(0)):
        out[t] = function(x[t], t)
    return out


def test_numbers_are_passed_at_run_time(traces):
    @kernel
    def affine(x, scale, shift, negate):
        first = x[0].item()
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            value = x[t] * scale + shift + first
            out[t] = -value if negate else value
        return out

    for scale, shift, negate in [(0.5, 1, False), (-3.0, 1 << 40, True), (0.0, 16, False)]:
        x = randn(9)
        check(affine(x, scale, shift, negate), (x * scale + shift + x[0]) * (-1 if negate else 1))
    assert len(traces) == 1


def test_math_functions_take_run_time_numbers(traces):
    @kernel
    def table(out, base):
        for i in hl.grid(out.size(0)):
            out[i] = math.log(i + 1, base) + math.sqrt(base) + math.exp(math.pi)
        return out

    for base in (2, 10):
        want = [math.log(i + 1, base) + math.sqrt(base) + math.exp(math.pi) for i in range(5)]
        check(table(randn(5), base), torch.tensor(want, device=DEVICE))
    assert len(traces) == 1


def test_number_in_a_shape_follows_its_value():
    @kernel
    def count(x, n):
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            out[t] = (x[t][:, None] + hl.zeros([t, n])).sum(1)
        return out

    x = randn(9)
    for n in (3, 4, 5, 3):
        check(count(x, n), x * n)


def test_constexpr_and_specialize_select_an_arm(traces):
    @dynamic
    def pick(x, annotated: "hl.constexpr", wrapped, bare):
        hl.specialize(bare)
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            out[t] = x[t] + annotated + 10 * wrapped + 100 * bare
        return out

    x = randn(9)
    for a, b, c in [(1, 2, 3), (2, 2, 3), (1, 3, 3), (1, 2, 4), (1, 2, 3)]:
        check(pick(x, a, hl.constexpr(b), c), x + a + 10 * b + 100 * c)
    assert len(traces) == 4


def test_dynamic_shapes_share_a_trace_and_keep_equal_sizes_apart(traces):
    @dynamic
    def outer_sum(a, b):
        out = torch.empty([a.size(0), b.size(0)], device=a.device)
        for i in hl.tile(a.size(0)):
            out[i, :] = a[i][:, None] + b[:][None, :] + a.size(0)
        return out

    for m, n in [(7, 7), (9, 7), (7, 5)]:
        a, b = randn(m), randn(n)
        check(outer_sum(a, b), a[:, None] + b + m)
    assert len(traces) == 1
    for m, n in [(7, 1), (1, 7), (3, 70)]:
        a, b = randn(m), randn(n)
        check(outer_sum(a, b), a[:, None] + b + m)


def test_new_lambda_is_a_hit_with_its_own_captures(traces):
    run, x = kernel(apply), randn(9)
    for scale in (2.0, 3.0, 4.0):
        bias = randn(9)
        check(run(x, (lambda b, s: lambda v, t: v * s + b[t])(bias, scale)), x * scale + bias)
    assert len(traces) == 1
    check(run(x, lambda v, t: -v), -x)


def use_globals(value, t):
    return value * SCALE + OFFSETS[t]


def test_globals_are_read_at_each_call(monkeypatch, traces):
    run, x = kernel(apply), randn(9)
    for scale in (2.0, 3.0, 4.0, 5.0):
        monkeypatch.setattr(sys.modules[__name__], "SCALE", scale)
        monkeypatch.setattr(sys.modules[__name__], "OFFSETS", randn(9))
        check(run(x, use_globals), x * scale + OFFSETS)
    assert len(traces) == 2


def test_objects_partials_and_methods():
    class Shift(torch.nn.Module):
        def __init__(self, scale):
            super().__init__()
            self.bias, self.scale = torch.nn.Parameter(randn(9), requires_grad=False), scale

        def forward(self, value, t, extra=0.0):
            return value * self.scale + self.bias[t] + extra

    run, x = kernel(apply), randn(9)
    for scale in (2.0, 3.0):
        shift = Shift(scale)
        check(run(x, shift), x * scale + shift.bias)
        check(run(x, functools.partial(shift.forward, extra=scale)), x * scale + shift.bias + scale)


FACTORS = [1.0]


class Epilogue:
    offsets = {"first": 1.0}  # noqa: RUF012

    def __init__(self):
        self.turns = 0

    @staticmethod
    def apply(block):
        return block * FACTORS[0] + Epilogue.offsets["first"]


def test_classes_follow_their_globals_and_their_objects_are_carried(monkeypatch):
    @kernel
    def apply(x):
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            state = Epilogue()
            for _ in hl.tile(21, block_size=8):
                state.turns += 1
            out[t] = Epilogue.apply(x[t]) + state.turns
        return out

    x = torch.randn(9, device=DEVICE)
    torch.testing.assert_close(apply(x), x + 4)
    monkeypatch.setitem(globals(), "FACTORS", [2.0])
    torch.testing.assert_close(apply(x), 2 * x + 4)
    monkeypatch.setitem(Epilogue.offsets, "first", 5.0)
    torch.testing.assert_close(apply(x), 2 * x + 8)


def test_a_size_that_is_marked_static_is_compiled_in():
    def twice(x):
        for t in each_tile(x.size(0)):
            x[t, :] = x[t, :] * 2

    x, compiled = torch.ones(5, 37, device=DEVICE), dynamic(twice)
    assert "37" not in _debug.ir(compiled, [x])[0]
    x._dynamo_static_indices = {1}  # What `torch._dynamo.mark_static` does, less its slow import.
    assert "[37]" in _debug.ir(compiled, [x])[0]


def test_a_tensor_without_a_device_is_made_on_that_of_the_arguments():
    def shifted(sizes, x):
        out, steps = torch.empty(x.shape), torch.arange(int(sizes[0]))
        for t in each_tile(x.size(0)):
            out[t] = x[t] + steps[t]
        return out

    sizes, x = torch.tensor([9]), torch.randn(9, device=DEVICE)
    torch.testing.assert_close(kernel(shifted)(sizes, x), x + torch.arange(9, device=DEVICE))
    assert _debug.traces(shifted, (sizes, x.to("meta")))[0].device.type == "meta"


def test_containers():
    Pair = collections.namedtuple("Pair", "weight bias")
    Options = dataclasses.make_dataclass("Options", ["activation", "layers"])

    @kernel
    def layers(inputs, options):
        out = torch.empty_like(inputs["x"])
        for t in hl.tile(out.size(0)):
            value = inputs["x"][t]
            for layer in options.layers:
                value = value * layer.weight[t] + layer.bias
            out[t] = value.relu() if options.activation == "relu" else value
        return out

    x, w = randn(2, 9)
    check(layers({"x": x}, Options("relu", [Pair(w, 1.0)])), (x * w + 1).relu())
    check(layers({"x": x}, Options("none", [Pair(w, 2.0)])), x * w + 2)
    check(layers({"x": w}, Options("none", [Pair(x, 2.0), Pair(x, 3)])), (x * w + 2) * x + 3)


def test_kernel_that_is_a_closure():
    bias = randn(9)

    @kernel
    def shift(x):
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            out[t] = x[t] + bias[t]
        return out

    x = randn(9)
    check(shift(x), x + bias)
    bias = randn(9)
    check(shift(x), x + bias)


def test_name_bound_on_one_host_path():
    @kernel
    def scaled(x, weight):
        if weight is not None:
            doubled = weight * 2
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            out[t] = x[t] if weight is None else x[t] * doubled[t]
        return out

    x = randn(9)
    check(scaled(x, None), x)
    check(scaled(x, x), 2 * x * x)


def test_one_tensor_passed_twice():
    @kernel
    def write_then_read(a, b):
        out = torch.empty_like(a)
        for t in hl.tile(a.size(0)):
            before = b[t]
            a[t] = before + 1
            out[t] = b[t] - before
        return out

    x = randn(40)
    check(write_then_read(randn(40), x), torch.zeros_like(x))
    check(write_then_read(x, x[:]), torch.ones_like(x))


@pytest.mark.parametrize("block", [4, 16])
def test_block_size_on_the_host_and_in_shapes(block):
    @ferrion.kernel(config=ferrion.Config(block_sizes=[block]))
    def pair_sums(x):
        half = hl.register_block_size(x.size(0) // 2)
        whole = half * 2
        parts = torch.empty(ferrion.cdiv(x.size(0), whole), half, device=x.device)
        for t in hl.tile(x.size(0), block_size=whole):
            parts[t.id, hl.arange(half)] = (hl.zeros([whole]) + x[t]).reshape(half, 2).sum(1)
        return parts.flatten()[: x.size(0) // 2]

    x = randn(50)
    check(pair_sums(x), x.view(-1, 2).sum(1))


def test_block_sizes_are_listed_in_source_order():
    @ferrion.kernel(config=ferrion.Config(block_sizes=[2, 4, 8, 16, 32]))
    def sizes(out, flag):
        registered = hl.register_block_size(64)
        for outer in hl.tile(1):
            out[0], out[1] = registered, outer.block_size
            for _ in hl.static_range(2):
                for unrolled in hl.tile(64):
                    out[2] = unrolled.block_size
            if flag:
                for taken in hl.tile(64):
                    out[3] = taken.block_size
            else:
                for other in hl.tile(64):
                    out[3] = other.block_size
        return out

    assert sizes(torch.zeros(4, device=DEVICE), False).tolist() == [2, 4, 8, 32]


def test_host_effects_happen_once_with_a_tunable():
    @ferrion.kernel(config=ferrion.Config(block_sizes=[], pieces=4))
    def split_sum(x):
        x.add_(1)
        x[0] *= 2
        pieces = hl.register_tunable("pieces", PowerOfTwoFragment(1, 8))
        size = ferrion.next_power_of_2(ferrion.cdiv(x.size(0), pieces))
        parts = torch.zeros(pieces, device=x.device)
        for t in hl.tile(x.size(0), block_size=size):
            parts[t.id] = x[t].sum(0)
        return parts

    assert split_sum(torch.zeros(30, device=DEVICE)).tolist() == [9, 8, 8, 6]


def test_host_returns_before_the_loop():
    @kernel
    def double(x):
        if x.numel() < 3:
            return x
        block = hl.register_block_size(x.size(0))
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0), block_size=block):
            out[t] = 2 * x[t]
        return out

    for x, factor in [(randn(2), 1), (randn(9), 2), (randn(2), 1)]:
        check(double(x), x * factor)


SOURCE = """\
import torch, ferrion, ferrion.language as hl
@ferrion.kernel(autotune_effort="none")
def double(x):
    größe = x.size(0)
    for t in hl.tile(größe):
        x[t] *= 2
    return x
"""


def test_kernel_in_a_notebook_cell(monkeypatch):
    monkeypatch.setitem(linecache.cache, "<cell 1>", (len(SOURCE), None, SOURCE.splitlines(True), "<cell 1>"))
    cell = {}
    exec(compile(SOURCE, "<cell 1>", "exec"), cell)
    assert cell["double"](torch.ones(3, device=DEVICE)).tolist() == [2, 2, 2]


def test_file_with_bom_and_crlf_that_is_edited_before_the_first_call(tmp_path):
    file = tmp_path / "windows.py"
    file.write_bytes(SOURCE.replace("\n", "\r\n").encode("utf-8-sig"))
    module = {}
    exec(compile(file.read_bytes(), str(file), "exec"), module)
    file.write_text(SOURCE.replace("*= 2", "*= 30"), encoding="utf-8")
    linecache.checkcache()
    assert module["double"](torch.ones(3, device=DEVICE)).tolist() == [2, 2, 2]


def test_identity_types_and_absent_attributes_are_the_hosts():
    def double(value):
        return 2 * value

    @kernel
    def choose(x, flag, function, options):
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            code = (flag is True) + 2 * (function is double) + 4 * (type(flag) is int)
            out[t] = x[t] + code + getattr(options, "extra", 0)
        return out

    x = randn(9)
    check(choose(x, True, double, SimpleNamespace()), x + 3)
    check(choose(x, False, double, SimpleNamespace()), x + 2)
    check(choose(x, False, double, SimpleNamespace(extra=8)), x + 10)
    check(choose(x, 1, torch.relu, SimpleNamespace()), x + 4)


def test_global_function_may_be_defined_late_and_rebound(monkeypatch):
    @kernel
    def activate(x):
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            out[t] = ACTIVATION(x[t])  # noqa: F821
        return out

    x = randn(9)
    with pytest.raises(ferrion.exc.UndefinedVariable):
        activate(x)
    for function in (torch.relu, torch.tanh):
        monkeypatch.setitem(globals(), "ACTIVATION", function)
        check(activate(x), function(x))


@pytest.mark.parametrize("block", [4, 16])
def test_slice_over_a_dimension_that_a_block_size_gave(block):
    @ferrion.kernel(config=ferrion.Config(block_sizes=[block]))
    def lane_sums(x):
        width = hl.register_block_size(x.size(1))
        lanes = torch.empty(x.size(0), width, device=x.device)
        for row in hl.grid(x.size(0)):
            total = hl.zeros([width])
            for t in hl.tile(x.size(1), block_size=width):
                total += x[row, t]
            lanes[row, :] = total
        return lanes

    x = randn(3, 50)
    check(lane_sums(x), torch.nn.functional.pad(x, (0, -50 % block)).view(3, -1, block).sum(1))


def test_offsets_past_32_bits():
    def ends(x):
        out = torch.empty([3, 5], dtype=x.dtype, device=x.device)
        for i, j in hl.tile(x.size()):
            out[i, j] = x[i, j]
            x[i, j] += 1
        return out

    # Only the pages that are touched take memory.
    far = torch.empty((1 << 31) + 64, dtype=torch.uint8, device=DEVICE).as_strided([3, 5], [(1 << 30) + 8, 1])
    near = torch.arange(15, dtype=torch.uint8, device=DEVICE).view(3, 5)
    for run in (kernel(ends), dynamic(ends)):
        far.copy_(near)
        assert torch.equal(run(near.clone()), near) and torch.equal(run(far), near)
        assert torch.equal(far, near + 1)
    with pytest.raises(ferrion.exc.InputTensorNumelExceedsIndexType):
        ferrion.kernel(ends, index_dtype=torch.int32)(far)
