"""Checks each collective against NCCL or Gloo on this machine, times both, and keeps what it finds."""

from __future__ import annotations

import functools
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .. import exc, symm_mem
from .._ranks import topology
from .._ranks.group import Group, resolve
from .._ranks.handle import registry
from ._attention import ring_attention
from ._choice import BACKEND, SHARDS, SUMS, is_mapped
from ._experts import combine, dispatch
from ._products import all_gather_matmul, matmul_reduce_scatter
from ._shards import all_gather, reduce_scatter
from ._sums import all_reduce, all_reduce_bias_rmsnorm

__all__ = ["examine"]

_BYTES = {"cpu": (16 << 10, 1 << 20, 8 << 20), "cuda": (16 << 10, 256 << 10, 2 << 20, 16 << 20, 64 << 20)}
_CHECKS, _ROUNDS, _ROUND_SECONDS, _MOST_CALLS = 4, 3, 0.01, 100


class _Case(NamedTuple):
    name: str
    operands: Sequence[Tensor]
    ours: Callable[..., Tensor]
    theirs: Callable[..., Tensor]
    algorithms: Sequence[str] = ()
    tolerance: float = 0


def _summed(x: Tensor) -> Tensor:
    dist.all_reduce(total := x.clone())
    return total


def _gathered(x: Tensor) -> Tensor:
    dist.all_gather_into_tensor(whole := x.new_empty((dist.get_world_size() * len(x), *x.shape[1:])), x)
    return whole


def _scattered(x: Tensor) -> Tensor:
    dist.reduce_scatter_tensor(own := x.new_empty((len(x) // dist.get_world_size(), *x.shape[1:])), x)
    return own


def _attended(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    k, v = (_gathered(each.movedim(2, 0).contiguous()).movedim(0, 2) for each in (k, v))
    return F.scaled_dot_product_attention(q, k, v)


def _through_experts(x: Tensor, choices: Tensor) -> Tensor:
    """Each rank has one expert, which multiplies by 1, 2 or 3."""
    tokens, routing = dispatch(x, choices[:, None], dist.get_world_size())
    return combine(tokens * (dist.get_rank() % 3 + 1), routing)


def _through_their_experts(x: Tensor, choices: Tensor) -> Tensor:
    order, sent = choices.argsort(stable=True), choices.bincount(minlength=dist.get_world_size())
    dist.all_to_all_single(received := torch.empty_like(sent), sent)
    splits = received.tolist(), sent.tolist()
    dist.all_to_all_single(tokens := x.new_empty((sum(splits[0]), x.size(1))), x[order], *splits)
    dist.all_to_all_single(back := torch.empty_like(x), tokens * (dist.get_rank() % 3 + 1), *splits[::-1])
    return back[order.argsort()]


def _cases(ranks: Group, device: torch.device, sizes: Sequence[int], has_multicast: bool) -> Iterator[_Case]:
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    generator = torch.Generator(device).manual_seed(ranks.rank)

    def whole(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        """Sums of these are exact in any order."""
        return torch.randint(-1, 2, shape, generator=generator, device=device).to(dtype)

    usable = (
        {*SUMS} - {None if has_multicast else "multimem"} if is_mapped(ranks, device, None) else {BACKEND}
    )
    sums, shards = ([each for each in known if each in usable] for known in (SUMS, SHARDS))
    for size in sizes:
        x = whole(ranks.size, size // dtype.itemsize // ranks.size)
        yield _Case("all_reduce", [x], all_reduce, _summed, sums)
        yield _Case("reduce_scatter", [x], reduce_scatter, _scattered, shards)
        yield _Case("all_gather", [x[:1]], all_gather, _gathered, shards)
    for other in (torch.float32, torch.float16) if "multimem" in sums else ():
        yield _Case(f"all_reduce, {other}", [whole(4099, dtype=other)], all_reduce, _summed, ["multimem"])
    side = max(int(max(sizes) ** 0.5) // 256 * 64, 16)
    x, square, heads = whole(side, side), whole(side, side) / side, whole(1, 4, side, 64)
    yield _Case(
        "all_reduce_bias_rmsnorm",
        [x],
        lambda x: all_reduce_bias_rmsnorm(x, None, None),
        lambda x: F.rms_norm(_summed(x), [side], eps=1e-5),
        tolerance=2e-2,
    )
    yield _Case(
        "all_gather_matmul", [x, square], all_gather_matmul, lambda a, b: _gathered(a) @ b, tolerance=2e-2
    )
    tall = whole(ranks.size * side, side)
    yield _Case(
        "matmul_reduce_scatter",
        [tall, square],
        matmul_reduce_scatter,
        lambda a, b: _scattered(a @ b),
        tolerance=2e-2,
    )
    yield _Case(
        "ring_attention", [heads, heads.flip(2), heads.flip(3)], ring_attention, _attended, tolerance=2e-2
    )
    choices = torch.randint(ranks.size, (side,), generator=generator, device=device)
    yield _Case("dispatch and combine", [x, choices], _through_experts, _through_their_experts)


class _Examination:
    def __init__(self, ranks: Group, device: torch.device) -> None:
        self.ranks, self.device = ranks, device
        self.failed: set[str] = set()
        self.fastest: topology.Fastest = {}

    def say(self, text: str) -> None:
        if self.ranks.rank == 0:
            print(text, flush=True)

    def _everyones(self, message: Any) -> list[Any]:
        return self.ranks.board.exchange("to examine the collectives", message, self.ranks.timeout)

    def believe(self, findings: topology.Findings) -> None:
        self.ranks.topologies[self.device] = self.ranks.topology(self.device)._replace(findings=findings)
        registry.links.clear()

    def _fault_of(self, case: _Case, run: Callable[..., Tensor]) -> str | None:
        """The calls follow each other at once with other data, so that a stale value shows."""
        calls = [[each.roll(call, -1) for each in case.operands] for call in range(_CHECKS)]
        wanted, fault = [case.theirs(*operands) for operands in calls], None
        try:
            results = [run(*operands) for operands in calls]
            self.ranks.check()
            for got, want in zip(results, wanted, strict=True):
                if not torch.allclose(got, want, case.tolerance, case.tolerance):
                    fault = f"its result is off by {(got - want).abs().max():g}"
        except exc.Base as error:
            fault = error.cause
        faults = [f"on rank {rank}, {each}" for rank, each in enumerate(self._everyones(fault)) if each]
        if faults:
            self.ranks.reset()
        return faults[0] if faults else None

    def _seconds(self, run: Callable[[], object]) -> float:
        """The median of the slowest rank's times, with the host's overhead."""

        def sample(calls: int) -> float:
            start = time.perf_counter()
            for _ in range(calls):
                run()
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            return float(max(self._everyones((time.perf_counter() - start) / calls)))

        calls = min(int(_ROUND_SECONDS / min(sample(1), sample(2))) + 1, _MOST_CALLS)
        return statistics.median(sample(calls) for _ in range(_ROUNDS))

    def examine(self, case: _Case) -> None:
        size, times = case.operands[0].nbytes, {}
        theirs = self._seconds(lambda: case.theirs(*case.operands))
        for algorithm in case.algorithms or [""]:
            run = functools.partial(case.ours, algorithm=algorithm) if algorithm else case.ours
            title = f"{case.name:26}{size:>12,} {algorithm:9}"
            if fault := self._fault_of(case, run):
                self.failed.add(algorithm or case.name)
                self.say(f"FAILED   {title} {fault}")
                continue
            ours = times[algorithm] = self._seconds(functools.partial(run, *case.operands))
            self.say(f"ok       {title}{ours * 1e6:12.1f}{theirs * 1e6:12.1f}{theirs / ours:10.2f}")
        if case.name.isidentifier() and case.algorithms and times:
            self.fastest.setdefault(case.name, []).append((size, min(times, key=times.__getitem__)))


def _report(device: torch.device, sizes: Sequence[int]) -> bool:
    ranks = resolve()
    doctor, found = _Examination(ranks, device), ranks.topology(device)
    has_multicast = False
    if (
        device.type == "cuda"
        and is_mapped(ranks, device, None)
        and torch.cuda.get_device_capability(device) >= (9, 0)
    ):
        has_multicast = bool(symm_mem.rendezvous(symm_mem.empty(1, device=device)).multicast_ptr)
    link = (
        found.obstacle or f"they share memory, {'with' if has_multicast else 'without'} a multicast mapping"
    )
    doctor.say(f"ranks    {ranks.size} on {device.type}, on {len(ranks.nodes)} node(s): {link}")
    theirs = f"{dist.get_backend()}, us"
    doctor.say(f"{'bytes':>47}{'Ferrion, us':>22}{theirs:>12}{'speed-up':>10}")
    doctor.believe(topology.Findings(has_multicast))
    try:
        for case in _cases(ranks, device, sizes, has_multicast):
            doctor.examine(case)
    finally:
        doctor.believe(found.findings)
    # An algorithm that has failed at any size is never chosen.
    fastest = {
        name: [(size, BACKEND if best in doctor.failed else best) for size, best in rows]
        for name, rows in doctor.fastest.items()
    }
    doctor.believe(topology.Findings(has_multicast and "multimem" not in doctor.failed, fastest))
    if ranks.rank == 0 and not found.obstacle and (path := topology.save(ranks.topology(device))):
        doctor.say(f"saved    the fastest algorithm for each size, in {path}")
    return not doctor.failed


def examine(device: torch.device | str | None = None, sizes: Sequence[int] | None = None) -> bool:
    """All ranks of the world call it, and rank 0 prints. `sizes` are the bytes at which algorithms are
    compared.

    Without a process group it makes one, from the variables of `torchrun`.
    """
    is_own, kind = (
        not dist.is_initialized(),
        torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu")).type,
    )
    if is_own:
        has_own_gpu = kind == "cuda" and torch.cuda.device_count() >= int(
            os.environ.get("LOCAL_WORLD_SIZE", 1)
        )
        if kind == "cuda":
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        if not has_own_gpu:
            os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
        dist.init_process_group("nccl" if has_own_gpu else "gloo")
    try:
        return _report(torch.empty(0, device=kind).device, sizes or _BYTES[kind])
    except (exc.Base, OSError) as error:
        print(f"FAILED   rank {dist.get_rank()}: {error}", flush=True)
        return False
    finally:
        if is_own:
            dist.destroy_process_group()
