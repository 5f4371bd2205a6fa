"""A kernel follows PyTorch's global settings at each call."""

import ferrion
import ferrion.compat
import ferrion.language as hl
import pytest
import torch
from ferrion import _debug
from support import DEVICE, ones, square

FINE = 2**-11
"""TF32 drops this from a 1."""


@pytest.fixture(autouse=True)
def _on_tensor_cores():
    with _debug.engine("sm_90" if DEVICE == "cpu" else "native"):
        yield
    torch.backends.set_flags("none")
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.matmul.fp32_precision = "none"


def matmul(a, b):
    out = a.new_empty(a.size(0), b.size(1))
    for i, j in hl.tile(out.size()):
        out[i, j] = a[i, :] @ b[:, j]
    return out


def is_exact(kernel):
    a = ones(64, 64) + FINE
    return torch.equal(kernel(a, torch.eye(64, device=DEVICE)), a)


@pytest.mark.parametrize(
    "allow",
    [
        lambda on: torch.set_float32_matmul_precision("high" if on else "highest"),
        lambda on: setattr(torch.backends.cuda.matmul, "allow_tf32", on),
        lambda on: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32" if on else "ieee"),
        lambda on: torch.backends.set_flags("tf32" if on else "ieee"),
    ],
    ids=["precision", "allow_tf32", "fp32_precision", "all backends"],
)
def test_float32_products_follow_pytorch(allow):
    kernel = ferrion.kernel(matmul, autotune_effort="none")
    assert is_exact(kernel)
    for on in True, False:
        allow(on)
        assert is_exact(kernel) != on


def test_an_explicit_precision_wins():
    assert not is_exact(ferrion.kernel(matmul, autotune_effort="none", dot_precision="tf32"))
    torch.set_float32_matmul_precision("high")
    assert is_exact(ferrion.kernel(matmul, autotune_effort="none", dot_precision="ieee"))


def test_only_helions_decorator_keeps_its_default():
    ferrion.compat.install()
    import helion

    assert not is_exact(helion.kernel(autotune_effort="none")(matmul))
    assert is_exact(helion.kernel(matmul, autotune_effort="none", dot_precision="ieee"))
    assert is_exact(ferrion.kernel(matmul, autotune_effort="none"))


def test_a_kernel_without_a_product_reads_no_setting():
    kernel = ferrion.kernel(square, autotune_effort="none")
    kernel(ones(4))
    torch.set_float32_matmul_precision("high")
    kernel(ones(4))
    assert _debug.compiled_variants(kernel) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda v: v / 7,
        lambda v: v * 0.1,
        torch.sqrt,
        lambda v: v + torch.full([], 0.1),
        lambda v: v + torch.tensor(0.1),
    ],
    ids=["division", "float", "sqrt", "full", "tensor"],
)
def test_default_dtype(function):
    @ferrion.kernel(autotune_effort="none")
    def wide(x):
        out = torch.empty(x.shape, dtype=torch.float64)
        for t in hl.tile(x.size(0)):
            out[t] = function(x[t])
        return out

    x = torch.arange(1, 5, device=DEVICE)
    try:
        for dtype, tolerance in (torch.float32, 1e-6), (torch.float64, 1e-14):
            torch.set_default_dtype(dtype)
            torch.testing.assert_close(wide(x), function(x).double(), rtol=tolerance, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)
