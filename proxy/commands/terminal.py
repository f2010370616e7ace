"""Tables and foreign text on a terminal."""

import sys

from proxy.config.describe import printable as printable


def say(text: str) -> None:
    print(f"think-proxy: {printable(text)}", file=sys.stderr)


def print_table(heads: list[str], rows: list[list[str]]) -> None:
    lines = []
    for row in [heads, *rows]:
        cells = [cell.split("\n") for cell in row]
        lines += [[printable(cell[n]) if n < len(cell) else "" for cell in cells] for n in range(max(map(len, cells)))]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print()
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
