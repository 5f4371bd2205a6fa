"""Run a Python program written for Helion, with Ferrion in its place."""

from __future__ import annotations

import argparse
import os

from .. import compat, exc


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="...", help="passed on to the program")


def run(options: argparse.Namespace) -> int:
    if not os.path.isfile(options.file):
        raise exc.InvalidAPIUsage(f"there is no file {options.file!r}", "Give the path of a Python program.")
    compat.run_file(options.file, options.arguments)
    return 0
