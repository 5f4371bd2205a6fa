"""Tune a file's `aot_kernel`s ahead of time, and write the table that they read.

    ferrion tune kernels.py:rms_norm --args 'bfloat16[4096, 1024] bfloat16[1024] 1e-5' --args '...'
    ferrion tune kernels.py

Each --args is one call: tensors as dtype[sizes], and other values as in Python. Float tensors are filled
at random and the others with zeros. Without --args, a kernel's `collect_fn` gives the calls.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from .. import Kernel, exc
from .._settings import EFFORTS, nearest
from .._table import Table
from .calls import check_arguments, kernels_in, parse_arguments, split_target
from .devices import add_device_option, chosen_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="FILE[:KERNEL]")
    parser.add_argument("--args", action="append", default=[], help="the arguments of one call")
    parser.add_argument("--effort", choices=EFFORTS[1:], default="full")
    add_device_option(parser)


def run(options: argparse.Namespace) -> int:
    (path, name), device = split_target(options.target), chosen_device(options)
    kernels = _load(path, name)
    if options.args and len(kernels) > 1:
        raise exc.InvalidAPIUsage(f"{path} has several kernels", f"Name one: {path}:{kernels[0][0].name}")
    for kernel, table in kernels:
        kernel.settings.autotune_effort = options.effort
        calls: Iterable[Sequence[Any]]
        if options.args:
            calls = (parse_arguments(call, device) for call in options.args)
        elif table.collect:
            calls = table.collect()
        else:
            raise exc.InvalidAPIUsage(
                f"`{kernel.name}` has no `collect_fn`", "Give its arguments with --args."
            )
        for args in calls:
            check_arguments(kernel, args)
            row = kernel.table_row(args, {})._replace(config=kernel.autotune(args))
            table.record(row)
            print(f"{table.path}: {row}", flush=True)
    return 0


def _load(path: Path, name: str) -> list[tuple[Kernel[Any], Table]]:
    found = {key: (each, each.table) for key, each in kernels_in(path).items() if each.table}
    if name and name not in found:
        remedy = (
            f"{nearest(name, found)} It has: {', '.join(found)}.".lstrip()
            if found
            else "Decorate the kernel with `@ferrion.aot_kernel`."
        )
        raise exc.InvalidAPIUsage(f"{path} has no `aot_kernel` named {name!r}", remedy)
    if not found:
        raise exc.InvalidAPIUsage(
            f"{path} has no `aot_kernel`", "Decorate a kernel with `@ferrion.aot_kernel`."
        )
    return [found[name]] if name else list(found.values())
