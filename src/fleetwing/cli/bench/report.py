"""A benchmark's figures as a table and as a plot."""

import math
from html import escape
from typing import Any

Run = dict[str, Any]

_PANELS = {"first_token_ms": "Time to first token, ms", "per_token_ms": "Time per token, ms"}
_LINES = {"p50": "#1f6fd0", "p99": "#c8551b"}
_WIDTH, _HEIGHT, _LEFT, _TOP = 340, 220, 70, 70  # Of a panel, in pixels.


def table(runs: list[Run]) -> str:
    heads = "at once", "done", "failed", "req/s", "prompt tok/s", "output tok/s"
    rows = [[*heads, "first token ms p50/90/99", "per token ms p50/90/99"]]
    for run in runs:
        cells = [str(run[name]) for name in ("concurrency", "completed", "failed")]
        cells.append(f"{run['requests_per_second']:.2f}")
        cells += [f"{run[f'{name}_tokens_per_second']:,.1f}" for name in ("prompt", "output")]
        for name in _PANELS:
            cells.append(" / ".join("-" if v is None else f"{v:,.1f}" for v in run[name].values()))
        rows.append(cells)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def plot(runs: list[Run], title: str) -> str:
    """SVG: each latency against throughput, with a point for each level of concurrency."""
    width, height = 2 * (_WIDTH + _LEFT) + 30, _HEIGHT + _TOP + 55
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="12" text-anchor="middle" fill="#222">',
        '<rect width="100%" height="100%" fill="white"/>',
        _text(width / 2, 24, title, 'font-size="15"'),
    ]
    for index, name in enumerate(_PANELS):
        origin = f"{_LEFT + index * (_WIDTH + _LEFT)},{_TOP}"
        parts += [f'<g transform="translate({origin})">', *_panel(runs, name), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def _panel(runs: list[Run], name: str) -> list[str]:
    runs = sorted((r for r in runs if r[name]["p50"] is not None), key=lambda r: r["concurrency"])
    across = _ticks(max((run["output_tokens_per_second"] for run in runs), default=1))
    up = _ticks(max((run[name]["p99"] for run in runs), default=1))
    parts = [
        _text(0, -20, _PANELS[name], 'text-anchor="start" font-weight="bold"'),
        _text(_WIDTH / 2, _HEIGHT + 40, "Output tokens a second (labels: requests at once)"),
    ]
    for tick in up:
        y = _HEIGHT * (1 - tick / up[-1])
        parts.append(f'<path d="M0 {y:.1f}H{_WIDTH}" stroke="#ddd"/>')
        parts.append(_text(-8, y + 4, f"{tick:,g}", 'text-anchor="end"'))
    parts += [_text(_WIDTH * tick / across[-1], _HEIGHT + 18, f"{tick:,g}") for tick in across]
    for place, (percentile, colour) in enumerate(_LINES.items()):
        parts.append(_text(_WIDTH - 50 + 38 * place, -20, percentile, f'fill="{colour}"'))
        points = []
        for run in runs:
            x = _WIDTH * run["output_tokens_per_second"] / across[-1]
            y = _HEIGHT * (1 - run[name][percentile] / up[-1])
            points.append(f"{x:.1f},{y:.1f}")
            parts.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.5" fill="{colour}"/>')
            if percentile == "p99":
                parts.append(_text(x, y - 8, str(run["concurrency"])))
        parts.append(f'<polyline points="{" ".join(points)}" fill="none" stroke="{colour}"/>')
    return parts


def _ticks(highest: float) -> list[float]:
    """Round numbers from 0 to at least `highest`."""
    highest = max(highest, 1e-3)
    unit = 10 ** math.floor(math.log10(highest / 5))
    step = next(unit * times for times in (1, 2, 5, 10) if 5 * unit * times >= highest)
    return [step * count for count in range(math.ceil(highest / step) + 1)]


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(text)}</text>'
