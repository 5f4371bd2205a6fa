"""List or clear the disk cache of binaries and tuned configs."""

from __future__ import annotations

import argparse
import time

from .. import _native, exc


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=["list", "clear"], default="list")
    parser.add_argument("--all", action="store_true", help="list the binaries too")


def run(options: argparse.Namespace) -> int:
    cache = _native.DiskCache()
    if cache.directory is None:
        print("The cache is switched off.")
    elif options.action == "clear":
        try:
            print(f"Removed {cache.clear()} entries from {cache.directory}")
        except OSError as error:
            raise exc.DeviceError(f"{cache.directory} could not be cleared: {error}") from None
    else:
        for kind, label, _, used in sorted(cache.entries(), key=lambda entry: entry[3]):
            if options.all or kind == "config" or label is None:
                print(time.strftime("%Y-%m-%d %H:%M", time.localtime(used)), kind, label or "(damaged)")
        print(summary(cache))
    return 0


def summary(cache: _native.DiskCache) -> str:
    entries = cache.entries()
    configs, binaries = (sum(entry[0] == kind for entry in entries) for kind in ("config", "binary"))
    size = f"{sum(entry[2] for entry in entries) / 2**20:.1f} of {cache.limit_bytes >> 20} MiB"
    return f"{cache.directory}: {configs} configs, {binaries} binaries, {size}"
