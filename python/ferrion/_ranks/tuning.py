"""Chooses one config for all ranks of a group.

Rank 0 runs the ordinary tuner, with its cache, clock and random numbers. Whenever that checks or times a
candidate, the other ranks are told to do the same, and each step ends in a vote: a candidate that fails
anywhere is dropped everywhere. Symmetric tensors are never cloned for use, only put back in place.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from .. import _native, exc
from .._config import Config
from .._host.distribution import Distribution
from .._journal import Journal
from .._tuning.bench import Bench, Run
from .._tuning.session import Session
from . import handle

if TYPE_CHECKING:
    from .._kernel import Kernel
    from .launch import Link

_COMPILER_PATIENCE = 10
"""How many times the group's timeout a rank waits for one that may be compiling."""


def open_session(kernel: Kernel[Any], *arguments: Any) -> Session:
    """The session that suits the kernel. It takes the arguments of `Session`."""
    kinds = {Distribution.NONE: Session, Distribution.ONE_SIDED: _UntimedSession}
    return kinds.get(kernel._started().distribution, GroupSession)(kernel, *arguments)


class _UntimedSession(Session):
    """An extra run would signal ranks that do not expect it."""

    def choose(self, **changes: Any) -> tuple[_native.Built, str]:
        return super().choose(**changes | _untimed(self._configs))


def _untimed(configs: Sequence[Config]) -> dict[str, Any]:
    return {"effort": "none", "configs": [config.to_json() for config in configs[:1]]}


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


class _GroupJournal(Journal):
    """Each rank puts back its own symmetric memory, whoever wrote it, while no kernel of the group runs."""

    def __init__(self, arguments: object, links: Sequence[Link]) -> None:
        super().__init__(arguments)
        self.meets = True
        self._control = links[0].control
        handles = dict.fromkeys(each for link in links for each in link.handles[1:])
        self.buffers = [each.get_buffer(each.rank, [each.buffer_size], torch.uint8) for each in handles]
        self._contents = [buffer.clone() for buffer in self.buffers]

    @property
    def has_writes(self) -> bool:
        """So a sample is one call on every rank."""
        return True

    def restore_tensors(self) -> None:
        self._meet()
        for place, (tensor, _) in list(self._saved.items()):
            if _is_symmetric(tensor):
                del self._saved[place]
        super().restore_tensors()
        for buffer, contents in zip(self.buffers, self._contents, strict=True):
            buffer.copy_(contents)
        self._meet()

    def _meet(self) -> None:
        if self.meets:
            self._control.handle.barrier()


def _is_symmetric(tensor: torch.Tensor) -> bool:
    return handle.registry.find(tensor.data_ptr()) is not None


def _is_signal(tensor: torch.Tensor) -> bool:
    region = handle.registry.find(tensor.data_ptr())
    if region is None:
        return False
    return region.is_pad or any(
        region.handle is each.handle for each in region.handle.group.controls.values()
    )


class _GroupBench(Bench):
    def join(self, votes: _Votes, journal: _GroupJournal) -> None:
        self._votes = votes
        self._journal = self._shared = journal

    def close(self) -> None:
        self._shared.meets = False
        super().close()
        self._votes.group.synchronize()

    def _rehearse(self, run: Run) -> tuple[Any, list[torch.Tensor]]:
        with self._votes.together("to run a candidate", launches=True):
            result, written = super()._rehearse(run)
        # What it wrote to other ranks is compared too: all have finished, and none restores before all meet.
        return result, [tensor for tensor in written if not _is_signal(tensor)]


class GroupSession(Session):
    def choose(self, **changes: Any) -> tuple[_native.Built, str]:
        self._shared = [trace.shared for trace in self._outlines[0].traces if trace.shared]
        self._votes = _Votes(self._shared[0].link)
        self._built: dict[str, _native.Built] = {}
        if self._votes.group.spans_nodes:
            changes |= _untimed(self._configs)  # A candidate that fails could not end the other nodes' waits.
        self._agree(changes)
        return self._lead(changes) if self._votes.group.board.rank == 0 else self._follow()

    def _agree(self, changes: dict[str, Any]) -> None:
        group = self._votes.group
        facts: dict[str, Any] = {
            name: [each.facts[name] for each in self._shared] for name in self._shared[0].facts
        }
        facts |= {
            "its configs": [repr(config) for config in self._configs],
            "the device": self.engine().name,
        }
        if self.gpu is not None:  # It decides which block runs which program.
            facts["its multiprocessors"] = torch.cuda.get_device_properties(self.gpu).multi_processor_count
        # Earlier kernels of a peer may write this rank's memory until the peer has got here.
        if changes.get("effort") != "none" and self._may_time():
            group.synchronize()
        group.board.agree(f"to compile `{self._kernel.name}`", facts, group.timeout)

    def _may_time(self) -> bool:
        return not (self.device.type == "cuda" and torch.cuda.is_current_stream_capturing())

    def _lead(self, changes: dict[str, Any]) -> tuple[_native.Built, str]:
        kernel, size = self._kernel, self._votes.group.size
        key = f"{size} ranks {kernel._user_key(*self._args, **self._kwargs) if kernel.key else ''!r}"
        try:
            built, origin = super().choose(**changes | {"key": key})
        except Exception as error:
            self._command("fail", type(error).__name__, getattr(error, "cause", str(error)))
            raise
        self._command("take", built.config, origin)
        try:
            return self._take(built.config, built), origin
        except exc.RankError:
            if origin != "cache" or self._votes.group.board.failure:
                raise
            return self._lead(changes | {"force": True})

    def _follow(self) -> tuple[_native.Built, str]:
        with contextlib.closing(self):
            while True:
                action, *details = self._command()
                if action == "fail":
                    kind = getattr(exc, details[0], exc.RankError)
                    raise kind(f"rank 0 found no config for `{self._kernel.name}`: {details[1]}")
                try:
                    if action == "take":
                        return self._take(details[0]), details[1]
                    (self._check if action == "check" else self._time)(*details)
                except Exception:
                    # All have voted, so rank 0 says how to go on, unless that was its last word.
                    if self._votes.group.board.failure or (action == "take" and details[1] != "cache"):
                        raise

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

    # The native tuner calls the next two, on rank 0.

    def check(self, built: _native.Built) -> None:
        self._built[built.config] = built
        with self._leading("check", built.config):
            self._check(built.config)

    def time(self, built: Sequence[_native.Built], rounds: int) -> list[list[float]]:
        configs = [each.config for each in built]
        with self._leading("time", configs, rounds):
            return self._time(configs, rounds)

    # All ranks take these steps together.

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
            self._open_bench()
        with self._votes.together("to check a candidate"):
            super().check(built)

    def _time(self, configs: list[str], rounds: int) -> list[list[float]]:
        """A sample is the slowest rank's."""
        with self._votes.together("to time candidates", launches=True):
            own = super().time([self._build(config) for config in configs], rounds)
        each_rank = self._votes.exchange("to compare times", own)
        return [
            [max(samples) for samples in zip(*times, strict=True)] for times in zip(*each_rank, strict=True)
        ]

    def _new_bench(self, *arguments: Any) -> Bench:
        bench, links = _GroupBench(*arguments), [each.link for each in self._shared]
        bench.join(self._votes, _GroupJournal([self._args, self._kwargs], links))
        return bench
