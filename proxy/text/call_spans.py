"""Where tool calls stand in text, whatever markup their arguments contain.

    JSON     <tool_call>{"name": N, "arguments": {...}}</tool_call>
    tagged   <tool_call><function=N><parameter=K>V</parameter></function></tool_call>
             <tool_call>N<arg_key>K</arg_key><arg_value>V</arg_value></tool_call>

JSON's quotes say where it ends. The tagged forms escape nothing, so their tags are paired like brackets,
and an ending that pairs with nothing shows that the previous ending was part of a value.
"""

import re
from collections.abc import Container

from proxy.text.scanner import markers, skip_space

OPEN, CLOSE = "<tool_call>", "</tool_call>"
NAME = r"[\w.:/-]"

_JSON_TOKEN = re.compile(r'[\s\d{}\[\]:,.+\-Eaeflnrstu]++|"(?:[^"\\]++|\\.)*+"', re.DOTALL)
_HEAD = rf"{OPEN}\s*+(?:<function=|{NAME}++\s*+<arg_key>)"
_MARK = re.compile(
    rf"(?P<bare>{OPEN}\s*+{NAME}++\s*+{CLOSE})|(?P<head>{_HEAD})|(?P<json>{OPEN}\s*+\{{)"
    rf"|(?P<ending>(?:</function>|</arg_value>)\s*+{CLOSE})"
)
_NAMED = re.compile(rf"{OPEN}\s*+(?:<function=([^<>]++)>|({NAME}++)\s*+<)")
_UNFINISHED_HEAD = re.compile(rf"{OPEN}\s*+{NAME}*+\s*+(.{{0,{len(CLOSE)}}})\Z", re.DOTALL)
_AFTER_NAME = markers(("<function=", "<arg_key>", CLOSE))


def _json_end(text: str, at: int) -> int:
    while token := _JSON_TOKEN.match(text, at):
        at = token.end()
    return at


def closed_at(text: str, start: int) -> int | None:
    """The end of the call at `start`, if it is of a form that no later text can extend."""
    mark = _MARK.match(text, start)
    if mark and mark.lastgroup == "bare":
        return mark.end()
    if mark and mark.lastgroup == "json":
        end = _json_end(text, mark.end())
        return end + len(CLOSE) if text.startswith(CLOSE, end) else None
    return None


def unfinished_at(text: str, start: int, tools: Container[str]) -> bool:
    """Whether the text from `start` on may be a call to one of the tools that is still being written."""
    if not text.startswith(OPEN, start):
        return OPEN.startswith(text[start : start + len(OPEN)])
    if mark := _MARK.match(text, start):
        if mark.lastgroup != "json":
            named = _NAMED.match(text, start)
            return named is None or (named[1] or named[2]).strip() in tools
        end = _json_end(text, mark.end())
        return text.startswith('"', end) or CLOSE.startswith(text[end : end + len(CLOSE)])
    head = _UNFINISHED_HEAD.match(text, start)
    return head is not None and _AFTER_NAME.begin_with(head[1])


def spans(text: str) -> dict[int, list[int]]:
    """For each place where a call may end, in order: where it may start, the likeliest place first."""
    found: dict[int, list[int]] = {}
    heads: list[int] = []
    extendable: list[int] = []
    at = 0
    while mark := _MARK.search(text, at):
        at = mark.end()
        if mark.lastgroup == "head":
            heads.append(mark.start())
        elif mark.lastgroup == "ending":
            if starts := [heads.pop(), *heads[:1]] if heads else extendable:
                found[at] = starts
            extendable = [] if text.startswith("<", skip_space(text, at)) else starts
        elif end := closed_at(text, mark.start()):
            at, found[end] = end, [mark.start()]
    return found
