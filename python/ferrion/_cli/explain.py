"""Show what the compiler makes of a kernel, and which fast paths it takes.

ferrion explain kernels.py:matmul --args 'bfloat16[4096, 4096] bfloat16[4096, 4096]' --target sm_90
ferrion explain kernels.py:softmax --args 'float32[512, 1000]' --show ir source
"""

from __future__ import annotations

import argparse

from .._explain import EXTRAS, explain
from .calls import add_call_options, chosen_call


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_call_options(parser)
    parser.add_argument("--show", nargs="+", choices=EXTRAS, default=[], help="add these to the report")
    parser.add_argument("--tune", action="store_true", help="tune it first, unless that has been done")


def run(options: argparse.Namespace) -> int:
    kernel, args, keywords = chosen_call(options)
    print(explain(kernel, args, show=options.show, tune=options.tune, **keywords))
    return 0
