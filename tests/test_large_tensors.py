"""Tensors of more than 2^31 elements. Each test needs about 7 GB, so FERRION_TEST_LARGE=1 turns them on."""

import os

import ferrion
import ferrion.language as hl
import pytest
import torch

DEVICE = os.environ.get("FERRION_TEST_DEVICE", "cpu")
ROWS, COLUMNS = (1 << 21) + 77, 1024
pytestmark = [
    pytest.mark.skipif(not os.environ.get("FERRION_TEST_LARGE"), reason="needs FERRION_TEST_LARGE=1"),
    pytest.mark.usefixtures("native"),
    pytest.mark.parametrize("static", [True, False]),
]


@pytest.fixture(scope="module")
def matrix():
    """The rows repeat with an odd period, so an offset that wraps at a power of two finds another row."""
    rows = torch.randint(-4, 5, [1021, COLUMNS], dtype=torch.int8, device=DEVICE)
    return rows.repeat(ROWS // len(rows) + 1, 1)[:ROWS]


def run(function, static, *args):
    return ferrion.kernel(function, static_shapes=static, autotune_effort="none")(*args)


def by_rows(function, matrix):
    """`function(matrix)`, for one that treats each row alone."""
    period = function(matrix[:1021].float())
    return period[torch.arange(ROWS, device=DEVICE) % len(period)]


def test_one_long_dimension(matrix, static):
    def kernel(x):
        out, last = torch.empty_like(x), x.new_zeros(1, dtype=torch.int64)
        for t in hl.tile(x.size(0)):
            out[t] = x[t] + 1
            if t.end == x.size(0):
                last[0] = t.index.amax()
        return out, last

    out, last = run(kernel, static, x := matrix.view(-1))
    assert torch.equal(out.sub_(1), x)
    assert last.item() == len(x) - 1 > 1 << 31


def test_row_sums(matrix, static):
    def kernel(x):
        out = x.new_empty(x.size(0), dtype=torch.float32)
        for t in hl.tile(x.size(0)):
            out[t] = x[t, :].float().sum(1)
        return out

    assert torch.equal(run(kernel, static, matrix), by_rows(lambda rows: rows.sum(1), matrix))


def test_product(matrix, static):
    def kernel(x, y):
        out = x.new_empty(x.size(0), y.size(1), dtype=torch.int32)
        for i, j in hl.tile(out.size()):
            total = hl.zeros([i, j], dtype=torch.int32)
            for k in hl.tile(x.size(1)):
                total = hl.dot(x[i, k], y[k, j], acc=total)
            out[i, j] = total
        return out

    y = matrix[:16].T
    assert torch.equal(run(kernel, static, matrix, y), by_rows(lambda rows: rows @ y.float(), matrix).int())


def test_gather_and_scatter_with_narrow_indices(matrix, static):
    def kernel(x, rows, out):
        for t in hl.tile(rows.size(0)):
            out[rows[t], :] = x[rows[t] - 1, :]
        return out

    rows = torch.tensor([1, 1 << 20, 1 << 21, ROWS - 1], dtype=torch.int32, device=DEVICE)
    assert torch.equal(run(kernel, static, matrix, rows, torch.empty_like(matrix))[rows], matrix[rows - 1])
