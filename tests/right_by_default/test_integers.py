"""Arithmetic on Python's integers does not wrap, whatever the first call was."""

import ferrion
import ferrion.language as hl
import pytest
import torch
from support import check, ones


@pytest.mark.parametrize("static", [True, False])
@pytest.mark.parametrize(
    "formula",
    [
        lambda n, i: n * n,
        lambda n, i: n**2,
        lambda n, i: n << 16,
        lambda n, i: (i + 1) * 50000,
        lambda n, i: i * i + 1,
    ],
)
def test_products_after_a_small_call(formula, static):
    @ferrion.kernel(autotune_effort="none", static_shapes=static)
    def last(x, n):
        out = x.new_zeros(1)
        for i in hl.grid(n):
            if i == x.size(0) - 1:
                out[0] = x[i] / formula(n, i) + x[i] / formula(x.size(0), i)
        return out

    for n in 101, 50001:
        check(last(ones(n), n), [2 / formula(n, n - 1)])


def test_bound_that_is_a_rounded_float():
    @ferrion.kernel(autotune_effort="none")
    def crates(items):
        out = torch.zeros_like(items)
        for i in hl.grid(items.size(0)):
            for crate in hl.tile(torch.ceil(items[i] / 6), block_size=4):
                out[i] += torch.ones_like(crate.index).sum()
        return out

    check(crates(ones(8).cumsum(0) * 4 - 4), [0, 1, 2, 2, 3, 4, 4, 5])


def test_size_that_a_loop_adds_up():
    @ferrion.kernel(autotune_effort="none", static_shapes=False)
    def total(x):
        out = x.new_zeros(1)
        for _ in hl.grid(1):
            count = x.size(0)
            for _turn in range(x.size(0)):
                count += x.size(0)
            out[0] = count
        return out

    for n in 101, 50001:
        check(total(ones(n)), [n * (n + 1)])
