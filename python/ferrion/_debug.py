"""Tools for working on the compiler. Nothing here is public.

Each takes a kernel or a plain function, and example arguments. With `target="sm_80"` or `"sm_90"` no GPU is
needed, and meta tensors will do unless something is run.
"""

from __future__ import annotations

import contextlib
import copy
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from . import _backend, _native
from ._config import Config, ConfigLike
from ._guards import Trace
from ._kernel import Kernel
from ._tuning.ahead import session_for
from ._tuning.session import Session


class Code(NamedTuple):
    """One root loop as compiled. The fields from `threads` on are for GPUs."""

    source: str
    threads: int = 0
    shared_bytes: int = 0
    cubin: bytes = b""
    log: str = ""
    registers: int = 0
    spilled_bytes: int = 0

    @classmethod
    def of(cls, executable: _native.Executable) -> Code:
        threads, shared_bytes = executable.block or (0, 0)
        cubin, log, registers, spilled_bytes = executable.cubin or (b"", "", 0, 0)
        return cls(executable.source, threads, shared_bytes, cubin, log, registers, spilled_bytes)


class Outcome(NamedTuple):
    config: Config
    roots: list[Code]
    error: BaseException | None = None
    seconds: float = math.inf

    def __str__(self) -> str:
        if self.error:
            return f"    failed  {self.config!r}: {self.error!r:.300}"
        time = f"{self.seconds * 1e6:7.1f} us" if self.seconds < math.inf else "  compiled"
        use = "".join(
            f" [{code.threads}t {code.registers}r {code.spilled_bytes}spill {code.shared_bytes >> 10}K]"
            for code in self.roots
            if code.cubin
        )
        return f"{time}{use}  {self.config!r}"


@contextlib.contextmanager
def engine(mode: str) -> Iterator[None]:
    """Inside it, all kernels run on "native", "interpreter", a target such as "sm_90" or "gfx942", or
    "triton", which `_backend.backend_for` describes.
    """
    outer = _backend.forced_mode
    try:
        _force(mode)
        yield
    finally:
        _force(outer)


def _force(mode: str | None) -> None:
    _backend.forced_mode = mode
    _native.set_salt(hash(mode) % (1 << 64) if mode else 0)


def code(
    fn: Callable[..., Any],
    args: Sequence[Any],
    config: ConfigLike | None = None,
    target: str | None = None,
    nvrtc: bool = True,
) -> list[Code]:
    """Each root loop under `config`, or else under the kernel's own or the cost model's."""
    configs = _kernel(fn).configs[:1] if config is None else [config]
    built = _tuner(fn, args, configs, target, nvrtc)[1].choose()[0]
    return [Code.of(executable) for executable in built.executables]


def traces(fn: Callable[..., Any], args: Sequence[Any]) -> Sequence[Trace]:
    return session_for(_kernel(fn), tuple(args)).first_outline.traces


def ir(fn: Callable[..., Any], args: Sequence[Any]) -> list[str]:
    """Each root loop as traced, in the IR's text form."""
    return [_native.ir_text(trace.kernel) for trace in traces(fn, args)]


def candidates(fn: Callable[..., Any], args: Sequence[Any], target: str | None = None) -> list[Config]:
    return [Config.from_json(text) for text in _tuner(fn, args, (), target)[1].configs()]


def neighbours(
    fn: Callable[..., Any], args: Sequence[Any], config: ConfigLike, target: str | None = None
) -> list[Config]:
    texts = _tuner(fn, args, (), target)[1].configs(Config.from_dict(config).to_json())
    return [Config.from_json(text) for text in texts]


def sweep(
    fn: Callable[..., Any],
    args: Sequence[Any],
    configs: Sequence[ConfigLike] | None = None,
    target: str | None = None,
    rounds: int | None = None,
    baseline: Callable[..., Any] | None = None,
) -> list[Outcome]:
    """Compiles `configs` (by default all candidates) in parallel, and gives their outcomes in order.

    Unless `rounds` is 0, as it is by default with a `target`, each is also checked against `baseline(*args)`
    or the first, and timed that many times side by side.
    """
    configs = candidates(fn, args, target) if configs is None else configs
    rounds = (0 if target else 10) if rounds is None else rounds
    kernel = _kernel(fn)
    if baseline:
        kernel = Kernel(kernel.fn, settings=copy.copy(kernel.settings))
        kernel.settings.autotune_baseline_fn = baseline
    session, tuner = _tuner(kernel, args, configs, target, nvrtc=True)
    outcomes, runnable = [], {}
    with contextlib.closing(session):
        rounds = rounds if rounds and session.prepare() else 0
        for index, (config, built) in enumerate(zip(configs, tuner.build_all(), strict=True)):
            outcome = Outcome(Config.from_dict(config), [])
            try:
                if isinstance(built, BaseException):
                    raise built
                outcome.roots.extend(map(Code.of, built.executables))
                if rounds:
                    session.check(built)
                    runnable[index] = built
            except Exception as error:
                outcome = outcome._replace(error=error)
            outcomes.append(outcome)
        times = session.time(list(runnable.values()), rounds) if runnable else []
    for index, seconds in zip(runnable, times, strict=True):
        outcomes[index] = outcomes[index]._replace(seconds=statistics.median(seconds))
    return outcomes


def compiled_variants(kernel: Kernel[Any]) -> int:
    """How many different pieces of code its calls have used."""
    return len({each.source for binding in kernel.bindings.values() for each in binding.executables.values()})


def _kernel(fn: Callable[..., Any]) -> Kernel[Any]:
    return fn if isinstance(fn, Kernel) else Kernel(fn)


def _tuner(
    fn: Callable[..., Any],
    args: Sequence[Any],
    configs: Sequence[ConfigLike],
    target: str | None,
    nvrtc: bool = False,
) -> tuple[Session, _native.Tuner]:
    session = session_for(_kernel(fn), tuple(args), [Config.from_dict(config) for config in configs])
    kernels, chosen = [trace.kernel for trace in session.first_outline.traces], None
    if target:
        settings = _kernel(fn).settings
        chosen = _backend.backend_for(torch.device("cpu"), target, nvrtc, settings=settings, kernels=kernels)
    return session, session.tuner(chosen, effort="none")
