"""The figures as an SVG: a panel of bars for each work, with the spread as a line."""

from html import escape

from .report import figure, title
from .work import Row

COLUMNS, WIDTH, LABEL, BAR, LINE = 2, 480, 215, 195, 18
COLOURS = {"own": "#1565c0", "peer": "#ef8a17", "limit": "#666", "context": "#bbb"}
# In these, the shortest bar is the best.
COSTS = {"cpu_s_per_GB", "us", "idle_us", "times", "s", "cores", "bytes"}


def _panel(rows: list[Row], left: int, top: int) -> str:
    scale = BAR / (max(row.max for row in rows) or 1)
    heading = title(rows[0]) + (", lower is better" if rows[0].unit in COSTS else "")
    parts = [f'<text x="8" font-weight="bold">{escape(heading)}</text>']
    for line, row in enumerate(rows, 1):
        y, low, high = line * LINE, LABEL + row.min * scale, LABEL + row.max * scale
        parts += [
            f'<text x="{LABEL - 6}" y="{y}" text-anchor="end">{escape(row.system)}</text>',
            f'<rect x="{LABEL}" y="{y - 11}" width="{row.value * scale:.1f}" height="13" '
            f'fill="{COLOURS[row.role]}"/>',
            f'<path d="M{low:.1f} {y - 4.5}H{high:.1f}" stroke="#000"/>',
            f'<text x="{high + 5:.1f}" y="{y}">{figure(row.value, row.unit)}</text>',
        ]
    return "\n".join([f'<g transform="translate({left} {top})">', *parts, "</g>"])


def svg(works: list[list[Row]]) -> str:
    panels, top = [], LINE
    for first in range(0, len(works), COLUMNS):
        across = works[first : first + COLUMNS]
        panels += [_panel(rows, column * WIDTH, top) for column, rows in enumerate(across)]
        top += (max(map(len, across)) + 2) * LINE
    size = f'width="{min(COLUMNS, len(works)) * WIDTH}" height="{top - LINE}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([head, f'<rect {size} fill="#fff"/>', *panels, "</svg>\n"])
