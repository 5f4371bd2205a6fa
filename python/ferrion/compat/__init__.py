"""Runs programs written for Helion unchanged: after `install()`, `import helion` gives Ferrion."""

from __future__ import annotations

import importlib
import os
import runpy
import sys
from collections.abc import Sequence

from .. import exc

__all__ = ["install", "run_file"]

_PATH = os.path.join(os.path.dirname(__file__), "path")


def install() -> None:
    """Serves `helion` and its public submodules, here and in processes started by `multiprocessing`."""
    loaded = sys.modules.get("helion")
    if loaded is not None and not getattr(loaded, "__ferrion__", False):
        remedy = "Call `ferrion.compat.install()` first, or start the program with `ferrion run FILE`."
        raise exc.InvalidAPIUsage("Helion itself is already imported", remedy)
    if _PATH not in sys.path:
        sys.path.insert(0, _PATH)
    importlib.import_module("helion")


def run_file(file: str, arguments: Sequence[str] = ()) -> None:
    """Does what `python FILE ARGUMENTS` does, with Ferrion in Helion's place."""
    sys.argv = [file, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(file)))
    install()
    runpy.run_path(file, run_name="__main__")
