"""`ferrion.explain`: what the compiler made of a kernel, as text."""

from __future__ import annotations

import itertools
import json
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from . import _native, exc
from ._compiled import Compiled, configs_for
from ._config import ConfigLike
from ._kernel import Kernel
from ._tuning.ahead import program_text

EXTRAS = ("program", "ir", "stages", "source", "configs")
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
    """The kernel's config, the resources that it uses, and the fast paths that each line took and missed.

    `show` adds any of "program", "ir", "stages", "source" and "configs". `target`, such as "sm_90", explains
    the code for a GPU that need not be here. Nothing runs unless `tune` is set.
    """
    show, args = [show] if isinstance(show, str) else show, tuple(args)
    if unknown := sorted(set(show) - set(EXTRAS)):
        raise exc.InvalidAPIUsage(f"{unknown[0]!r} cannot be shown", f"Choose from {', '.join(EXTRAS)}.")
    compiled = Compiled.of(kernel, args, configs_for(kernel, args, config), target, tune=tune)
    lines = [f"{kernel.name} on {compiled.hardware}", f"Config ({_ORIGINS[compiled.origin]}):"]
    lines += [f"  {compiled.built.config}", *_config_space(compiled, "configs" in show)]
    lines += ["", "Program:", program_text(kernel, args, compiled.values)] if "program" in show else []
    roots = zip(kernel.host_code.locations, compiled.traces, compiled.built.executables, strict=True)
    for location, trace, executable in roots:
        lines += [
            "",
            f"Loop at {location.file}:{location.line}",
            *(f"  {line}" for line in executable.resources),
        ]
        lines += _remarks(executable, trace.kernel)
        lines += ["", "Tile IR:", trace.kernel.whole_text().rstrip()] if "ir" in show else []
        for name, text in executable.stages(compiled.backend, trace.kernel) if "stages" in show else ():
            lines += ["", f"After {name}:", text.rstrip()]
        lines += ["", "Source:", executable.source.rstrip()] if "source" in show else []
    return "\n".join(lines)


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
    remarks = sorted(dict.fromkeys(executable.remarks), key=lambda remark: remark[0])
    for line, group in itertools.groupby(remarks, key=lambda remark: remark[0]):
        yield f"  {line}: {texts.get(line, '').strip()}" if line else "  In all:"
        yield from (f"      {'took  ' if taken else 'missed'}  {text}" for _, taken, text in group)
