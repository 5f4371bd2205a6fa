"""Chooses one config for all ranks of a group.

Rank 0 runs the ordinary tuner, with its cache, clock and random numbers. Whenever that checks or times a
candidate, the other ranks are told to do the same, and each step ends in a vote: a candidate that fails
anywhere is dropped everywhere. Symmetric tensors are never cloned for use, only put back in place.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from .. import _native, exc
from .._config import Config
from .._definition import Definition
from .._host.distribution import Distribution
from .._ranks import group as groups
from .._ranks import handle
from .._ranks.launch import Link
from .._record.private import PrivateMemory
from .._record.recorder import unrecorded
from .bench import Bench, Candidate
from .outline import Choice
from .session import Session, is_capturing

_COMPILER_PATIENCE = 10
"""How many times the group's timeout a rank waits for one that may be compiling."""


def session_kind(kernel: Definition) -> type[Session]:
    kinds = {Distribution.NONE: Session, Distribution.ONE_SIDED: _UntimedSession}
    return kinds.get(kernel.host_code.distribution, GroupSession)


class _UntimedSession(Session):
    """An extra run would signal ranks that do not expect it."""

    def choose(self, **changes: Any) -> Choice:
        return super().choose(**changes | self.untimed())


@contextlib.contextmanager
def _with_barriers() -> Iterator[None]:
    """A rehearsal of host code leaves barriers out, but those of tuning itself are real."""
    before, handle.rehearsal.is_running = handle.rehearsal.is_running, False
    try:
        yield
    finally:
        handle.rehearsal.is_running = before


class _Votes:
    def __init__(self, link: Link) -> None:
        self.group, self.control = link.group, link.control

    def exchange(self, topic: str, message: Any = None) -> list[Any]:
        return self.group.board.exchange(topic, message, self.group.timeout * _COMPILER_PATIENCE)

    @contextlib.contextmanager
    def together(self, topic: str, launches: bool = False) -> Iterator[None]:
        """Raises on every rank if the body does on any."""
        failure = None
        try:
            yield
            if launches:
                self.group.check()
        except Exception as error:
            failure = error
            if launches:
                # After a fault of the GPU even this fails, and the others wait for their deadline.
                with contextlib.suppress(RuntimeError):
                    self.control.abort()
        votes = self.exchange(
            topic, failure and [type(failure).__name__, getattr(failure, "cause", str(failure))]
        )
        failed = [(rank, *vote) for rank, vote in enumerate(votes) if vote]
        if not failed:
            return
        is_fatal = any(kind == exc.AutotuneError.__name__ for _, kind, _ in failed)
        if launches and not is_fatal:
            self.group.clear_signals(self.group.timeout * _COMPILER_PATIENCE)
        if failure and isinstance(failure, exc.AutotuneError) == is_fatal:
            raise failure
        cause = "; ".join(f"rank {rank} failed {topic}: {kind}: {text}" for rank, kind, text in failed)
        raise exc.AutotuneError(cause) if is_fatal else exc.RankError(cause, "See that rank's own error.")


class _GroupMemory(PrivateMemory):
    """Each rank puts back its own symmetric memory, whoever wrote it, while no kernel of the group runs."""

    def __init__(self, links: Sequence[Link]) -> None:
        super().__init__()
        self._control, self.owes_a_meeting = links[0].control, False
        handles = dict.fromkeys(each for link in links for each in link.handles[1:])
        buffers = [each.get_buffer(each.rank, [each.buffer_size], torch.uint8).data for each in handles]
        self._saved = [(buffer, buffer.clone()) for buffer in buffers]

    def own(self, storage: torch.UntypedStorage, span: range) -> None:
        if handle.registry.find(storage.data_ptr() + span.start) is None:
            super().own(storage, span)

    def reset(self, storages: Iterable[torch.UntypedStorage] | None = None) -> bool:
        self.before_step(launches=False)
        self._meet()
        super().reset(storages)
        self._put_back()
        self._meet()
        return True  # So a sample is one call on every rank.

    def is_compared(self, storage: torch.UntypedStorage, span: range) -> bool:
        """Signals are not, nor is a multicast mapping. Other ranks' memory is: all have finished, and none
        resets before all meet.
        """
        region = handle.registry.find(storage.data_ptr() + span.start)
        if region is None:
            return True
        is_control = any(region.handle is each.handle for each in groups.of(region.handle).controls.values())
        return not (is_control or region.is_pad or region.owner == handle.EVERY_RANK)

    def before_step(self, launches: bool) -> None:
        """All ranks meet once after each launch, as late as they can so that it is not timed."""
        if self.owes_a_meeting:
            self._meet()
        self.owes_a_meeting = launches

    def _meet(self) -> None:
        with _with_barriers(), unrecorded():
            self._control.handle.barrier()

    def close(self) -> None:
        self._put_back()
        super().close()
        if self._saved:
            self._saved = []
            self._control.group.synchronize()

    def _put_back(self) -> None:
        for buffer, contents in self._saved:
            buffer.copy_(contents)


class _GroupBench(Bench):
    def __init__(self, votes: _Votes, memory: _GroupMemory, *others: Any) -> None:
        super().__init__(memory, *others)
        self._votes, self._shared = votes, memory

    def run(self, work: Callable[[], Any]) -> Any:
        with self._together("to run a candidate"):
            return super().run(work)

    def time(self, candidates: Sequence[Candidate], rounds: int) -> list[list[float]]:
        with self._together("to time candidates"):
            return super().time(candidates, rounds)

    @contextlib.contextmanager
    def _together(self, topic: str) -> Iterator[None]:
        with self._votes.together(topic, launches=True):
            self._shared.owes_a_meeting = False
            yield
            self._shared.before_step(launches=False)
            self._native.wait()


class GroupSession(Session):
    def choose(self, **changes: Any) -> Choice:
        self._shared = [trace.shared for trace in self.first_outline.traces if trace.shared]
        self._votes = _Votes(self._shared[0].link)
        self._built: dict[str, _native.Built] = {}
        if len(self._votes.control.handle.mapped_ranks) < self._votes.group.size:
            changes |= self.untimed()  # A candidate that fails could not end the other ranks' waits.
        with _with_barriers():
            self._agree(changes)
            return self._lead(changes) if self._votes.group.board.rank == 0 else self._follow()

    def _agree(self, changes: dict[str, Any]) -> None:
        group = self._votes.group
        facts: dict[str, Any] = {
            name: [each.facts[name] for each in self._shared] for name in self._shared[0].facts
        }
        facts |= {
            "its configs": [repr(config) for config in self._configs],
            "the device": self.backend().name,
        }
        if self.gpu is not None:  # It decides which block runs which program.
            facts["its multiprocessors"] = torch.cuda.get_device_properties(self.gpu).multi_processor_count
        # Earlier kernels of a peer may write this rank's memory until the peer has got here.
        if changes.get("effort") != "none" and not is_capturing(self.gpu):
            group.synchronize()
        group.board.agree(f"to compile `{self._kernel.name}`", facts, group.timeout)

    def _lead(self, changes: dict[str, Any]) -> Choice:
        try:
            choice = super().choose(**changes | {"key": f"{self._votes.group.size} ranks {self._user_key()}"})
        except Exception as error:
            self._command("fail", type(error).__name__, getattr(error, "cause", str(error)))
            raise
        self._command("take", choice.built.config, choice.config.origin)
        try:
            self._take(choice.built.config, choice.built)
        except exc.RankError:
            if choice.config.origin != "cache" or self._votes.group.board.failure:
                raise
            return self._lead(changes | {"force": True})
        return choice

    def _follow(self) -> Choice:
        steps: dict[str, Any] = {"prepare": self._prepare, "check": self._check, "time": self._time}
        with contextlib.closing(self):
            while True:
                action, *details = self._command()
                if action == "fail":
                    kind = getattr(exc, details[0], exc.RankError)
                    raise kind(f"rank 0 found no config for `{self._kernel.name}`: {details[1]}")
                try:
                    if action == "take":
                        built = self._take(details[0])
                        break
                    steps[action](*details)
                except Exception:
                    # All have voted, so rank 0 says how to go on, unless that was its last word.
                    if self._votes.group.board.failure or (action == "take" and details[1] != "cache"):
                        raise
        self._warn_of_disagreements()
        return self.choice(built, details[1])

    def _command(self, *command: Any) -> Any:
        return self._votes.exchange(f"to tune `{self._kernel.name}`", command)[0]

    @contextlib.contextmanager
    def _leading(self, *command: Any) -> Iterator[None]:
        try:
            self._command(*command)
            yield
        except exc.RankError as error:
            if self._votes.group.board.failure:
                raise exc.AutotuneError(error.cause) from error  # Any other error would only drop a config.
            raise

    # The native tuner calls the next three, on rank 0.

    def prepare(self) -> bool:
        with self._leading("prepare"):
            return self._prepare()

    def check(self, built: _native.Built) -> None:
        self._built[built.config] = built
        with self._leading("check", built.config):
            self._check(built.config)

    def time(self, built: Sequence[_native.Built], rounds: int) -> list[list[float]]:
        configs = [each.config for each in built]
        with self._leading("time", configs, rounds):
            return self._time(configs, rounds)

    # All ranks take these steps together.

    def _prepare(self) -> bool:
        with self._votes.together("to prepare for tuning"):
            is_ready = super().prepare()
        return all(self._votes.exchange("to start tuning", is_ready))

    def _build(self, config: str) -> _native.Built:
        if config not in self._built:
            self._built[config] = self.tuner(configs=[config], effort="none").choose()[0]
        built: _native.Built = self._built[config]
        return built

    def _take(self, config: str, built: _native.Built | None = None) -> _native.Built:
        with self._votes.together(f"to compile {Config.from_json(config)!r}"):
            self.close()
            built = built or self._build(config)
        return built

    def _check(self, config: str) -> None:
        with self._votes.together("to compile a candidate"):
            built = self._build(config)
        with self._votes.together("to check a candidate"):
            super().check(built)

    def _time(self, configs: list[str], rounds: int) -> list[list[float]]:
        """A sample is the slowest rank's."""
        own = super().time([self._build(config) for config in configs], rounds)
        each_rank = self._votes.exchange("to compare times", own)
        return [
            [max(samples) for samples in zip(*times, strict=True)] for times in zip(*each_rank, strict=True)
        ]

    def _new_bench(self) -> Bench:
        memory = self._memory = _GroupMemory([each.link for each in self._shared])
        return _GroupBench(self._votes, memory, self._settings, self.device, self._args)
