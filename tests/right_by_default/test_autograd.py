"""Autograd and PyTorch's transforms see every launch."""

import copy
import types

import ferrion
import ferrion.language as hl
import pytest
import torch
from ferrion import exc
from support import DEVICE, apply, check, ones, square
from torch.autograd import forward_ad

kernel = ferrion.kernel(autotune_effort="none")
squared, applied = kernel(square), kernel(apply)


def leaf():
    return torch.arange(1.0, 5, device=DEVICE, requires_grad=True)


def refuses_backward(result):
    with pytest.raises(exc.NoDerivative, match=r"(?s)for .* in hl\.tile.*autograd\.Function"):
        result.sum().backward()


@kernel
def copy_into(out, x):
    for t in hl.tile(x.size(0)):
        out[t] = x[t]
    return out


def test_gradient_beside_a_residual():
    squared(ones(4))
    x = leaf()
    check(squared(x).detach(), [1, 4, 9, 16])
    refuses_backward(squared(x) + x)


def test_tensors_that_are_no_arguments():
    weight = leaf()
    holder = types.SimpleNamespace(inner={"weight": weight})
    refuses_backward(applied(ones(4), lambda v: v * weight[0]))
    refuses_backward(applied(ones(4), lambda v: v * holder.inner["weight"][0]))


def test_a_store_over_a_tensor_with_a_history():
    refuses_backward(copy_into(leaf().clone(), ones(4)))


@pytest.mark.parametrize("view", [lambda b: b[1], lambda b: b.unbind()[1], lambda b: b.view(-1).chunk(2)[0]])
def test_a_store_through_a_view(view):
    base = ones(2, 4)
    written = copy_into(view(base), leaf())
    refuses_backward(base)
    refuses_backward(written * 2)


def test_only_results_that_depend_on_it_have_a_node():
    @kernel
    def several(x, y):
        carried, apart, chosen = (torch.empty_like(y) for _ in range(3))
        for t in hl.tile(x.size(0)):
            first, second = y[t], y[t]
            for _ in hl.tile(3, block_size=1):
                first, second = first + x[t], second * 2
            carried[t], apart[t] = first, second
            chosen[t] = torch.where(x[t] > 2, y[t], y[x[t].long() - 1])
        return carried, apart, chosen

    assert [each.requires_grad for each in several(leaf(), ones(4))] == [True, False, False]


def test_gradient_through_memory_and_a_second_loop():
    @kernel
    def staged(x):
        first, second, out = (torch.empty_like(x) for _ in range(3))
        for t in hl.tile(x.size(0)):
            first[t] = x[t]
            second[t] = first[t] * 2
        for t in hl.tile(x.size(0)):
            out[t] = second[t]
        return out

    refuses_backward(staged(leaf()))


def test_stack_tensors():
    @kernel
    def gather(pointers, like):
        out = like.new_empty(pointers.size(0), like.size(0))
        for t in hl.tile(like.size(0)):
            out[:, t] = hl.stacktensor_like(like, pointers[:])[t]
        return out

    @kernel
    def scatter(pointers, like, x):
        for t in hl.tile(like.size(0)):
            hl.stacktensor_like(like, pointers[:])[t] = x[None, t]

    def pointers(*tensors):
        return torch.tensor([each.data_ptr() for each in tensors], device=DEVICE).to(torch.uint64)

    x, first, second = leaf(), ones(4), ones(4)
    refuses_backward(gather(pointers(x, first), x))
    with pytest.raises(exc.NoDerivative, match="stack tensor"):
        scatter(pointers(first, second), first, x)


def test_a_gradient_that_does_not_pass_the_kernel():
    x, y = leaf(), leaf()
    check(torch.autograd.grad((squared(x) * y).sum(), y)[0], [1, 4, 9, 16])
    with torch.no_grad():
        assert not squared(x).requires_grad


def test_forward_mode():
    with forward_ad.dual_level(), torch.no_grad():
        check(squared(ones(4)), ones(4))
        with pytest.raises(exc.NoDerivative):
            squared(forward_ad.make_dual(ones(4), ones(4)))


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return squared(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * applied(ctx.saved_tensors[0], lambda v: 2 * v)


def test_a_function_gives_the_first_derivative_and_not_the_second():
    x = leaf()
    (first,) = torch.autograd.grad(Square.apply(x).sum(), x, create_graph=True)
    check(first.detach(), [2, 4, 6, 8])
    refuses_backward(first + x)


def test_an_optimisers_step_leaves_no_history():
    @kernel
    def step(weight, average):
        flat = weight.view(-1)
        for t in hl.tile(flat.size(0)):
            average[t] = (average[t] + flat[t]) / 2
        for t in hl.tile(flat.size(0)):
            flat[t] = flat[t] - average[t]
        return weight.clamp_(max=5).sum()

    weight, average = torch.nn.Parameter(ones(2, 2) * 3), ones(4)
    assert not step(weight, average).requires_grad
    assert torch.is_grad_enabled() and weight.is_leaf
    check(weight.detach(), ones(2, 2))
    check(copy.deepcopy(average), ones(4) * 2)


def test_views_written_beside_each_other():
    @kernel
    def both(x):
        doubled, halved = torch.empty_like(x), torch.empty_like(x)
        source, first, second = x.view(-1), doubled.view(-1), halved.view(-1)
        for t in hl.tile(source.size(0)):
            first[t] = source[t] * 2
            second[t] = source[t] / 2
        return doubled, halved

    check(torch.stack(both(ones(2, 1, requires_grad=True))).detach(), [[[2], [2]], [[0.5], [0.5]]])


def test_a_function_with_a_rule_for_forward_mode():
    class Forward(Square):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_forward(x)
            return squared(x)

        @staticmethod
        def jvp(ctx, tangent):
            return 2 * ctx.saved_tensors[0] * tangent

    with forward_ad.dual_level():
        result = Forward.apply(forward_ad.make_dual(ones(4) * 3, ones(4)))
        check(forward_ad.unpack_dual(result).tangent, [6] * 4)
