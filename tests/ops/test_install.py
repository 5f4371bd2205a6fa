"""`ferrion.ops.enable` and `disable`."""

from concurrent.futures import ThreadPoolExecutor

import ferrion
import ferrion.language as hl
import ferrion.ops
import pytest
import torch
from ferrion import exc
from ferrion.ops import Usage


@pytest.fixture(autouse=True)
def _disabled_afterwards():
    yield
    ferrion.ops.disable()


@pytest.fixture
def x(device):
    return torch.randn(37, device=device)


def test_enable_and_disable_can_be_repeated(x):
    for _ in range(2):
        installed = ferrion.ops.enable()
        y = -x
        with pytest.raises(exc.InvalidAPIUsage, match="already enabled"):
            ferrion.ops.enable()
        ferrion.ops.disable()
        ferrion.ops.disable()
        assert torch.equal(y, -x) and installed.usage["neg.default"] == Usage(native=1)
    assert str(installed).split() == ["operator", "native", "declined", "neg.default", "1", "0"]


def test_an_exception_ends_the_block(x):
    with pytest.raises(KeyError), ferrion.ops.enable() as installed:
        raise KeyError
    x.neg()
    assert installed.usage["neg.default"] == Usage()


def test_operators_and_devices_can_be_chosen(x, device):
    with ferrion.ops.enable(only=["neg", "exp"], without="exp") as installed:
        x.neg().exp()
    assert installed.usage == {"neg.default": Usage(native=1)}
    with ferrion.ops.enable(devices="cuda" if device == "cpu" else "cpu") as installed:
        x.neg()
    assert installed.usage["neg.default"] == Usage()


def test_all_threads_and_backward_passes_are_served(x):
    with ferrion.ops.enable() as installed, ThreadPoolExecutor(2) as threads:
        y, _ = threads.map(torch.neg, [x.requires_grad_(), x])
        y.backward(x)
    assert torch.equal(x.grad, -x) and installed.usage["neg.default"].native == 3


def test_wrappers_may_call_their_own_operator_and_each_other(kernels, write_kernel, x):
    write_kernel("add.Tensor", "def ENTRY(x, y): return (x + 1) * 1 + y")
    write_kernel("mul.Tensor", "def ENTRY(x, y): return x * y + 1")
    with ferrion.ops.enable(kernels) as installed:
        total, product = x + x, x * 2
    assert torch.equal(total, x + 1 + x) and torch.equal(product, x * 2 + 1)
    assert installed.usage == {"add.Tensor": Usage(native=1), "mul.Tensor": Usage(native=1)}


def test_compiling_and_tuning_a_kernel_use_pytorchs_operators(x):
    @ferrion.kernel(configs=[ferrion.Config(block_sizes=[16]), ferrion.Config(block_sizes=[32])])
    def double(x):
        out = torch.empty_like(x)
        for tile in hl.tile(x.size(0)):
            out[tile] = torch.add(x[tile], x[tile])
        return out

    with ferrion.ops.enable() as installed:
        y = double(x)
    assert torch.equal(y, x + x) and all(usage == Usage() for usage in installed.usage.values())


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8, torch.bool, torch.bfloat16, torch.float64])
def test_declined_calls_are_counted_and_promote_as_in_pytorch(kernels, write_kernel, x, dtype):
    for name in ("add.Tensor", "mul_.Tensor", "div.Tensor"):
        write_kernel(name, "def ENTRY(*_, **__): raise ferrion.ops.Declined('not today')")
    x = (x.abs() * 9).to(dtype)

    # Newer releases promote bfloat16 to a complex dtype that they cannot add.
    numbers = 2.1, 300, True, -1 if dtype is torch.bfloat16 else 1j

    def calls():
        results = [y + number for y in (x, x[0]) for number in numbers]
        return [*results, x / 300, x[1] / 0.1, x.clone().mul_(True), torch.add(x, 3, alpha=2)]

    with ferrion.ops.enable(kernels) as installed:
        results = calls()
    torch.testing.assert_close(results, calls(), rtol=0, atol=0)
    assert installed.usage["add.Tensor"] == Usage(0, 9, "not today")


def test_the_library_leaves_other_dtypes_and_all_errors_to_pytorch(x, device):
    z, index = torch.complex(x, x), torch.tensor([37])
    with ferrion.ops.enable() as installed:
        square = z * z
        with pytest.raises(RuntimeError, match="must match the size of tensor b"):
            x + x[:3]
        if device == "cpu":
            with pytest.raises(IndexError, match="out of bounds"):
                x[index]
    assert torch.equal(square, z * z) and installed.usage["mul.Tensor"].declined == 1


def test_a_kernels_error_reaches_the_caller_and_later_calls_are_served(kernels, write_kernel, x):
    write_kernel("neg.default", "def ENTRY(x): return x.clone() if len(x) > 1 else {}['short']")
    with ferrion.ops.enable(kernels):
        with pytest.raises(KeyError, match="short"):
            x[:1].neg()
        assert torch.equal(-x, x)


def test_what_cannot_be_installed_is_refused_whole(kernels, write_kernel, x):
    write_kernel("neg.default", "def ENTRY(x): return x.clone()")
    write_kernel("linear.default", "def ENTRY(x, weight, bias=None): return x")
    with pytest.raises(exc.InvalidAPIUsage, match="would break gradients"):
        ferrion.ops.enable(kernels)
    with pytest.raises(exc.UnknownOperator, match=r"Did you mean relu\.default"):
        ferrion.ops.enable(only="rleu")
    with pytest.raises(exc.InvalidAPIUsage, match="devices"):
        ferrion.ops.enable(devices="tpu")
    assert not torch.equal(-x, x)
    with ferrion.ops.enable(kernels, without="linear"):
        assert torch.equal(-x, x)
