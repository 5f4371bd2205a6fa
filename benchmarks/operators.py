"""Times the built-in operators beside PyTorch's on a trace, such as `operator_models.py record` writes.

    python operators.py TRACE [--inputs N] [--ops a,b] [--log-dir DIR]

It judges values, times calls and reports as `ferrion ops eval --backend builtin --trace TRACE` does, but in
one process, since sending tensors of these sizes to a worker takes longer than all the rest.
"""

from __future__ import annotations

import argparse
import shlex
import statistics
import sys
from collections.abc import Collection, Sequence
from itertools import groupby
from pathlib import Path

import torch
from ferrion.ops._judge.cases import Arguments, leaves, tensors_in
from ferrion.ops._judge.notation import TracedCall, read_trace
from ferrion.ops._judge.reports import write_reports
from ferrion.ops._judge.results import OperatorResult, Record, Scores
from ferrion.ops._judge.stopwatch import Stopwatch
from ferrion.ops._judge.traced import bytes_of, materialise
from ferrion.ops._judge.verdict import Outcome, Reference, is_loosely_close
from ferrion.ops._library import MOST_USED, OPERATORS
from ferrion.ops._names import overload_of

CALLS = 9


def chosen_calls(trace: Path, names: Collection[str], most: int | None) -> list[TracedCall]:
    """For each operator its largest call, and others at even steps down the order of size."""
    calls = sorted(read_trace(trace), key=lambda call: (call.name, -bytes_of(call.arguments)))
    chosen = []
    for name, group in groupby(calls, key=lambda call: call.name):
        own = list(group) if name in names else []
        count = min(len(own), most or len(own))
        chosen += [own[step * len(own) // count] for step in range(count)]
    return chosen


def arguments_of(call: TracedCall, device: str) -> Arguments:
    return materialise(overload_of(call.name), call.arguments, torch.Generator(device).manual_seed(0))


def judged(call: TracedCall, device: str) -> Record:
    record = Record(call.text, "traced", call.name, is_timed=True)
    args, kwargs = arguments = arguments_of(call, device)
    try:
        outcome = Outcome(arguments, OPERATORS[call.name](*args, **kwargs))
    except NotImplementedError as refusal:
        record.fault, record.detail = "declined", str(refusal)
        return record
    reference = Reference(overload_of(call.name), lambda: arguments_of(call, device))
    launched = [True for _ in (*leaves(outcome.result), *tensors_in(arguments))]
    record.fault, record.detail = reference.judge(outcome, launched, None) or ("", "")
    record.is_loosely_correct = is_loosely_close(outcome.result, reference.own.result)
    record.is_telling = reference.is_telling()
    return record


def add_times(record: Record, call: TracedCall, device: str, stopwatch: Stopwatch) -> None:
    arguments, contenders = arguments_of(call, device), (overload_of(call.name), OPERATORS[call.name])
    turns = [[stopwatch.time(each, arguments)[1] for each in contenders] for _ in range(CALLS)]
    record.reference_ms, record.kernel_ms = map(statistics.median, zip(*turns, strict=True))


def report(calls: Sequence[TracedCall], records: Sequence[Record], device: str, logs: Path) -> bool:
    results, stopwatch = {call.name: OperatorResult(call.name, "") for call in calls}, Stopwatch(device)
    for call, record in zip(calls, records, strict=True):
        results[call.name].records.append(record)
        if record.fault != "declined":
            add_times(record, call, device, stopwatch)
            print(f"{record.speedup:5.2f} {record.kernel_ms:8.4f} ms  {call.name} {call.text}", flush=True)
    for result in results.values():
        print(f"{result.name:<45} {result.speedup:5.2f}  {result.verdict} {result.reason}")
    scores = Scores.of(list(results.values()), 1.0, MOST_USED)
    print("\n".join(scores.lines()), flush=True)
    logs.mkdir(parents=True, exist_ok=True)
    write_reports(logs, list(results.values()), scores, shlex.join(["python", *sys.argv]))
    return not scores.failed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--inputs", type=int, help="at most this many for each operator")
    parser.add_argument("--ops", type=lambda text: text.split(","), default=OPERATORS)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--log-dir", type=Path, default=Path("ferrion_ops_output"))
    options = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = False
    calls = chosen_calls(options.trace, options.ops, options.inputs)
    records = [judged(call, options.device) for call in calls]
    return 0 if report(calls, records, options.device, options.log_dir) else 1


if __name__ == "__main__":
    sys.exit(main())
