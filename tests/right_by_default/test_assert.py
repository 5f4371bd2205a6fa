"""`assert` in device code."""

import ferrion
import ferrion.language as hl
import pytest
import torch
from ferrion import exc
from support import check, host_only, ones


@host_only
def test_a_condition_on_data(engine):
    @ferrion.kernel(config=ferrion.Config(block_sizes=[8]))
    def logarithm(x):
        out = torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            assert x[t] > 0, "only positive numbers"
            out[t] = x[t].log()
        return out

    with pytest.raises(exc.AssertionFailed, match=r"(?s)only positive numbers.*assert x\[t\] > 0"):
        logarithm(torch.arange(11.0))
    check(logarithm(ones(11)), torch.zeros(11))


@host_only
def test_constants():
    @ferrion.kernel(autotune_effort="none")
    def signs(x):
        for i in hl.grid(x.size(0)):
            assert x.ndim == 1, f"the rank is {x.ndim}"
            if x[i] < 0:
                assert x.dtype == torch.int32

    signs(ones(3))
    with pytest.raises(AssertionError, match="the rank is 2"):
        signs(ones(3, 1))
    with pytest.raises(AssertionError, match="is false"):
        signs(-ones(3))
