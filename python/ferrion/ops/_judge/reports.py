"""BackendBench's four result files, with the strict verdict added to each."""

from __future__ import annotations

import csv
import json
import math
import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from .._names import is_problem
from .page import page
from .results import OperatorResult, Record, Scores

_FORMAT_VERSION = 1
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]+")


def one_line(text: str, width: int = 300) -> str:
    """Safe for a terminal or a table's cell."""
    line = _UNPRINTABLE.sub(" ", text).strip()
    return line if len(line) <= width else line[: width - 3] + "..."


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _qualified(name: str) -> str:
    return name if is_problem(name) else f"aten.{name}"


def _entries(name: str, record: Record) -> Iterator[dict[str, Any]]:
    common = {
        "format_version": _FORMAT_VERSION,
        "op_name": _qualified(name),
        "args": record.args,
        "error_msg": record.reason,
        "passes_strict_verdict": not record.fault,
    }
    yield common | {
        "test_type": "correctness",
        "is_correct": record.is_loosely_correct,
        "error_type": record.fault,
        "traceback": record.traceback,
        "max_abs_error": _finite(record.max_abs_error),
        "max_rel_error": _finite(record.max_rel_error),
        "input_kind": record.kind,
        "group": record.group,
    }
    if record.is_timed:
        yield common | {
            "test_type": "performance",
            "speedup": record.speedup,
            "benchmark_time_ms": record.kernel_ms,
            "reference_time_ms": record.reference_ms,
            "successfully_ran": record.speedup is not None,
        }


def _row(result: OperatorResult) -> dict[str, Any]:
    records = result.records
    speedups = [record.speedup for record in records if record.speedup]
    correct, timed = sum(each.is_loosely_correct for each in records), sum(each.is_timed for each in records)
    return {
        "operator": _qualified(result.name),
        "total_tests": len(records) + timed,
        "correctness_tests": len(records),
        "performance_tests": timed,
        "passed_correctness_tests": correct,
        "passed_performance_tests": len(speedups),
        "failed_correctness_tests": len(records) - correct,
        "failed_performance_tests": timed - len(speedups),
        "correctness_rate": correct / len(records) if records else 0.0,
        "avg_speedup": statistics.fmean(speedups) if speedups else 0.0,
        "geomean_speedup": result.speedup if speedups else 0.0,
        "max_absolute_error": max((each.max_abs_error or 0.0 for each in records), default=0.0),
        "max_relative_error": max((each.max_rel_error or 0.0 for each in records), default=0.0),
        "strict_verdict": result.verdict,
        # It begins with our own words, so no spreadsheet takes it for a formula.
        "strict_reason": one_line(result.reason),
    }


def _markdown(results: Sequence[OperatorResult], scores: Scores, command: str) -> str:
    def plain(text: str) -> str:
        return re.sub(r"[^\w\s.,:;=/'-]", lambda mark: f"&#{ord(mark[0])};", one_line(text))

    lines = ["# Operator results", "", f"    {one_line(command, 4000)}", ""]
    lines += [f"- {line}" for line in scores.lines()]
    lines += ["", "| Operator | Tests | Speedup | Strict verdict | Reason |", "|---|---|---|---|---|"]
    for each in results:
        speedup = "" if math.isnan(each.speedup) else f"{each.speedup:.2f}"
        lines.append(
            f"| `{each.name}` | {len(each.records)} | {speedup} | {each.verdict} | {plain(each.reason)} |"
        )
    return "\n".join(lines) + "\n"


def write_reports(directory: Path, results: Sequence[OperatorResult], scores: Scores, command: str) -> None:
    entries = [
        entry for result in results for record in result.records for entry in _entries(result.name, record)
    ]
    entries.sort(key=lambda entry: (entry["op_name"], entry["args"]))
    failed = [entry for entry in entries if not entry["passes_strict_verdict"]]
    for name, text in {
        "full_results.json": json.dumps(entries, indent=2, allow_nan=False),
        "failed_tests.json": json.dumps(failed, indent=2, allow_nan=False),
        "OVERALL_SUMMARY.md": _markdown(results, scores, command),
        "report.html": page(results, scores, command),
    }.items():
        (directory / name).write_text(text, encoding="utf-8", errors="replace")
    rows = list(map(_row, results))
    with (directory / "operator_summary.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
