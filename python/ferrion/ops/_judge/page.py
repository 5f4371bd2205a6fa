"""The HTML report: one file, without scripts, that loads nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from html import escape

from .results import OperatorResult, Scores

_FAILURES_SHOWN = 10
_LABELS, _PLOT, _ROW = 330, 480, 18
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; --pass: #2a7ab0; --fail: #d1495b; --faint: #8886 }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .3rem .6rem; border-bottom: 1px solid var(--faint) }
pre { white-space: pre-wrap; overflow-wrap: anywhere; font-size: 13px; background: #8881; padding: .5rem }
svg { max-width: 100%; font: 12px ui-monospace, monospace } svg text { fill: currentColor }
svg line { stroke: var(--faint) } .pass { fill: var(--pass) }
.fail, .untested { fill: var(--fail); color: var(--fail) }
"""


def _chart(title: str, rows: Sequence[tuple[str, str]], marks: Sequence[tuple[float, str]]) -> str:
    """Each row is a label and its shapes; each mark is a position across the plot and its label."""
    height, width = _ROW * (len(rows) + 2), _LABELS + _PLOT + 70
    parts = [
        f"<h2>{title}</h2>",
        f'<svg role="img" aria-label="{title}" width="{width}" viewBox="0 0 {width} {height}">',
    ]
    for position, label in marks:
        x = _LABELS + position * _PLOT
        parts.append(f'<line x1="{x:.0f}" x2="{x:.0f}" y1="{_ROW}" y2="{height}"/>')
        parts.append(f'<text x="{x:.0f}" y="12" text-anchor="middle">{label}</text>')
    for number, (label, shapes) in enumerate(rows):
        parts.append(f'<g transform="translate({_LABELS} {_ROW * (number + 1.3):.0f})">')
        parts.append(f'<text x="-8" y="11" text-anchor="end">{escape(label[-44:])}</text>{shapes}</g>')
    return "".join(parts) + "</svg>"


def _bar(start: float, end: float, style: str) -> str:
    left, width = min(start, end) * _PLOT, abs(end - start) * _PLOT
    return f'<rect class="{style}" x="{left:.1f}" width="{width:.1f}" height="13"/>'


def _figure(text: str) -> str:
    return f'<text x="{_PLOT + 8}" y="11">{text}</text>'


def _speed_chart(results: Sequence[OperatorResult]) -> str:
    timed = sorted((each for each in results if not math.isnan(each.speedup)), key=lambda each: -each.speedup)
    if not timed:
        return ""
    reach = max(math.ceil(max(abs(math.log2(each.speedup)) for each in timed)), 1)

    def place(speedup: float) -> float:
        return 0.5 + math.log2(speedup) / (2 * reach)

    rows = [
        (each.name, _bar(0.5, place(each.speedup), each.verdict) + _figure(f"{each.speedup:.2f}"))
        for each in timed
    ]
    marks = [
        (place(2.0**power), f"{2.0**power:.3g}")
        for power in range(-reach, reach + 1)
        if power % -(-reach // 4) == 0
    ]
    return _chart("Speed as a multiple of PyTorch's", rows, marks)


def _test_chart(results: Sequence[OperatorResult]) -> str:
    most, rows = max(len(each.records) for each in results) or 1, []
    for each in results:
        total, passed = len(each.records), len(each.records) - len(each.failures)
        bars = _bar(0, passed / most, "pass") + _bar(passed / most, total / most, "fail")
        rows.append((each.name, bars + _figure(f"{passed}/{total}")))
    return _chart("Tests that pass the strict verdict", rows, [(0, "0"), (1, str(most))])


def _row(result: OperatorResult) -> str:
    failures = "".join(
        f"<pre>{escape(f'{each.kind} {each.args}')}\n{escape(each.reason)}\n{escape(each.traceback)}</pre>"
        for each in result.failures[:_FAILURES_SHOWN]
    )
    summary = escape(result.reason.partition("\n")[0][:160]) or "source"
    speedup = "" if math.isnan(result.speedup) else f"{result.speedup:.2f}"
    return (
        f'<tr><td>{escape(result.name)}<td class="{result.verdict}">{result.verdict}<td>{speedup}'
        f"<td><details><summary>{summary}</summary>{failures}<pre>{escape(result.source)}</pre></details>"
    )


def page(results: Sequence[OperatorResult], scores: Scores, command: str) -> str:
    failures_first = sorted(results, key=lambda each: each.verdict == "pass")
    return "\n".join([
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f"<title>Operator results</title><style>{_STYLE}</style><h1>Operator results</h1>",
        f"<pre>{escape(command)}</pre><ul>",
        *(f"<li>{escape(line)}" for line in scores.lines()),
        "</ul>",
        _speed_chart(results) or _test_chart(failures_first),
        "<h2>Operators</h2><table><tr><th>Operator<th>Strict verdict<th>Speedup<th>Details",
        *map(_row, failures_first),
        "</table></html>\n",
    ])  # fmt: skip
