"""Draws docs/serving.svg from the first table in docs/performance.md."""

from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
LABELS, BARS, ROW = 270, 380, 22  # pixels
TITLE = "Text to vectors with MiniLM in float16, on one H200"


def text_rates() -> dict[str, int]:
    """The first table's first column. Its first row is the baseline."""
    text = (DOCS / "performance.md").read_text()
    rows = text[text.index("\n| Set-up") :].strip().partition("\n\n")[0].splitlines()[2:]
    cells = (row.replace("`", "").split("|")[1:3] for row in rows)
    return {label.strip(): int(rate.replace(",", "")) for label, rate in cells}


def main() -> None:
    rates = text_rates()
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{LABELS + BARS + 60}" '
        f'height="{ROW * (len(rates) + 1) + 12}" font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="8" y="20" font-weight="bold">{TITLE}</text>',
    ]
    for number, (label, rate) in enumerate(rates.items(), 1):
        top, width = 8 + number * ROW, round(BARS * rate / max(rates.values()))
        colour = "#1f6feb" if "Pool" in label else "#afb8c1"
        gain = rate / next(iter(rates.values()))
        parts += [
            f'<text x="{LABELS - 8}" y="{top + 13}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{LABELS}" y="{top}" width="{width}" height="16" fill="{colour}"/>',
            f'<text x="{LABELS + width + 6}" y="{top + 13}">{gain:.2f}&#215;</text>',
        ]
    (DOCS / "serving.svg").write_text("\n".join([*parts, "</svg>\n"]))


if __name__ == "__main__":
    main()
