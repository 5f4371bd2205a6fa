"""Ordinary programs must not get a wrong result under default settings. Each file holds one kind of fault."""

import os

import ferrion.language as hl
import pytest
import torch

DEVICE = os.environ.get("FERRION_TEST_DEVICE", "cpu")
host_only = pytest.mark.skipif(DEVICE != "cpu", reason="a GPU's assertion ends the process")


def ones(*shape, **options):
    return torch.ones(*shape, device=DEVICE, **options)


def check(got, want):
    want = torch.as_tensor(want, device=got.device, dtype=got.dtype)
    torch.testing.assert_close(got, want, rtol=1e-5, atol=0)


def apply(x, function):
    out = torch.empty_like(x)
    for t in hl.tile(x.size(0)):
        out[t] = function(x[t])
    return out


def square(x):
    out = torch.empty_like(x)
    for t in hl.tile(x.size(0)):
        out[t] = x[t] * x[t]
    return out
