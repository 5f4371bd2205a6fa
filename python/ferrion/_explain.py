"""`ferrion.explain`: what the compiler made of a kernel, as text."""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from . import _native
from ._autograd.explained import derived_kernels
from ._compiled import Compiled, configs_for
from ._config import ConfigLike
from ._kernel import Kernel
from ._settings import require_known
from ._tensors import as_arguments
from ._tuning.ahead import program_text
from ._tuning.report import duration

EXTRAS = ("program", "ir", "stages", "source", "configs")
_TIMED_CALLS = 11
_UNKNOWN = (0.0, 0.0, 0.0, 0.0, 0.0, "")
_ORIGINS = {
    "given": "given",
    "table": "from the kernel's table",
    "model": "the cost model's choice",
    "provisional": "untuned: a call would tune it first",
    "cache": "tuned earlier",
    "search": "tuned now",
}


def explain(
    kernel: Kernel[Any],
    args: Sequence[Any],
    *,
    config: ConfigLike | None = None,
    target: str | None = None,
    show: Collection[str] = (),
    tune: bool = False,
) -> str:
    """The kernel's config, its resources, what bounds its speed, and the fast paths of each line.

    `show` adds any of "program", "ir", "stages", "source" and "configs". `target`, such as "sm_90", explains
    the code for a GPU that need not be here. Nothing runs unless `tune` is set.
    """
    show, args = require_known("part of a report", show, EXTRAS), as_arguments(args)
    compiled = Compiled.of(kernel, args, configs_for(kernel, args, config), target, tune=tune)
    lines = [f"{kernel.name} on {compiled.hardware}", f"Config ({_ORIGINS[compiled.origin]}):"]
    lines += [f"  {compiled.built.config}", *_config_space(compiled, "configs" in show)]
    lines += ["", "Program:", program_text(kernel, args, compiled.values)] if "program" in show else []
    roots = zip(kernel.host_code.locations, compiled.traces, compiled.built.executables, strict=True)
    for location, trace, executable in roots:
        lines += ["", f"Loop at {location.file}:{location.line}"]
        lines += _loop(compiled.backend, trace.kernel, executable, show)
    for heading, ir, code, own in derived_kernels(kernel, args, compiled.built, compiled.backend):
        lines += ["", heading]
        lines += [f"  Config ({_ORIGINS[own.origin]}): {own.to_json()}"] if own is not None else []
        lines += _loop(compiled.backend, ir, code, show) if ir and code else []
    return "\n".join(lines + (_measured(compiled) if tune and not target else []))


def _loop(
    backend: _native.Backend, kernel: _native.IrKernel, executable: _native.Executable, show: Collection[str]
) -> list[str]:
    lines = [f"  {line}" for line in (*executable.resources, *_speed(backend, kernel, executable))]
    lines += _remarks(executable, kernel)
    lines += ["", "Tile IR:", kernel.whole_text().rstrip()] if "ir" in show else []
    for name, text in executable.stages(backend, kernel) if "stages" in show else ():
        lines += ["", f"After {name}:", text.rstrip()]
    return lines + (["", "Source:", executable.source.rstrip()] if "source" in show else [])


def _speed(
    backend: _native.Backend, kernel: _native.IrKernel, executable: _native.Executable
) -> Iterator[str]:
    """What bounds a root loop, how far the cost model puts it from that, and how it is split."""
    seconds, size, memory, flops, compute, limit = _native.estimate(backend, kernel, executable) or _UNKNOWN
    if memory:
        needs = f"{size / 1e6:.3g} MB take {duration(memory)} at {size / memory / 1e9:,.0f} GB/s"
        if compute:
            needs += (
                f"; {flops / 1e9:.3g} GFLOP take {duration(compute)} at {flops / compute / 1e12:.3g} TFLOP/s"
            )
        yield f"Bound by {'memory' if memory >= compute else 'arithmetic'}: {needs}"
        seconds, bound = max(seconds, memory, compute), max(memory, compute)
        yield f"Expected: {duration(seconds)}, {seconds / bound:.1f} times the bound, limited by {limit}"
    parts, obstacle = _native.splitting(kernel, executable)
    if parts > 1 and not obstacle:
        yield f"Its loops are split into {parts} parts"
    elif obstacle and (parts > 1 or "programs" in limit):
        yield f"It cannot be split: {obstacle}"


def _measured(compiled: Compiled) -> list[str]:
    loops, session = zip(compiled.traces, compiled.built.executables, strict=True), compiled.session
    estimates = [_native.estimate(compiled.backend, trace.kernel, code) or _UNKNOWN for trace, code in loops]
    bound = sum(max(memory, compute) for _, _, memory, _, compute, _ in estimates)
    with contextlib.closing(session), contextlib.suppress(_native.Untunable):
        if bound and compiled.origin in ("search", "cache") and session.prepare():
            session.check(compiled.built)
            seconds = sorted(session.time([compiled.built], _TIMED_CALLS)[0])[_TIMED_CALLS // 2]
            return ["", f"Measured: {duration(seconds)} for the call, {seconds / bound:.1f} times the bound"]
    return []


def _config_space(compiled: Compiled, in_full: bool) -> Iterator[str]:
    candidates = compiled.session.tuner(compiled.backend, configs=[]).configs()
    values: dict[str, dict[str, Any]] = {}
    for key, value in (item for text in candidates for item in json.loads(text).items()):
        parts = enumerate(value) if key == "block_sizes" else [(None, value)]
        for index, part in parts:
            values.setdefault(key if index is None else f"{key}[{index}]", {})[json.dumps(part)] = part
    yield f"Tuning starts from {len(candidates)} candidates:"
    for key, found in values.items():
        order = sorted(found, key=lambda text: (len(text), text))
        yield f"  {key}: {', '.join(order)}"
    if in_full:
        yield "In the cost model's order:"
        yield from (f"  {text}" for text in candidates)


def _remarks(executable: _native.Executable, kernel: _native.IrKernel) -> Iterator[str]:
    texts = dict(reversed(kernel.lines()))
    limits = [(line, False, f"a block size is not free: {cause}") for line, cause in kernel.size_limits()]
    remarks = sorted(dict.fromkeys([*limits, *executable.remarks]), key=lambda remark: remark[0])
    for line, group in itertools.groupby(remarks, key=lambda remark: remark[0]):
        yield f"  {line}: {texts.get(line, '').strip()}" if line else "  In all:"
        yield from (f"      {'took  ' if taken else 'missed'}  {text}" for _, taken, text in group)
