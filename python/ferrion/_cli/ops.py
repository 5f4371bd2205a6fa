"""Test, time, generate and export kernels for PyTorch's operators.

A kernel directory has BackendBench's layout. `eval` and `generate` exit with 1 if a kernel fails the strict
verdict, and with 2 if nothing could be tested.
"""

from __future__ import annotations

import argparse
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._settings import EFFORTS


def _at_least(least: float, kind: type = int) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not least <= kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a number of at least {least:g}")
        return kind(text)

    return number


def _names(text: str) -> list[str]:
    return [name for name in text.split(",") if name.strip()]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")

    def action(name: str, summary: str) -> argparse.ArgumentParser:
        made = actions.add_parser(name, help=summary, description=summary)
        made.add_argument(
            "--ops-directory", "--base-dir", type=Path, default=Path("generated_kernels"), metavar="DIR",
            help="the kernel directory (%(default)s)",
        )  # fmt: skip
        made.add_argument("--ops", type=_names, help="such as relu.default,add.Tensor")
        if name in ("init", "generate"):
            made.add_argument(
                "--problems",
                type=Path,
                nargs="+",
                default=[],
                metavar="PATH",
                help="KernelBench's files or folders",
            )
        if name in ("eval", "export"):
            made.add_argument(
                "--backend", choices=["directory", "builtin"], default="directory", help="whose kernels"
            )
        return made

    action("init", "Make a folder with a template for each operator; by default for the 100 most used.")
    _add_suite_options(_add_test_options(action("eval", "Test and time kernels, and write the reports.")))
    _add_model_options(_add_test_options(action("generate", "Have a language model write kernels.")))
    export = action("export", "Copy the chosen kernels to a directory that BackendBench reads the same way.")
    export.add_argument("target", type=Path, help="a new directory")


def _add_test_options(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], help="by default a GPU if there is one")
    add("--dtype", choices=["float32", "bfloat16", "float16", "float64"], help="float32; on a GPU, bfloat16")
    add("--samples", type=_at_least(1), default=12, help="OpInfo samples for each operator (%(default)s)")
    add("--seed", type=_at_least(0), help="by default a new one for each run")
    add("--p", type=_at_least(0, float), default=1.0, help="the speedup that perf@p asks for (%(default)s)")
    add("--timeout", type=_at_least(0.001, float), default=120.0, help="seconds for one test (%(default)s)")
    add(
        "--memory",
        type=_at_least(0.001, float),
        default=8.0,
        help="GiB of host memory for a kernel (%(default)s)",
    )
    add("--autotune-effort", choices=EFFORTS, help="quick for the suites that are timed, otherwise none")
    add("--log-dir", type=Path, metavar="DIR", help="for the reports; by default the kernel directory")
    add("--disable-output-logs", action="store_true", help="write no reports")
    level = os.environ.get("LOG_LEVEL", "INFO")
    add("--log-level", type=str.upper, default=level, help="WARNING or above hides the progress")
    return parser


def _add_suite_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--suite", choices=["opinfo", "smoke", "torchbench", "facto"], help="opinfo; with --trace, torchbench"
    )
    add(
        "--trace",
        "--alternative-torchbench-data-path",
        type=Path,
        help="text or parquet, or a directory of them",
    )
    add(
        "--topn-inputs",
        "--topn",
        type=_at_least(1),
        metavar="N",
        help="only each operator's N largest traced calls",
    )
    add("--check-overhead-dominated-ops", action="store_true", help="only the calls that a table marks so")
    add("--strict-only", action="store_true", help="skip BackendBench's opinfo groups, and so its scores")
    add("--num-workers", type=_at_least(1), default=1, help="more than 1 disturbs timings (%(default)s)")
    add("--daemon", action=argparse.BooleanOptionalAction, help=argparse.SUPPRESS)


def _add_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", "--llm-model", required=True, help="the model's name at its provider")
    add(
        "--provider",
        choices=["anthropic", "openai"],
        help="by default anthropic for a Claude model, else openai",
    )
    add("--base-url", metavar="URL", help="another server that speaks the provider's protocol")
    add("--dsl", choices=["ferrion", "helion"], default="ferrion", help="the name that kernels import")
    add("--attempts", "--llm-attempts", type=_at_least(1), default=5, help="for each operator (%(default)s)")
    add("--all-attempts", action="store_true", help="ask for more speed once a kernel is correct")
    add("--max-tokens", type=_at_least(1), default=8000, help="in one reply (%(default)s)")
    add("--token-budget", type=_at_least(1), default=1_000_000, help="for the whole run (%(default)s)")
    add("--request-timeout", type=_at_least(0.001, float), default=300.0, help="seconds (%(default)s)")
    add("--temperature", type=_at_least(0, float), help="by default the provider's")
    add(
        "--retries", type=_at_least(0), default=3, help="after a rate limit or a server's error (%(default)s)"
    )


def run(options: argparse.Namespace) -> int:
    from ..ops import _commands

    return _commands.run(options)
