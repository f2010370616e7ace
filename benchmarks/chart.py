"""CPU relative to nginx, as an SVG bar chart."""

from html import escape

_LEFT, _WIDTH, _ROW_HEIGHT = 190, 460, 22


def chart(ratios: dict[str, float]) -> str:
    """A bar for each measure, and a line where nginx stands."""
    scale, height = _WIDTH / max(ratios.values()), 66 + _ROW_HEIGHT * len(ratios)
    parts = ['<text x="16" y="26" font-weight="bold" font-size="15">CPU time, relative to nginx</text>']
    for row, (measure, ratio) in enumerate(ratios.items()):
        y = 40 + row * _ROW_HEIGHT
        parts += [
            f'<text x="{_LEFT - 8}" y="{y + 12}" text-anchor="end">{escape(measure)}</text>',
            f'<rect x="{_LEFT}" y="{y}" width="{ratio * scale:.0f}" height="15" fill="#1a8f55"/>',
            f'<text x="{_LEFT + 6 + ratio * scale:.0f}" y="{y + 12}">{ratio:.1f}x</text>',
        ]
    parts += [
        f'<path d="M{_LEFT + scale:.0f} 36 V{height - 26}" stroke="#202124" stroke-dasharray="3"/>',
        f'<text x="{_LEFT + scale:.0f}" y="{height - 12}" text-anchor="middle">nginx</text>',
    ]
    size = f'width="700" height="{height}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#202124">'
    return "\n".join([start, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])
