"""Legal kernels that are surely wrong get a warning at the user's line, and their right twins get none."""

import ferrion
import ferrion.language as hl
import pytest
import torch
from ferrion import exc

pytestmark = pytest.mark.filterwarnings("error")


def shorter_operand(x, y, out):
    for t in hl.tile(x.size(0)):
        out[t] = x[t, 0] + y[t]


def shifted_tile(x, y, out):
    for t in hl.tile(x.size(0)):
        out[t] = x[t - 1, 0]


def constant_column(x, y, out):
    for t in hl.tile(x.size(0)):
        out[t] = x[t, 99]


def negative_counter(x, y, out):
    for t in hl.tile(x.size(0)):
        for j in range(-2, 0):
            out[t] += x[t, j]


def parallel_sum(x, y, out):
    for i, j in hl.tile(x.size()):
        out[i] += x[i, j].sum(1)


def guarded(x, y, out):
    for t in hl.tile(x.size(0)):
        out[t] = hl.load(y, [t], extra_mask=t.index < y.size(0))
        if t.end <= y.size(0):
            out[t] = y[t]
        for k in hl.tile(t.begin):
            out[t] += x[k, 0].sum() + x[t.begin - 1, 0]


def one_writer(x, y, out):
    for i, j in hl.tile(x.size()):
        hl.atomic_add(out, [i], x[i, j].sum(1))
        out[i] = x[i, :].sum(1)
        if j.begin == 0:
            out[i] = x[i, j].sum(1)


def one_partial_sum(x, y, out):
    size = hl.register_block_size(x.size(0))
    parts = out[: ferrion.cdiv(x.size(0), size)]
    for t in hl.tile(x.size(0), block_size=size):
        parts[t.id] = x[t, 0].sum()


def run(function, **settings):
    kernel = ferrion.kernel(function, autotune_effort="none", ref_mode=ferrion.RefMode.EAGER, **settings)
    kernel(torch.randn(9, 5), torch.randn(7), out := torch.zeros(9))
    return out


@pytest.mark.parametrize("static", [True, False])
@pytest.mark.parametrize(
    ("function", "category", "words"),
    [
        (shorter_operand, exc.IndexOutOfRange, "reaches 8 in dimension 0 of `y`, of size 7"),
        (shifted_tile, exc.IndexOutOfRange, "reaches -1 in dimension 0 of `x`"),
        (constant_column, exc.IndexOutOfRange, "reaches 99 in dimension 1"),
        (negative_counter, exc.IndexOutOfRange, "reaches -2"),
        (parallel_sum, exc.RacingStores, "dimension 1 of the root loop.*`out`"),
    ],
)
def test_warning(function, category, words, static):
    with pytest.warns(category, match=words) as caught:
        run(function, static_shapes=static)
    assert [each.message.location.text.split("[")[0].strip() for each in caught] == ["out"]
    assert run(function, static_shapes=static, ignore_warnings=[category]).isfinite().all()


@pytest.mark.parametrize("function", [guarded, one_writer, one_partial_sum])
def test_no_warning(function):
    assert run(function).any()
