"""Tells a think tag that a model only talks about from one that it means.

It looks for "</think>" and then…    quoted: a mark opens right before it, and closes right after it
I will say "Hi"</think>"Hi"          meant: the mark before it closes a quotation
"""

_CLOSING_MARKS = {"`": "`", '"': '"', "'": "'", "\u2018": "\u2019", "\u201c": "\u201d", "\u00ab": "\u00bb"}
_BEFORE_AN_OPENING_MARK = frozenset(" \t\r\n([{=")
_BEFORE_A_CLOSING_MARK = frozenset(".!?)]}")
LOOKBEHIND = 128  # characters before a tag that decide


def mark_that_would_close(before: str) -> str | None:
    """Returns the mark that would close a quotation, if this text ends in a mark that opens one.

    A mark that both opens and closes is judged by the character before it, or else by how many of them the line has.
    """
    mark = before[-1:]
    closing = _CLOSING_MARKS.get(mark)
    if closing != mark:  # it is no mark, or one that only ever opens
        return closing
    line = before[-LOOKBEHIND:].rpartition("\n")[2]
    if line.endswith("```"):  # a code fence
        return None
    line = line.rstrip(mark) if mark == "`" else line[:-1]  # code may stand between two backticks on each side
    if not line or line[-1] in _BEFORE_AN_OPENING_MARK:
        return mark
    if line[-1] in _BEFORE_A_CLOSING_MARK:
        return None
    return mark if line.replace("``", "`").count(mark) % 2 == 0 else None
