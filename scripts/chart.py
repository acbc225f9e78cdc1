"""Draw docs/performance.svg from the H100 tables in docs/performance.md.

python scripts/chart.py
"""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
ROW = re.compile(r"\| (\w+), tokens/s \| ([\d,.]+) \| ([\d,.]+) \|")
LEFT, UNIT, LINE, WIDTH = 230, 130, 19, 800  # In pixels. UNIT is the length of vLLM's figure.


def ratios() -> list[tuple[str, float]]:
    found, setup = [], ""
    for line in (DOCS / "performance.md").read_text().splitlines():
        if line.startswith("### "):
            setup = line.removeprefix("### ")
        elif row := ROW.match(line):
            ours, theirs = (float(figure.replace(",", "")) for figure in row.groups()[1:])
            found.append((f"{setup}: {row[1]}", ours / theirs))
    return found


def main() -> None:
    rows = ratios()
    height = 50 + LINE * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" '
        'font-family="sans-serif" font-size="12">',
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
        f'<text x="{LEFT}" y="20" font-weight="bold">Throughput on an H100, '
        "as a multiple of vLLM's (the dashed line)</text>",
    ]
    for i, (label, ratio) in enumerate(rows):
        y, length = 35 + LINE * i, round(UNIT * ratio)
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 11}" text-anchor="end">{label}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{length}" height="14" fill="#2f6fb3"/>',
            f'<text x="{LEFT + max(length, UNIT) + 6}" y="{y + 11}">{ratio:.2f}</text>',
        ]
    parts.append(f'<path d="M{LEFT + UNIT} 30V{height - 12}" stroke="black" stroke-dasharray="4"/>')
    (DOCS / "performance.svg").write_text("\n".join([*parts, "</svg>\n"]))


if __name__ == "__main__":
    main()
