"""Each way in which ranks can fail each other ends in an error that names the rank and the cause."""

import contextlib
import os
import signal
import weakref

import ferrion
import ferrion.language as hl
import pytest
import ranks
import torch
import torch.distributed as dist
from ferrion import _debug, collectives, exc, symm_mem
from ferrion._ranks import exchange
from ranks import DEVICE, on_ranks


@ferrion.kernel(config={"block_sizes": [8]})
def total(buffer, group: hl.ProcessGroupName):
    out = torch.empty_like(buffer)
    buffers = torch.ops.symm_mem.get_remote_tensors(buffer, group)
    for tile in hl.tile(buffer.size(0)):
        hl.rank_barrier(buffer)
        out[tile] = sum(each[tile] for each in buffers)
        hl.rank_barrier(buffer, acquire=False)
    return out


@contextlib.contextmanager
def recovering(r, seconds=0.2):
    dist.barrier(r.group)
    symm_mem.set_timeout(seconds, r.group)
    yield
    symm_mem.set_timeout(ranks.TIMEOUT / 2, r.group)
    dist.barrier(r.group)
    symm_mem.reset(r.group)


def run(r, buffer):
    out = total(buffer, r.name)
    symm_mem.check(r.group)
    return out


@on_ranks(2)
def test_a_stuck_rank(r):
    buffer = r.share(torch.ones(20))
    run(r, buffer)
    with recovering(r):
        if r.rank == 0:
            with pytest.raises(
                exc.RankTimeout, match=r"program \d of rank 0 waited 0.2 s for rank 1"
            ) as caught:
                run(r, buffer)
            assert caught.value.location.text.strip() == "hl.rank_barrier(buffer)"
        dist.barrier(r.group)
        # The late rank must not take what it finds for a result.
        with pytest.raises(exc.RankTimeout, match="for rank 1"):
            run(r, buffer)
    assert run(r, buffer).tolist() == [2] * 20


@on_ranks(2)
def test_a_rank_that_never_comes_to_the_first_call(r):
    with recovering(r):
        if r.rank == 1:
            with pytest.raises(
                exc.RankTimeout, match=r"rank 1 waited 0.2 s for rank 0 to exchange an allocation"
            ):
                symm_mem.rendezvous(symm_mem.empty(3, device=DEVICE), r.group)
    assert run(r, r.share(torch.ones(20))).tolist() == [2] * 20


@on_ranks(2)
def test_ranks_that_disagree(r):
    with pytest.raises(exc.RankDisagreement, match=r"its shape: rank 0 has \[4\], and rank 1 has \[5\]"):
        symm_mem.rendezvous(symm_mem.empty(4 + r.rank, device=DEVICE), r.group)
    buffer = r.share(torch.ones(20))
    with pytest.raises(
        exc.RankDisagreement, match=r"bounds of its loop: rank 0 has \[\[0, 17\]\], and rank 1"
    ):
        total(buffer[: 17 + r.rank], r.name)
    with pytest.raises(exc.RankDisagreement, match=r"its configs: rank 0 has .*\[4\].*rank 1 has .*\[8\]"):
        total.bind((buffer, r.name)).compile_config({"block_sizes": [4 << r.rank]})
    # Once both shapes are compiled, only the barrier can tell.
    run(r, buffer), run(r, buffer[:19])
    with recovering(r, 30), pytest.raises(exc.RankDisagreement, match="another kernel, shape or config"):
        run(r, buffer[: 19 + r.rank])


@on_ranks(2)
def test_ranks_that_give_a_collective_other_shapes_or_dtypes(r):
    a, b = torch.ones(38, 24, device=DEVICE).half(), torch.ones(24, 19, device=DEVICE).half()
    calls = [
        lambda odd: collectives.matmul_reduce_scatter(a[: 37 + odd], b, r.group),
        lambda odd: collectives.all_gather_matmul(a[: 37 + odd], b, r.group),
        lambda odd: collectives.all_reduce(torch.ones(529 + 2 * odd, device=DEVICE), r.group),
        lambda odd: collectives.all_reduce(b.view(-1).to([torch.float32, torch.int32][odd]), r.group),
    ]
    for call in calls:
        call(0), call(1)
        with recovering(r, 60), pytest.raises(exc.RankDisagreement, match="another kernel, shape or config"):
            call(r.rank)
            symm_mem.check(r.group)


@on_ranks(2)
def test_an_ordinary_tensor(r):
    with pytest.raises(exc.NotSymmetric, match=f"rank {r.rank} gives an ordinary tensor of shape \\[20\\]"):
        total(torch.ones(20, device=DEVICE), r.name)
    with pytest.raises(exc.InvalidAPIUsage, match="'nowhere' is no process group"):
        total(r.share(torch.ones(20)), "nowhere")


@on_ranks(2)
def test_a_grid_too_large_for_the_pad(r):
    symm_mem.set_signal_pad_size(64)
    buffer = r.share(torch.ones(70))
    symm_mem.set_signal_pad_size(1 << 20 if DEVICE == "cpu" else 9216)
    assert symm_mem.rendezvous(buffer, r.group).signal_pad_size == 64 < exchange.cpu_pad_size
    with recovering(r, 30), pytest.raises(exc.SignalPadTooSmall, match=r"no room for program [678] of rank"):
        run(r, buffer)


@ferrion.kernel
def product_of_sums(a, b, buffer):
    for rows, columns in hl.tile(buffer.shape):
        buffer[rows, columns] = a[rows, :] @ b[:, columns]
        hl.rank_barrier(buffer)


@on_ranks(1)
def test_blocks_that_cannot_all_be_resident(r):
    a, buffer = torch.ones(128, 128, device=DEVICE).half(), r.share(torch.ones(128, 128))
    config = {"block_sizes": [128, 128], "num_warps": 4, "gpu_blocks_per_sm": 8}
    with pytest.raises(exc.InvalidConfig, match="must all be resident"):
        _debug.code(product_of_sums, (a, a, buffer), config, "sm_80", nvrtc=False)


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU's process is not killed while others map its memory")
@on_ranks(2)
def test_a_killed_rank(r):
    """The rank that dies is a child that takes rank 1's place, so the pool lives on."""
    buffer = r.share(torch.ones(20))
    run(r, buffer)
    with recovering(r, 1):
        if r.rank == 0:
            dist.barrier(r.group)
            with pytest.raises(exc.RankTimeout, match="waited 1 s for rank 1"):
                run(r, buffer)
            return_code = None
        else:
            pad = symm_mem.rendezvous(buffer, r.group).get_signal_pad(0, dtype=torch.int32)
            if (child := os.fork()) == 0:
                symm_mem.set_timeout(30, r.group)
                total(buffer, r.name)
                os._exit(0)
            while not pad[1]:
                r.dawdle()
            os.kill(child, signal.SIGKILL)
            return_code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            dist.barrier(r.group)
    assert return_code == (None, -signal.SIGKILL)[r.rank]


@on_ranks(1)
def test_torch_compile_calls_them_between_graphs(r):
    from torch.fx.experimental.proxy_tensor import make_fx

    buffer, name, graphs = r.share(torch.ones(20)), r.name, []

    @torch.compile(backend=lambda graph, _: graphs.append(str(graph.graph)) or graph)
    def step(x):
        return collectives.all_reduce(x + 1, name) * total(buffer, name)

    x = r.each(20)[0]
    assert torch.equal(step(x), x + 1) and len(graphs) == 2
    with pytest.raises(exc.Unsupported, match="`total` reaches other ranks"):
        make_fx(lambda x: total(x, name), tracing_mode="fake")(buffer)


@on_ranks("world")
def test_a_destroyed_group_is_let_go(r):
    """Gloo's threads abort a process that exits while they work."""
    group = dist.new_group()
    assert symm_mem.shares_memory(group)
    dist.barrier(r.group)
    name, alive = group.group_name, weakref.ref(group)
    dist.destroy_process_group(group)
    del group
    assert alive() is None
    with pytest.raises(exc.InvalidAPIUsage, match="is no process group"):
        symm_mem.shares_memory(name)


def test_operations_outside_a_group_or_a_kernel():
    with pytest.raises(exc.InvalidAPIUsage, match="no process group"):
        symm_mem.rendezvous(symm_mem.empty(1))
    with pytest.raises(exc.NotInsideKernel):
        hl.rank_barrier()

    @ferrion.kernel
    def hidden(x, meet):
        for _ in hl.grid(1):
            meet()
            x[0] = 1

    with pytest.raises(exc.InvalidAPIUsage, match="distributed=True"):
        hidden(torch.ones(1, device=DEVICE), hl.rank_barrier)
