"""CPU relative to nginx, as an SVG bar chart."""

from html import escape

_COLOURS = {"nginx": "#9aa0a6", "passthrough": "#7aa7e0", "think-proxy": "#1a8f55"}


def chart(ratios: dict[str, dict[str, float]]) -> str:
    """`ratios`: for each measure, each server's."""
    scale = 520 / max(row[name] for row in ratios.values() for name in _COLOURS)
    parts, y = ['<text x="16" y="26" font-weight="bold" font-size="15">CPU time, relative to nginx</text>'], 36
    for measure, row in ratios.items():
        parts.append(f'<text x="16" y="{y + 18}" font-weight="bold">{escape(measure)}</text>')
        y += 26
        for name, colour in _COLOURS.items():
            width = row[name] * scale
            parts += [
                f'<text x="104" y="{y + 12}" text-anchor="end">{name}</text>',
                f'<rect x="112" y="{y}" width="{width:.0f}" height="15" fill="{colour}"/>',
                f'<text x="{118 + width:.0f}" y="{y + 12}">{row[name]:.1f}x</text>',
            ]
            y += 19
    size = f'width="700" height="{y + 14}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#202124">'
    return "\n".join([start, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])
