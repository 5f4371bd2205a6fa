"""Draws the README's chart from the rows that `compare.py --json` wrote.

python chart.py rows.json ../docs/speed.svg
"""

from __future__ import annotations

import argparse
import json
import math
from pathlib import Path
from xml.sax.saxutils import escape

PEERS = {"helion": ("tuned Helion", "#d95f02"), "pytorch": ("PyTorch, eager or compiled", "#1b7fb8")}
WIDTH, LEFT, RIGHT, TOP, ROW, BAR = 720, 140, 44, 62, 24, 9


def speed_ups(us: dict[str, float]) -> dict[str, float]:
    peers = {"helion": us["helion"], "pytorch": min(us["torch"], us["compile"])}
    return {peer: time / us["ferrion"] for peer, time in peers.items()}


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def chart(rows: dict[str, dict[str, float]], title: str) -> str:
    most = math.ceil(max(max(row.values()) for row in rows.values()) * 2) / 2
    scale, bottom = (WIDTH - LEFT - RIGHT) / most, TOP + ROW * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 26}" width="{WIDTH}" '
        'font-family="sans-serif" font-size="12" fill="#222">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(LEFT, 22, title, 'font-size="14" font-weight="bold"'),
    ]
    for index, (label, colour) in enumerate(PEERS.values()):
        x = LEFT + 150 * index
        parts.append(f'<rect x="{x}" y="35" width="10" height="10" fill="{colour}"/>')
        parts.append(text(x + 15, 44, f"over {label}"))
    for index, (name, row) in enumerate(rows.items()):
        y = TOP + ROW * index
        parts.append(text(LEFT - 8, y + BAR + 4, name, 'text-anchor="end"'))
        for place, (peer, (_, colour)) in enumerate(PEERS.items()):
            top, length = y + place * (BAR + 1), row[peer] * scale
            parts.append(f'<rect x="{LEFT}" y="{top}" width="{length:.1f}" height="{BAR}" fill="{colour}"/>')
            parts.append(text(LEFT + length + 6, top + BAR - 1, f"{row[peer]:.2f}", 'font-size="10"'))
    parts.append(f'<path d="M{LEFT + scale:.1f} {TOP - 6}V{bottom}" stroke="#222" stroke-dasharray="3"/>')
    parts.append(text(LEFT + scale, bottom + 16, "same speed", 'text-anchor="middle"'))
    return "\n".join([*parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("svg", type=Path)
    parser.add_argument("--title", default="Ferrion's speed-up on an H100")
    options = parser.parse_args()
    rows = {row["name"]: speed_ups(row["us"]) for row in json.loads(options.rows.read_text())}
    options.svg.write_text(chart(rows, options.title))


if __name__ == "__main__":
    main()
