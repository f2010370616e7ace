"""A config file's plain data, with the line of every value, and what was wrong in reading it."""

from typing import Any

import msgspec

Place = tuple[str | int, ...]  # the keys and list positions that lead to a value


class Document(msgspec.Struct):
    """What `YamlReader` made of a file. `load.py` checks its data, and finds each problem's line in it."""

    data: Any = {}
    lines: dict[Place, int] = {}
    problems: list[tuple[Place, int, str]] = []  # each with its line

    def line(self, place: Place) -> int:
        """Gives the line of the value at a place, or of the nearest one around it."""
        while place and place not in self.lines:
            place = place[:-1]
        return self.lines.get(place, 1)
