"""Ranks as streams of one GPU, which unlike processes really overlap. On the CPU they are threads."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from ferrion import collectives
from ferrion._ranks import group as groups
from ferrion._ranks import handle as handles
from ferrion._ranks.board import Board
from ferrion.collectives import _workspace
from ranks import COLLECTIVES

pytestmark = pytest.mark.usefixtures("native")


class RegistryOfTheRank(threading.local):
    """Each rank has a table of its own, as it would in a process of its own."""

    def __getattr__(self, name):
        return getattr(vars(self)["current"], name)


class LocalRank:
    def __init__(self, rank, memory, registry):
        workspaces, pads, controls = memory
        self._registry, self._table = registry, handles.Registry()
        self._stream = torch.cuda.Stream() if pads[0].is_cuda else None
        self.group = groups.Group(
            f"rank {rank} in one process", rank, len(pads), Board(dist.HashStore(), 0, 1)
        )
        self.workspace = workspaces[rank]
        with self.acting():
            self.group.controls[pads[0].device] = groups.Control(self.group, controls)
            self._table.add(handles.Handle(self.group, workspaces, pads))

    @contextlib.contextmanager
    def acting(self):
        self._registry.current = self._table
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            yield


@pytest.fixture
def make_ranks(device, monkeypatch):
    registry = RegistryOfTheRank()
    for module in ("handle", "group", "allocations"):
        monkeypatch.setattr(f"ferrion._ranks.{module}.registry", registry)
    monkeypatch.setattr(groups, "_groups", {})
    monkeypatch.setattr(_workspace, "_kept", {})

    def make(size):
        sizes = (1 << 20, 1 << 16, groups.CONTROL_BYTES)
        memory = [
            [torch.zeros(count, dtype=torch.uint8, device=device) for _ in range(size)] for count in sizes
        ]
        return [LocalRank(rank, memory, registry) for rank in range(size)]

    return make


def run_together(ranks, step, calls):
    """Gives each rank's results. `step(rank, call)` must not allocate anything new after its first call."""
    # Loading a module waits for running kernels, so each rank first runs alone and gives up at once.
    for rank in ranks:
        with rank.acting(), rank.group.within(0), pytest.MonkeyPatch.context() as patch:
            patch.setattr(groups.Control, "check", lambda _: None)
            results = [step(rank, 0) for _ in range(calls if rank.workspace.is_cuda else 1)]
            del results
    ranks[0].group.synchronize()
    for rank in ranks:
        rank.group.clear_own_signals()
        rank.group.set_timeout(20)

    def work(rank):
        with rank.acting():
            return [step(rank, call) for call in range(calls)]

    with ThreadPoolExecutor(len(ranks)) as pool:
        results = list(pool.map(work, ranks))
    for rank in ranks:
        rank.group.check()
    return results


@pytest.mark.parametrize("size", [4])
def test_collectives_overlap(make_ranks, device, size, monkeypatch):
    for kernel in COLLECTIVES:
        monkeypatch.setattr(kernel.settings, "autotune_effort", "none")
    ranks, calls = make_ranks(size), 250
    x = torch.randint(-3, 4, (calls, size, 16, 256), device=device).float()
    weight, b = torch.ones(256, device=device), torch.randint(-3, 4, (256, 32), device=device).float()

    def step(rank, call):
        own, options = x[call, rank.group.rank], {"group": rank.group.name, "workspace": rank.workspace}
        return (
            collectives.all_reduce(own, algorithm="one_shot", **options),
            collectives.all_reduce(own, algorithm="two_shot", **options),
            collectives.all_reduce_bias_rmsnorm(own, None, weight, algorithm="two_shot", **options),
            collectives.matmul_reduce_scatter(own, b, **options),
            collectives.all_gather_matmul(own, b, **options),
        )

    total = x.sum(1)
    for rank, results in enumerate(run_together(ranks, step, calls)):
        want = [total, total, torch.nn.functional.rms_norm(total, [256], weight, 1e-5)]
        want += [(total @ b).chunk(size, 1)[rank], x.flatten(1, 2) @ b]
        torch.testing.assert_close([torch.stack(each) for each in zip(*results, strict=True)], want)
