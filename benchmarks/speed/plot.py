"""Ratios as a bar chart in SVG."""

from html import escape

from benchmarks.speed.results import Figure

_WIDTH, _LABELS, _BARS, _ROW, _TOP = 820, 380, 370, 26, 44
# Longer bars are cut off, since they would flatten all others.
_LONGEST = 6.0


def bar_chart(title: str, groups: dict[str, list[Figure]]) -> str:
    """Bars are medians, and whiskers span the samples. A line marks the ratio 1."""
    rows = [row for name, figures in groups.items() if figures for row in (name, *figures)]
    height = _TOP + _ROW * len(rows) + 14
    longest = min(_LONGEST, max(max(row.samples) for row in rows if isinstance(row, Figure)))
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" '
        f'viewBox="0 0 {_WIDTH} {height}" font-family="sans-serif" font-size="13" fill="#1f2328">',
        f'<rect width="{_WIDTH}" height="{height}" fill="#fff"/>',
        f'<text x="16" y="28" font-size="16" font-weight="bold">{escape(title)}</text>',
    ]

    def x_of(ratio: float) -> float:
        return round(_LABELS + _BARS * min(ratio, longest) / longest, 1)

    for number, row in enumerate(rows):
        y = _TOP + _ROW * number + _ROW // 2
        if isinstance(row, str):
            parts.append(f'<text x="16" y="{y + 4}" font-weight="bold">{escape(row)}</text>')
            continue
        low, high = x_of(min(row.samples)), x_of(max(row.samples))
        parts += [
            f'<text x="{_LABELS - 10}" y="{y + 4}" text-anchor="end">{escape(row.name)}</text>',
            f'<rect x="{_LABELS}" y="{y - 9}" width="{x_of(row.median) - _LABELS:.1f}" height="18" fill="#6aa9e9"/>',
            f'<path d="M{low} {y - 4}v8m0 -4H{high}m0 -4v8" stroke="#1f2328" fill="none"/>',
            f'<text x="{high + 8}" y="{y + 4}">{row.median:.1f}</text>',
        ]
    parts.append(f'<path d="M{x_of(1)} {_TOP}V{height - 10}" stroke="#1f2328" stroke-dasharray="3 3"/>')
    return "\n".join([*parts, "</svg>\n"])
