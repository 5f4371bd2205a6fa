"""Users' distributed kernels under `torch.compile(fullgraph=True)`."""

import traceback

import ferrion
import ferrion.language as hl
import pytest
import torch
from ferrion import collectives, exc, nvshmem, symm_mem
from ranks import BACKEND, DEVICE, on_ranks
from test_faults import total
from torch.fx.experimental.proxy_tensor import make_fx


def compiled(function, **options):
    return torch.compile(function, **{"fullgraph": True, "backend": BACKEND} | options)


@ferrion.kernel(config={"block_sizes": [8]})
def push_right(x, inbox, seen, call, group: hl.ProcessGroupName):
    inboxes = symm_mem.get_remote_tensors(inbox, group)
    for tile in hl.tile(x.size(0)):
        hl.rank_barrier(inbox)
        inboxes[(nvshmem.my_pe() + 1) % nvshmem.n_pes()][tile] = x[tile] + call
        hl.rank_barrier(inbox)
        seen[tile] = seen[tile] + inbox[tile]


@on_ranks(2)
def test_the_graph_may_fill_what_other_ranks_read(r):
    @compiled
    def step(x, buffer):
        first = total(buffer.copy_(x), r.name)
        buffer.mul_(2)
        return collectives.all_reduce(first, r.group) + total(buffer, r.name) + buffer

    x = r.each(20).round()
    for call, buffer in enumerate([r.share(torch.zeros(20)), r.share(torch.zeros(20))] * 2):
        got = step(x[r.rank] + call, buffer)
        assert torch.equal(got, 4 * (x + call).sum(0) + 2 * (x[r.rank] + call))
        assert torch.equal(buffer, 2 * (x[r.rank] + call))


@on_ranks(2)
def test_the_graph_may_read_what_other_ranks_write(r):
    """No result of the first call is used, and its number changes without another graph."""
    inbox, x, seen = r.share(torch.zeros(20)), r.each(20).round(), torch.zeros(20, device=DEVICE)

    @compiled
    def step(x, call):
        push_right(x, inbox, torch.zeros_like(x), call, r.name)
        push_right(-x, inbox, seen, call, r.name)
        return inbox * 2

    with torch._dynamo.config.patch(recompile_limit=2):
        for call in range(2, 6):
            r.dawdle()
            assert torch.equal(step(x[r.rank].clone(), call), 2 * (call - x[r.left]))
    assert torch.equal(seen, 14 - 4 * x[r.left])


@on_ranks(2)
def test_what_a_graph_cannot_order_runs_between_graphs(r):
    inbox, x = r.share(torch.ones(20)), r.each(20).round()

    def step(x):
        before = inbox + 1
        push_right(x, inbox, torch.zeros_like(x), 0, r.name)
        return before + inbox

    with pytest.raises(torch._dynamo.exc.Unsupported) as caught:
        compiled(step)(x[r.rank].clone())
    assert "symmetric memory that other ranks write" in "".join(traceback.format_exception(caught.value))
    assert torch.equal(compiled(step, fullgraph=False)(x[r.rank].clone()), 2 + x[r.left])
    with pytest.raises(exc.Unsupported, match="`total` reaches other ranks"):
        make_fx(lambda x: total(x, r.name), tracing_mode="fake")(inbox)


@ferrion.kernel(config={"block_sizes": [8]})
def sum_through(x, buffer, group: hl.ProcessGroupName):
    out = torch.empty_like(x)
    buffers = symm_mem.get_remote_tensors(buffer, group)
    for tile in hl.tile(x.size(0)):
        buffer[tile] = x[tile]
        hl.rank_barrier(buffer)
        out[tile] = sum(each[tile] for each in buffers)
        hl.rank_barrier(buffer, acquire=False)
    return out


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(context, x, buffer, name):
        context.rest = buffer, name
        return sum_through(x, buffer, name)

    @staticmethod
    def backward(context, gradient):
        return sum_through(gradient, *context.rest), None, None


@on_ranks(2)
def test_gradients(r):
    buffer, x, name = r.share(torch.zeros(20)), r.each(20).round(), r.name
    own = x[r.rank].clone().requires_grad_()
    compiled(lambda x: Sum.apply(x, buffer, name).square())(own).sum().backward()
    assert torch.equal(own.grad, 4 * x.sum(0))
    with pytest.raises(exc.NoDerivative, match="sum_through"):
        compiled(lambda x: sum_through(x, buffer, name) + x)(own).sum().backward()
