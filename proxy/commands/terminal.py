"""Tables and foreign text on a terminal."""

import sys


def say(text: str) -> None:
    print(f"think-proxy: {printable(text)}", file=sys.stderr)


def printable(text: str) -> str:
    """An upstream's words must not steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def print_table(heads: list[str], rows: list[list[str]]) -> None:
    lines = []
    for row in [heads, *rows]:
        cells = [cell.split("\n") for cell in row]
        lines += [[printable(cell[n]) if n < len(cell) else "" for cell in cells] for n in range(max(map(len, cells)))]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print()
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
