"""How much JSON would grow into, found without decoding it."""

import re

from msgspec import Raw


def has_more_values(data: bytes | Raw, most: int) -> bool:
    return len(data) > 2 * most and _has_more_outside_strings(bytes(data), b",[{", most)


def has_more_keys(data: bytes, most: int) -> bool:
    return len(data) > 5 * most and _has_more_outside_strings(data, b":", most)


def _has_more_outside_strings(data: bytes, marks: bytes, most: int) -> bool:
    if sum(map(data.count, marks)) <= most:  # much quicker, and nearly always enough
        return False
    without_escapes = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks_and_quotes = without_escapes.translate(None, bytes(set(range(256)).difference(marks + b'"')))
    return re.match(rb'(?:(?:"[^"]*+")*+[^"]){%d}+' % (most + 1), marks_and_quotes) is not None
