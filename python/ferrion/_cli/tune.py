"""Tune a file's `aot_kernel`s ahead of time, and write the table that they read.

    ferrion tune kernels.py:rms_norm --args 'bfloat16[4096, 1024] bfloat16[1024] 1e-5' --args '...'
    ferrion tune kernels.py

Each --args is one call: tensors as dtype[sizes], and other values as in Python. Float tensors are filled
at random and the others with zeros. Without --args, a kernel's `collect_fn` gives the calls.
"""

from __future__ import annotations

import argparse
import ast
import re
import runpy
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from .. import Kernel, exc
from .._settings import EFFORTS
from .._tuning.table import Table, parse_tensor
from .devices import add_device_option, chosen_device

_ARGUMENT = re.compile(r"""\w*\[[^\]]*\]|\([^)]*\)|"[^"]*"|'[^']*'|[^\s,]+""")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", metavar="FILE[:KERNEL]")
    parser.add_argument("--args", action="append", default=[], help="the arguments of one call")
    parser.add_argument("--effort", choices=EFFORTS[1:], default="full")
    add_device_option(parser)


def run(options: argparse.Namespace) -> int:
    file, _, name = options.target.partition(".py:")
    path, device = Path(f"{file}.py" if name else options.target), chosen_device(options)
    kernels = _load(path, name)
    if options.args and len(kernels) > 1:
        raise exc.InvalidAPIUsage(f"{path} has several kernels", f"Name one: {path}:{kernels[0][0].name}")
    for kernel, table in kernels:
        kernel.settings.autotune_effort = options.effort
        calls: Iterable[Sequence[Any]]
        if options.args:
            calls = ([_value(text, device) for text in _ARGUMENT.findall(call)] for call in options.args)
        elif table.collect:
            calls = table.collect()
        else:
            raise exc.InvalidAPIUsage(
                f"`{kernel.name}` has no `collect_fn`", "Give its arguments with --args."
            )
        for args in calls:
            try:
                kernel.signature.bind(*args)
            except TypeError as error:
                raise exc.InvalidAPIUsage(f"the arguments do not suit `{kernel.name}`: {error}") from None
            row = table.record(kernel, args, kernel.autotune(args))
            print(f"{table.path}: {row.kernel}({', '.join(row.arguments)}) on {row.device}", flush=True)
    return 0


def _load(path: Path, name: str) -> list[tuple[Kernel[Any], Table]]:
    if not path.is_file():
        raise exc.InvalidAPIUsage(f"there is no file {path}")
    sys.path.insert(0, str(path.absolute().parent))
    values = runpy.run_path(str(path), run_name=path.stem)
    found = {
        key: (each, each._table) for key, each in values.items() if isinstance(each, Kernel) and each._table
    }
    if name and name not in found:
        remedy = (
            f"It has: {', '.join(found)}." if found else "Decorate the kernel with `@ferrion.aot_kernel`."
        )
        raise exc.InvalidAPIUsage(f"{path} has no `aot_kernel` named {name!r}", remedy)
    if not found:
        raise exc.InvalidAPIUsage(
            f"{path} has no `aot_kernel`", "Decorate a kernel with `@ferrion.aot_kernel`."
        )
    return [found[name]] if name else list(found.values())


def _value(text: str, device: torch.device) -> Any:
    name, sizes = parse_tensor(text) or (text.removeprefix("torch."), None)
    dtype = vars(torch).get(name)
    if isinstance(dtype, torch.dtype):
        if sizes is None:
            return dtype
        make = torch.randn if dtype.is_floating_point else torch.zeros
        return make(sizes, device=device).to(dtype)
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        remedy = "Write a tensor as float32[128, 64], and a number or a string as in Python."
        raise exc.InvalidAPIUsage(f"{text!r} is not an argument", remedy) from None
