"""Kernels and their arguments, as the command line names them."""

from __future__ import annotations

import argparse
import ast
import re
import runpy
import sys
from pathlib import Path
from typing import Any

import torch

from .. import Config, Kernel, exc
from .._compiled import TARGETS
from .._tuning.table import parse_tensor
from .devices import add_device_option, chosen_device

_ARGUMENT = re.compile(r"""\w*\[[^\]]*\]|\([^)]*\)|"[^"]*"|'[^']*'|[^\s,]+""")


def split_target(target: str) -> tuple[Path, str]:
    """The two parts of FILE[:KERNEL]."""
    file, _, name = target.partition(".py:")
    return Path(f"{file}.py" if name else target), name


def kernels_in(path: Path) -> dict[str, Kernel[Any]]:
    if not path.is_file():
        raise exc.InvalidAPIUsage(f"there is no file {path}")
    sys.path.insert(0, str(path.absolute().parent))
    values = runpy.run_path(str(path), run_name=path.stem)
    return {name: each for name, each in values.items() if isinstance(each, Kernel)}


def parse_arguments(call: str, device: torch.device) -> list[Any]:
    return [_value(text, device) for text in _ARGUMENT.findall(call)]


def check_arguments(kernel: Kernel[Any], args: Any) -> None:
    try:
        kernel.signature.bind(*args)
    except TypeError as error:
        raise exc.InvalidAPIUsage(f"the arguments do not suit `{kernel.name}`: {error}") from None


def add_call_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kernel", metavar="FILE[:KERNEL]")
    parser.add_argument("--args", required=True, help="tensors as dtype[sizes], other values as in Python")
    parser.add_argument("--config", metavar="JSON", help="use this config")
    parser.add_argument("--target", choices=TARGETS, help="a GPU that need not be here")
    add_device_option(parser)


def chosen_call(options: argparse.Namespace) -> tuple[Kernel[Any], list[Any], dict[str, Any]]:
    """The kernel, its arguments, and the keywords `config` and `target`."""
    path, name = split_target(options.kernel)
    kernels = kernels_in(path)
    name = next(iter(kernels)) if not name and len(kernels) == 1 else name
    if name not in kernels:
        cause = f"{path} has no kernel named {name!r}" if name else f"{path} has {len(kernels)} kernels"
        remedy = f"Name one of {', '.join(kernels)}, as {path}:KERNEL." if kernels else ""
        raise exc.InvalidAPIUsage(cause, remedy or "Decorate a function with `@ferrion.kernel`.")
    args = parse_arguments(options.args, torch.device("cpu") if options.target else chosen_device(options))
    check_arguments(kernels[name], args)
    config = None if options.config is None else Config.from_json(options.config)
    return kernels[name], args, {"config": config, "target": options.target}


def _value(text: str, device: torch.device) -> Any:
    name, sizes = parse_tensor(text) or (text.removeprefix("torch."), None)
    dtype = vars(torch).get(name)
    if isinstance(dtype, torch.dtype):
        if sizes is None:
            return dtype
        make = torch.randn if dtype.is_floating_point else torch.zeros
        try:
            return make(sizes, device=device).to(dtype)
        except (RuntimeError, TypeError) as error:
            cause = f"{text} cannot be made on the {device}: " + str(error).partition("\n")[0]
            raise exc.InvalidAPIUsage(cause, "Choose smaller sizes, or another dtype.") from None
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        remedy = "Write a tensor as float32[128, 64], and a number or a string as in Python."
        raise exc.InvalidAPIUsage(f"{text!r} is not an argument", remedy) from None
