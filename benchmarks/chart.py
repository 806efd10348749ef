"""Draws docs/scopes.svg from the first table in docs/performance.md."""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
LABELS, BARS, ROW = 210, 400, 22  # pixels
LONGEST = 1500  # nanoseconds; a longer bar is cut short


def main() -> None:
    text = (DOCS / "performance.md").read_text()
    rows = re.findall(r"^\| ([^|]+) \| ([\d,]+) \| [\d,]+ to [\d,]+ \|$", text, re.MULTILINE)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{LABELS + BARS + 110}" '
        f'height="{ROW * len(rows) + 12}" font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for number, (name, figure) in enumerate(rows):
        cost, top = int(figure.replace(",", "")), 8 + number * ROW
        width = round(BARS * min(cost, LONGEST) / LONGEST)
        colour = "#1f6feb" if name.startswith("threadctx") else "#afb8c1"
        label = f"{figure} ns" + (" (cut)" if cost > LONGEST else "")
        parts += [
            f'<text x="{LABELS - 8}" y="{top + 13}" text-anchor="end">'
            f"{escape(name.replace('`', ''))}</text>",
            f'<rect x="{LABELS}" y="{top}" width="{width}" height="16" fill="{colour}"/>',
            f'<text x="{LABELS + width + 6}" y="{top + 13}">{label}</text>',
        ]
    (DOCS / "scopes.svg").write_text("\n".join([*parts, "</svg>\n"]))


if __name__ == "__main__":
    main()
