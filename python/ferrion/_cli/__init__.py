"""The `ferrion` command. Each subcommand is a module with `add_arguments` and `run`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from .. import __version__, exc
from . import cache, demo, doctor, explain, export, ops, run, tune

COMMANDS = {
    "demo": demo,
    "doctor": doctor,
    "run": run,
    "tune": tune,
    "explain": explain,
    "export": export,
    "ops": ops,
    "cache": cache,
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="ferrion", description="A compiler for tile kernels.")
    parser.add_argument("--version", action="version", version=f"ferrion {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(
            name,
            help=summary,
            description=module.__doc__,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
    options = parser.parse_args(arguments)
    try:
        return int(COMMANDS[options.command].run(options))
    except exc.Base as error:
        print(f"ferrion: {type(error).__name__}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
