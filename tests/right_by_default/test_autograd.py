"""A kernel's node gives what PyTorch would for the same writes, views and aliases, or raises."""

import copy
import gc
import types
import weakref

import ferrion
import ferrion.language as hl
import pytest
import torch
from ferrion import exc
from support import DEVICE, apply, check, ones, square
from torch.utils.checkpoint import checkpoint

kernel = ferrion.kernel(autotune_effort="none")
squared, applied = kernel(square), kernel(apply)


def leaf():
    return torch.arange(1.0, 5, device=DEVICE, requires_grad=True)


def agree(function, reference, *shapes, twice=True):
    """In results and gradients, and in the gradients of those."""
    inputs = [torch.randn(shape, dtype=torch.float64, device=DEVICE, requires_grad=True) for shape in shapes]

    def outcome(run, is_second):
        result = run(*inputs)
        weights = torch.arange(result.numel(), device=DEVICE).view(result.shape).cos()
        found = torch.autograd.grad(
            (result * weights).sum(), inputs, create_graph=is_second, materialize_grads=True
        )
        if is_second:
            loss = sum((each * input).square().sum() for each, input in zip(found, inputs, strict=True))
            found = torch.autograd.grad(loss, inputs)
        return result, found

    for is_second in [False, True][: 1 + twice]:
        torch.testing.assert_close(outcome(function, is_second), outcome(reference, is_second))


@kernel
def sine_into(out, x):
    for t in hl.tile(x.size(0)):
        out[t] = x[t].sin()
    return out


@kernel
def softmax(x):
    out = torch.empty_like(x)
    for rows in hl.tile(x.size(0)):
        peak, total = hl.full([rows], -torch.inf, dtype=x.dtype), hl.zeros([rows], dtype=x.dtype)
        for columns in hl.tile(x.size(1)):
            higher = torch.maximum(peak, x[rows, columns].amax(1))
            total = total * (peak - higher).exp() + (x[rows, columns] - higher[:, None]).exp().sum(1)
            peak = higher
        for columns in hl.tile(x.size(1)):
            out[rows, columns] = (x[rows, columns] - peak[:, None]).exp() / total[:, None]
    return out


def test_a_gradient_on_each_engine(engine):
    agree(lambda x: squared(x) + x, lambda x: x * x + x, 37)
    agree(softmax, lambda x: x.softmax(1), (5, 37), twice=engine == "interpreter")


def test_tensors_that_are_no_arguments():
    def scaled(x, weight):
        holder = types.SimpleNamespace(inner={"weight": weight})
        return applied(x, lambda v: v * weight[0] * holder.inner["weight"][1])

    agree(scaled, lambda x, weight: x * weight[0] * weight[1], 37, 3)


def test_host_code_before_and_after_the_loop():
    @kernel
    def hosted(x, y):
        flat, other = x.T.reshape(-1), (y * 2).expand(x.numel())
        out = torch.empty_like(flat)
        for t in hl.tile(flat.size(0)):
            out[t] = flat[t].sin() * other[t]
        return out.view(x.size(1), -1).softmax(1)

    agree(hosted, lambda x, y: (x.T.sin() * y * 2).softmax(1), (3, 5), 1)


VIEWS = {
    "row": lambda b: b[1],
    "column": lambda b: b.view(4, 2)[:, 1],
    "unbind": lambda b: b.unbind()[0],
    "chunk": lambda b: b.view(-1).chunk(2)[0],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_store_through_a_view_over_a_history(view):
    def stored(base, x):
        base = base.exp() + 1
        return sine_into(view(base), x)[0] * base

    def reference(base, x):
        base = base.exp() + 1
        part = view(base.detach())
        return base.as_strided(part.shape, part.stride(), part.storage_offset()).copy_(x.sin())[0] * base

    agree(stored, reference, (2, 4), 4)


def test_an_update_in_place():
    def in_place(x):
        return sine_into(y := x * 2, y)

    agree(in_place, lambda x: (x * 2).sin(), 37, twice=False)
    x = leaf()
    torch.testing.assert_close(torch.func.hessian(lambda x: in_place(x).sum())(x).diag(), -4 * (2 * x).sin())
    with pytest.raises(exc.NoDerivative, match="second derivative"):
        torch.autograd.grad(in_place(x).sum(), x, create_graph=True)


def test_views_of_one_tensor_that_are_read_and_written():
    def shifted(x):
        base = x * 1
        sine_into(base[:, 0], base[:, 1])
        sine_into(base[0], base[1])
        return base

    def reference(x):
        x = torch.cat([x[:, 1:2].sin(), x[:, 1:]], 1)
        return torch.cat([x[1:2].sin(), x[1:]])

    agree(shifted, reference, (3, 3), twice=False)


def test_inputs_that_overlap():
    @kernel
    def product(x, y):
        out = x.new_empty(x.shape)
        for i, j in hl.tile(x.shape):
            out[i, j] = x[i, j] * y[i, j]
        return out

    for cut in (
        lambda x: (x.unfold(0, 3, 1),) * 2,
        lambda x: (x[1:, None], x[:-1, None]),
        lambda x: (x.expand(2, -1),) * 2,
    ):
        agree(lambda x, cut=cut: product(*cut(x)), lambda x, cut=cut: torch.mul(*cut(x)), 9)


def test_a_tensor_that_is_read_in_two_shapes_keeps_its_hooks():
    @kernel
    def with_diagonal(x):
        flat, out = x.view(-1), x.new_empty(x.size(0))
        for t in hl.tile(x.size(0)):
            out[t] = x[t, :].sum(1) * flat[t.index * (x.size(1) + 1)]
        return out

    def doubled(x):
        (x := x.view(3, 3)).register_hook(lambda gradient: 2 * gradient)
        return x

    agree(lambda x: with_diagonal(doubled(x)), lambda x: (x := doubled(x)).sum(1) * x.diag(), 9, twice=False)


def test_a_later_loop_overwrites_what_an_earlier_one_read():
    @kernel
    def staged(x):
        first, second = torch.empty_like(x), torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            first[t] = x[t].exp()
        for t in hl.tile(x.size(0)):
            second[t] = first[x.size(0) - 1 - t.index].sin()
        for t in hl.tile(x.size(0)):
            first[t] = second[t] * x[t]
        return first

    agree(staged, lambda x: x.exp().flip(0).sin() * x, 37)
    agree(lambda x: checkpoint(staged, x, use_reentrant=False), lambda x: x.exp().flip(0).sin() * x, 37)


def test_host_code_updates_what_the_loop_saved():
    @kernel
    def reused(x):
        work, out = x.exp() + 1, torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            out[t] = work[t].sin()
        work.copy_(out)
        out /= 2
        return work + out

    agree(reused, lambda x: 1.5 * (x.exp() + 1).sin(), 37)


def test_only_results_that_depend_on_it_have_a_node():
    @kernel
    def several(x, y):
        carried, apart, chosen, stopped = (torch.empty_like(y) for _ in range(4))
        for t in hl.tile(x.size(0)):
            first, second = y[t], y[t]
            for _ in hl.tile(3, block_size=1):
                first, second = first + x[t], second * 2
            carried[t], apart[t], stopped[t] = first, second, x[t].detach()
            chosen[t] = torch.where(x[t] > 2, y[t], y[x[t].long() - 1])
        return carried, apart, chosen, stopped

    assert [each.requires_grad for each in several(leaf(), ones(4))] == [True, False, False, False]
    with torch.no_grad():
        assert not squared(leaf()).requires_grad


def test_a_saved_tensor_that_has_changed_is_noticed():
    result = squared(x := leaf() * 1)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_linear_kernel_saves_nothing_and_a_node_holds_no_tensor():
    doubled, cubed = applied(x := leaf() * 1, lambda v: 2 * v), applied(y := leaf() * 1, lambda v: v**3)
    gc.disable()
    try:
        inputs = weakref.ref(x.untyped_storage()), weakref.ref(y.untyped_storage())
        gc.collect()
        del x, y
        assert [each() is None for each in inputs] == [True, False]
        (doubled + cubed).sum().backward()
        assert inputs[1]() is None
        result = weakref.ref(softmax(leaf().view(2, 2)))
        gc.collect()
        assert result() is None
    finally:
        gc.enable()


def test_gradients_of_any_layout_are_left_alone():
    x = torch.randn(1, 6, device=DEVICE, requires_grad=True)
    for given in ones(6, 1).T, ones(1).expand(1, 6), ones(1, 7)[:, 1:], ones(1, 12)[:, ::2]:
        given = given if 0 in given.stride() else given.copy_(torch.arange(6))
        kept = given.clone()
        torch.testing.assert_close(*(torch.autograd.grad(it, x, given) for it in (softmax(x), x.softmax(1))))
        check(given, kept)


def test_saved_tensors_that_hooks_lay_out_anew():
    def offloaded(x):
        with torch.autograd.graph.saved_tensors_hooks(lambda it: it.detach().contiguous(), lambda it: it):
            return softmax(x.T[1:])

    agree(offloaded, lambda x: x.T[1:].softmax(1), (7, 5), twice=False)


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
    with pytest.raises(exc.NoDerivative):
        gather(pointers(x, first), x).sum().backward()
    with pytest.raises(exc.NoDerivative, match="stack tensor"):
        scatter(pointers(first, second), first, x)


def test_what_has_no_derivative_raises_only_when_a_gradient_reaches_it():
    @kernel
    def both(x):
        smooth, rough = torch.empty_like(x), torch.empty_like(x)
        for t in hl.tile(x.size(0)):
            smooth[t] = 3 * x[t]
            rough[t] = (x[t].view(torch.int32) + 1).view(torch.float32)
        return smooth, rough

    check(torch.autograd.grad(both(x := leaf())[0].sum(), x)[0], [3] * 4)
    with pytest.raises(exc.NoDerivative, match=r"rough\[t\] ="):
        both(x)[1].sum().backward()


def test_a_write_through_an_alias_with_another_history_is_refused():
    result = sine_into((x := leaf() * 1).detach(), x)
    with pytest.raises(exc.NoDerivative, match="no views of one"):
        result.sum().backward()


def test_a_function_keeps_its_own_backward():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return squared(x)

        @staticmethod
        def backward(ctx, gradient):
            return gradient * applied(ctx.saved_tensors[0], lambda v: 5 * v)

    (first,) = torch.autograd.grad(Square.apply(x := leaf()).sum(), x, create_graph=True)
    check(first.detach(), [5, 10, 15, 20])
    check(torch.autograd.grad(first.sum(), x)[0], [5] * 4)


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
        out = x.new_empty(2, *x.shape)
        source, first, second = x.view(-1), out[0].view(-1), out[1].view(-1)
        for t in hl.tile(source.size(0)):
            first[t] = source[t].sin()
            second[t] = source[t] / 2
        return out

    agree(both, plain := lambda x: torch.stack([x.sin(), x / 2]), (3, 5))
    torch.testing.assert_close(*(torch.func.jacrev(each)(leaf()) for each in (both, plain)))
