"""Tune a kernel, and write it as a C header and one C or CUDA source file.

    ferrion export kernels.py:softmax --args 'float32[B, 1000]' --output build

A size with a name may change from call to call; B=512 tunes for that value.
The command that compiles the source is printed.
"""

from __future__ import annotations

import argparse
import shlex

from .. import exc
from .._export import export
from .calls import add_call_options, chosen_call


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_call_options(parser)
    parser.add_argument("--name", help="of the function and the files (default: the kernel's)")
    parser.add_argument("--output", default=".", metavar="DIRECTORY", help="where to write them")


def run(options: argparse.Namespace) -> int:
    shapes: list[object] = []
    kernel, args, keywords = chosen_call(options, shapes)
    try:
        exported = export(kernel, args, options.output, name=options.name, dynamic_shapes=shapes, **keywords)
    except OSError as error:
        raise exc.InvalidAPIUsage(
            f"the files cannot be written: {error}", "Choose another --output."
        ) from None
    print(shlex.join([*exported.command, "-c", str(exported.source)]))
    return 0
