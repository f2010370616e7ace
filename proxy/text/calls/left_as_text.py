"""Finds what looks like a call in an answer that has been sent as text, and says why it is only text.

Nothing that is found here is run. The model is asked about it, and later calls wait for that. So this can be generous:
besides the known forms, it finds any markup or JSON that names a declared tool and one of its arguments, as in

    <invoke name="start_helper"><task>Port it</task></invoke>       for a tool startHelper(task)
"""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from proxy.jsonio import dig
from proxy.text.calls.cursor import Cursor, Mismatch, OutOfSteps, Steps, WrittenCall
from proxy.text.calls.forms import UNOPENED_JSON
from proxy.text.calls.json_syntax import json_calls
from proxy.text.calls.quotations import Markdown, ToolResults
from proxy.text.calls.reading import BEGINNINGS, Setting, read_at
from proxy.text.calls.runs import JSON_CALL_START
from proxy.text.calls.tools import DeclaredTools, plain_name

Quotation = Literal["code_fence", "inline_code", "set_off", "result"]  # set off: as a block quote, or indented
Flaw = Literal["unknown_tool", "unreadable", "unknown_form", "too_long"]

# `<tool_call>`, `{"name"` or `[get(`
_KNOWN_START = re.compile(rf"{BEGINNINGS.pattern.pattern}|{JSON_CALL_START.pattern}|\[\s*[\w.-]{{1,200}}\(")
# What follows the name in `{"name": "other", "arguments": …`
_HAS_ARGUMENTS = re.compile(r"""\s*,\s*["'](?:arguments|parameters|args)["']""")
# What prose about calls has in place of a name: `function_name`, `<tool-name>`, `...`
_STANDS_FOR_A_NAME = re.compile(r"\W*(?:function|tool)?[\W_]?(?:name)?\W*", re.IGNORECASE)
# The `get` of `<invoke name="get">`, `<get>` or `[TOOL]get(`
_NAME_IN_MARKUP = re.compile(r"""(?<=["'=<>:\[\]|｜])\s?([A-Za-z_][\w.-]{0,127}+)(?=["'<>\[({\s|｜])""")
# The `city` of `<city>`, `"city":` or `(city=`
_KEY_IN_MARKUP = re.compile(r"""(?<=["'=<>({,\s])([A-Za-z_][\w.-]{0,127}+)(?=["'<>=:])""")
# Text that ends in `<invoke name="`, in `[TOOL]`, or in `{"arguments": {…}, "name": "`
_MARKUP_BEFORE_A_NAME = re.compile(
    r"""(?: (?:<(?!\s)|[{\[]) [^<>{}\[\]]{0,200}                     # the name is inside a tag or an object,
          | [<\[] [^<>\[\]\n]{1,100} [>\]] \s?                       # or right after a tag,
          | \{\s*["'](?:arguments|parameters|args) .* name["']\s*:\s*["']   # or comes after its arguments
        )\Z""",
    re.VERBOSE | re.DOTALL,
)
# What a call is wrapped in, at the end of the text before it: `<calls><call>`, `[` or `{"function": `
_OUTER_MARKUP = re.compile(r"(?:(?:<(?!/)[^<>\n]{1,100}+>|\[|\{[^{}]{0,100}+)\s*+)*+\Z")
# What may follow the end of a call's value: the `task></invoke>` after `</`
_REST_OF_A_CALL = re.compile(r"[\w:.-]{0,100}+>?(?:[\s,}\]]|</[^<>]{1,100}>)*+")
# The `</` of `<task>Port it</task>`, or the `}` of `{"task": "Port it"}`
_END_OF_A_VALUE = re.compile(r"[}\]]|</|/>|\Z")
# Nothing but tags, fences and whitespace, as "</tool_call> ```"
_ONLY_CLOSING_MARKUP = re.compile(r"(?:[\s`~]|</?[^<>]{1,100}>)*+")
# `<tool_call>` or `"arguments":`
_SIGN_OF_A_CALL = re.compile(rf"""{BEGINNINGS.pattern.pattern}|["'](?:arguments|parameters)["']\s*:""")
# "- ", "1. " or "2) "
_LIST_ITEM = re.compile(r"(?:[-*+]|\d+[.)])\s")
# "```" or "```json"
_OPENING_FENCE = re.compile(r"\s*```(?:json)?\s*")
_LAST_CHARACTERS = {"<": (">", "}"), "{": ("}", ">"), "[": ("]", "}")}  # of markup that begins so
_MOST_STEPS = 50_000
_NEAR = 500  # characters between a tool's name and the rest of its call
_SEARCHED_FOR_FORMS = 2**20  # characters at the answer's end, like the next
_SEARCHED_FOR_NAMES = 2**17


class LeftCall(NamedTuple):
    """One stretch of an answer that looks like a call, with all that tells whether the model meant it."""

    start: int
    end: int  # of one that cannot be read, only as far as it surely reaches
    name: str  # as the model wrote it
    tool: str | None  # the declared one that it means
    is_tagged: bool  # it is not bare JSON or Python
    call: WrittenCall | None = None  # if it can be read
    flaw: Flaw | None = None  # if it cannot
    quotation: Quotation | None = None
    ends_answer: bool = False  # or only other calls follow it
    may_be_data: bool = False  # it has no known form and stands within a line, as `<input type="search" name="query">`


def ends_in_markup(answer: str) -> bool:
    """Whether the answer ends as a call would. It is a quick test, for one that matters only if it ends in a call."""
    return answer[-_NEAR:].rstrip(" \t\r\n`~").endswith((">", "}", "]"))


def find_left_calls(answer: str, tools: DeclaredTools, results: ToolResults) -> list[LeftCall]:
    """Returns all that looks like a call in the answer, in order.

    If the search takes too long, the last stands for any calls in the rest.
    """
    found: list[LeftCall] = []
    steps = Steps(_MOST_STEPS)
    markdown = Markdown()
    try:
        for left in _in_any_form(answer, tools, steps):
            markdown = markdown.after(answer[found[-1].start if found else 0 : left.start])
            quotation = _quotation(answer, left, markdown, results, steps)
            found.append(left._replace(quotation=quotation))
    except OutOfSteps:
        searched_to = found[-1].end if found else max(0, len(answer) - _SEARCHED_FOR_FORMS)
        if sign := _SIGN_OF_A_CALL.search(answer, searched_to):
            return [*found, LeftCall(sign.start(), len(answer), "", None, is_tagged=True, flaw="too_long")]
    end = len(answer)
    for place in reversed(range(len(found))):
        if not _reaches_to(end, answer, found[place]):
            break
        found[place] = found[place]._replace(ends_answer=True)
        end = found[place].start
    return found


def _in_any_form(answer: str, tools: DeclaredTools, steps: Steps) -> Iterator[LeftCall]:
    """Yields the calls in a known form and the lookalikes between them, in order."""
    searched_to = at = max(0, len(answer) - _SEARCHED_FOR_FORMS)
    while start := _KNOWN_START.search(answer, at):
        steps.spend(20)
        at = start.start() + 1
        if known := _in_a_known_form(answer, start.start(), tools, steps):
            yield from _lookalikes(answer, searched_to, start.start(), tools, steps)
            yield from known
            searched_to = at = known[-1].end
    yield from _lookalikes(answer, searched_to, len(answer), tools, steps)


def _in_a_known_form(answer: str, start: int, tools: DeclaredTools, steps: Steps) -> list[LeftCall]:
    """Returns the calls that begin at `start` in one of the forms of forms.py, readable or not."""
    if not BEGINNINGS.at(answer, start) and JSON_CALL_START.match(answer, start):
        return _bare_json(answer, start, tools, steps)
    is_tagged = BEGINNINGS.at(answer, start) is not None
    found = []
    for call in read_at(answer, start, Setting(tools, steps), as_whole_answer=not is_tagged).calls:
        left = LeftCall(start, call.end, call.name, tools.find_loosely(call.name), is_tagged)
        if not call.is_unreadable:
            found.append(left._replace(call=call))
        elif tools.find(call.name):
            found.append(left._replace(flaw="unreadable"))
        elif not _STANDS_FOR_A_NAME.fullmatch(call.name):
            found.append(left._replace(flaw="unknown_tool"))
    return found


def _bare_json(answer: str, start: int, tools: DeclaredTools, steps: Steps) -> list[LeftCall]:
    """Returns the calls that begin at `start` as JSON with no tag.

    Unlike the filter, it also reads a call that lacks a required argument.
    """
    cursor = Cursor(answer, start, tools, steps)
    try:
        calls = json_calls(cursor, UNOPENED_JSON, "")
    except Mismatch:
        name = cursor.call_name
        if name and not tools.find_loosely(name) and _HAS_ARGUMENTS.match(answer, cursor.at):
            return [LeftCall(start, cursor.at, name, None, is_tagged=False, flaw="unknown_tool")]
        return []  # it may be a lookalike
    return [LeftCall(start, cursor.at, call.name, tools.find(call.name), is_tagged=False, call=call) for call in calls]


def _lookalikes(answer: str, begin: int, end: int, tools: DeclaredTools, steps: Steps) -> Iterator[LeftCall]:
    """Yields the markup or JSON, between two places, that names a declared tool and one of its arguments."""
    end_of_meant_call: int | None = None  # of the latest, unless that may be data
    for name in _NAME_IN_MARKUP.finditer(answer, max(begin, len(answer) - _SEARCHED_FOR_NAMES), end):
        steps.spend(2)
        if name.start() < begin:
            continue
        tool = tools.find_loosely(name[1])
        if not tool:
            continue
        steps.spend(50)
        if not _end_of_a_key(answer, max(begin, name.start() - _NEAR), name, tools.schemas[tool]):
            continue
        steps.spend(500)
        markup = _MARKUP_BEFORE_A_NAME.search(answer, max(begin, name.start(1) - _NEAR), name.start(1))
        if markup and (key_end := _end_of_a_key(answer, markup.start(), name, tools.schemas[tool])):
            outer = _OUTER_MARKUP.search(answer, max(begin, markup.start() - _NEAR), markup.start()) or markup
            value_end = _END_OF_A_VALUE.search(answer, key_end, max(end, key_end))
            start = outer.start()
            begin = max(name.end(), value_end.end() if value_end else key_end)
            is_tagged = answer[start] == "<"
            flaw = _flaw_of_lookalike(name[1], tools, is_tagged=is_tagged)
            has_known_start = _KNOWN_START.match(answer, start) is not None
            starts_line = not answer[max(0, start - _NEAR) : start].rpartition("\n")[2].strip()
            follows_a_call = end_of_meant_call and _REST_OF_A_CALL.fullmatch(answer, end_of_meant_call, start)
            may_be_data = not (has_known_start or starts_line or follows_a_call)
            end_of_meant_call = None if may_be_data else begin
            yield LeftCall(start, begin, name[1], tool, is_tagged, flaw=flaw, may_be_data=may_be_data)


def _flaw_of_lookalike(name: str, tools: DeclaredTools, *, is_tagged: bool) -> Flaw:
    if is_tagged:
        return "unknown_form"
    return "unreadable" if tools.find(name) else "unknown_tool"


def _end_of_a_key(answer: str, start: int, name: re.Match[str], schema: object) -> int | None:
    """Returns the place after the first of the tool's arguments that is named near the tool's own name, if any is."""
    properties = dig(schema, "properties")
    keys = set(map(plain_name, properties)) if isinstance(properties, dict) else set()
    for key in _KEY_IN_MARKUP.finditer(answer, start, name.end() + _NEAR):
        if key.start() != name.start(1) and plain_name(key[1]) in keys:
            return key.end()
    return None


def _quotation(answer: str, left: LeftCall, markdown: Markdown, results: ToolResults, steps: Steps) -> Quotation | None:
    """Returns what shows the call to be a quotation, if anything does. `markdown` is the state at the call's start.

    A fence around JSON that is the whole answer quotes nothing.
    """
    steps.spend(20)
    if results.hold(answer[left.start : left.end], steps):
        return "result"
    if markdown.is_in_fence:
        begins_answer = not left.is_tagged and _OPENING_FENCE.fullmatch(answer, 0, left.start)
        return None if begins_answer and _reaches_to(len(answer), answer, left) else "code_fence"
    touches_a_backtick = answer.endswith("`", 0, left.start) or answer.startswith("`", left.end)
    if markdown.has_odd_backticks and touches_a_backtick:  # one that is further off may be a stray
        return "inline_code"
    return "set_off" if markdown.is_set_off and _is_set_off_from_prose(answer, left.start) else None


def _is_set_off_from_prose(answer: str, start: int) -> bool:
    """Whether a line that is a block quote or indented stands apart from prose before it.

    A block quote always does. Under an item of a list, an indent only continues that item.
    """
    *earlier_lines, line = answer[max(0, start - 4 * _NEAR) : start].split("\n")
    unindented = [earlier for earlier in earlier_lines if earlier[:1].strip()]
    is_in_a_list = bool(unindented) and _LIST_ITEM.match(unindented[-1]) is not None
    return line.lstrip().startswith(">") or (bool(answer[:start].strip()) and not is_in_a_list)


def _reaches_to(end: int, answer: str, left: LeftCall) -> bool:
    """Whether nothing but closing markup lies between a call and this place.

    Where a call cannot be read, its end is not known. So it is enough that the text ends as such a call would.
    """
    if left.call:
        return _ONLY_CLOSING_MARKUP.fullmatch(answer, min(left.end, end), end) is not None
    return answer[max(0, end - _NEAR) : end].rstrip(" \t\r\n`~").endswith(_LAST_CHARACTERS.get(answer[left.start], ()))
