"""The eager mode: a kernel's Python runs tile by tile, on real values."""

import io
import os
import pdb
import sys

import ferrion
import ferrion.language as hl
import pytest
import torch
from ferrion import _debug, exc
from torch.testing import assert_close

DEVICE = os.environ.get("FERRION_TEST_DEVICE", "cpu")


def eager(function=None, **settings):
    return ferrion.kernel(function, ref_mode=ferrion.RefMode.EAGER, **settings)


def both(function, *args, **settings):
    """Runs it eagerly, and checks that against the compiler with the same seed."""
    torch.manual_seed(1)
    got = eager(function, **settings)(*args)
    torch.manual_seed(1)
    with _debug.engine("interpreter"):
        assert_close(got, ferrion.kernel(function, autotune_effort="none", **settings)(*args))
    return got


def stopping(x):
    out = torch.zeros_like(x)
    for t in hl.tile(x.size(0), block_size=4):
        values = x[t, :] * 2
        breakpoint()
        out[t, :] = values
    return out


def test_a_breakpoint_sees_each_tiles_tensors(monkeypatch):
    seen = []

    def hook():
        variables = sys._getframe(1).f_locals
        values, begin = variables["values"], variables["t"].begin
        assert isinstance(values, torch.Tensor)
        assert_close(values, 2 * x[begin : begin + 4])
        seen.append((begin, values.shape, values[-1, 1].item(), int(variables["out"].count_nonzero())))

    monkeypatch.setattr(sys, "breakpointhook", hook)
    x = torch.arange(1.0, 19, device=DEVICE).view(6, 3)
    assert_close(eager(stopping)(x), 2 * x)
    assert seen == [(0, (4, 3), 22, 0), (4, (2, 3), 34, 12)]
    with pytest.raises(exc.BreakpointInDeviceLoopRequiresInterpret, match="ref_mode"):
        ferrion.kernel(stopping)(x)


def test_a_session_in_pdb(monkeypatch):
    commands = [
        "p t",
        "p values.sum(1).tolist()",
        "c",
        "p x[t, 0].tolist()",
        "n",
        "p out[4:, 2].tolist()",
        "c",
    ]
    output = io.StringIO()
    debugger = pdb.Pdb(stdin=io.StringIO("\n".join(commands)), stdout=output, nosigint=True, readrc=False)
    monkeypatch.setattr(sys, "breakpointhook", lambda: debugger.set_trace(sys._getframe(1)))
    eager(stopping)(torch.ones(6, 3, device=DEVICE))
    for shown in ["-> out[t, :] = values", "<tile 0:4>", "[6.0, 6.0, 6.0, 6.0]", "[1.0, 1.0]", "[2.0, 2.0]"]:
        assert shown in output.getvalue()


def test_it_runs_python_that_would_not_compile(capsys):
    blocks, begins = [], []

    @eager(config={"block_sizes": [2, 4]})
    def sums(x):
        out, width = torch.empty([x.size(0)]), hl.register_block_size(x.size(1))
        for r in hl.tile(x.size(0)):
            total = hl.full([r, width], 1.0)
            for c in hl.tile(x.size(1), block_size=width):
                total = total + x[r, c] + 1
                blocks.append(x[r, c])
                begins.append((r.begin, int(c.begin)))
            print(f"rows {r.index.tolist()}:", total.amax(1), (total > 99).nonzero().numel())
            out[r] = total.sum(1)
        return out

    x = torch.ones(5, 3, device=DEVICE)
    assert_close(sums(x), x.sum(1) + 3 + 2)
    assert begins == [(0, 0), (0, 2), (4, 0), (4, 2)]
    assert_close(torch.cat(blocks[2:], 1), x[4:])
    assert "rows [4]: tensor([5.]" in capsys.readouterr().out


def test_helions_variable_turns_it_on(monkeypatch, capsys):
    def show(x):
        for t in hl.tile(x.size(0)):
            print("x:", x[t])

    monkeypatch.setenv("HELION_INTERPRET", "1")
    ferrion.kernel(show)(torch.full([2], 10.0))
    assert capsys.readouterr().out == "x: tensor([10., 10.])\n"


def test_it_keeps_the_languages_rules():
    def centred(x, bias, labels):
        out = torch.empty_like(x)
        for i, j in hl.tile(x.size()):
            noise = torch.rand_like(x[i, j]) + hl.rand([i, j], seed=3)
            for _ in range(bias.size(0) // 20):
                noise += torch.randn_like(noise)
            before = torch.where(j.index > 0, x[i, j - 1], 0.0)
            out[i, j] = x[i, j].softmax(1) + bias[i] + x[i, labels[i]] + before + noise
        return out

    x = torch.randn(43, 70, device=DEVICE)
    both(centred, x, x[:, 0], torch.randint(-70, 70, [43], device=DEVICE))
    with pytest.raises(exc.TileDependence):
        eager(centred, config={"block_sizes": [8, 8]})(x, x[:, 0], x[:, 0].long())


class Rounding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return values.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


rounded = Rounding.apply


def test_a_helper_with_its_own_derivative():
    def apply(x):
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            out[t] = rounded(x[t]) * Rounding.apply(x[t] * 2)
        return out

    x = torch.randn(37, device=DEVICE)
    assert_close(both(apply, x), x.round() * (x * 2).round())
    assert _debug.traces(apply, [x])[0].kernel.whole_text().count("rule") == 2


def test_errors_are_raised_in_the_users_frame():
    @eager
    def gather(x, index):
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0), block_size=2):
            assert x[t] < 5, f"{t} is too large"
            values = x[index[t]]
            out[t] = values
        return out

    x = torch.arange(4.0, device=DEVICE)
    with pytest.raises(exc.IndexOutOfRange, match="reaches 7 in dimension 0 of `x`") as caught:
        gather(x, torch.tensor([0, 1, 7, 2], device=DEVICE))
    assert "x[index[t]]" in caught.value.location.text
    assert any(
        "values" in entry.locals and entry.locals["t"] for entry in caught.traceback if "t" in entry.locals
    )
    with pytest.raises(exc.AssertionFailed, match="<tile 2:4> is too large"):
        gather(x * 2, x.long())
