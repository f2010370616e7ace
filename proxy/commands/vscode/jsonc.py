"""Sets one value in JSON with comments, and leaves every other character as it is.

`json5` reads such a text, but cannot write it back with its comments.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import json5

_TOKEN = re.compile(
    r"""(?P<comment> //[^\r\n]* | /\*.*?\*/ )
      | "(?:[^"\\]|\\.)*+" | '(?:[^'\\]|\\.)*+'
      | [{}\[\],:] | [^\s{}\[\],:/"']++""",
    re.VERBOSE | re.DOTALL,
)
_FIRST_INDENT = re.compile(r"""^[ \t]+(?=["{])""", re.MULTILINE)
Key = str | int  # in an object, or in a list


class _Value(NamedTuple):
    """Where a value stands in the text."""

    start: int
    end: int
    members: "dict[Key, _Value]"  # of an object or a list. Of two with one key, the last counts, as in VS Code
    last_member_end: int | None = None
    has_trailing_comma: bool = False


def is_blank(text: str) -> bool:
    """Whether it has only comments and white space."""
    return not _TOKEN.sub(lambda token: "" if token["comment"] else token[0], text).strip()


def read(text: str) -> Any:
    """Raises ValueError, which names the line."""
    try:
        return json5.loads(text)
    except ValueError as error:
        problem = re.sub(r"^<string>:(\d+) ", r"line \1: ", str(error))
        raise ValueError(f"{problem}. A comma, a quote or a bracket may be missing before that") from None


def with_value(text: str, path: Sequence[Key], value: Any) -> str:
    """Replaces the value at the path, or adds it at the end of the object or list that the path leads into.

    `read` must have taken the text.
    """
    tokens = (token for token in _TOKEN.finditer(text) if not token["comment"])
    container = _read_value(next(tokens), tokens)
    for key in path[:-1]:
        container = container.members[key]
    line_end = "\r\n" if "\r\n" in text else "\n"
    step = found[0] if (found := _FIRST_INDENT.search(text)) else "    "
    new_line = line_end + step * len(path)
    written = json.dumps(value, indent=step).replace("\n", new_line)
    if old := container.members.get(path[-1]):
        return text[: old.start] + written + text[old.end :]
    member = f"{json.dumps(path[-1])}: {written}" if isinstance(path[-1], str) else written
    return _with_member(text, container, new_line + member, closing_line=line_end + step * (len(path) - 1))


def _with_member(text: str, container: _Value, member: str, closing_line: str) -> str:
    """It goes after any comments at the container's end, so that they stay beside what they are about."""
    closer = container.end - 1
    before = text[:closer].rstrip()
    gap = text[len(before) : closer]
    if container.has_trailing_comma:
        member += ","
    elif (end := container.last_member_end) is not None:
        before = f"{before[:end]},{before[end:]}"
    return before + member + (gap if "\n" in gap else closing_line) + text[closer:]


def _read_value(first: re.Match[str], tokens: Iterator[re.Match[str]]) -> _Value:
    if first[0] not in ("{", "["):
        return _Value(first.start(), first.end(), {})
    members: dict[Key, _Value] = {}
    last_member_end = None
    follows_comma = False
    while (token := next(tokens))[0] not in ("}", "]"):
        if follows_comma := token[0] == ",":
            continue
        key: Key = len(members)
        if first[0] == "{":
            key = json5.loads(token[0]) if token[0][0] in "\"'" else token[0]
            _colon = next(tokens)
            token = next(tokens)
        members[key] = _read_value(token, tokens)
        last_member_end = members[key].end
    return _Value(first.start(), token.end(), members, last_member_end, follows_comma)
