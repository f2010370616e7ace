"""A place in text that may still grow, and the words in which a call's form is written down.

A template is a row of words, with any whitespace allowed around each. A word stands for itself, and may be missing if
it ends in `?`. The words in `_PLACEHOLDERS` stand for text that is captured. So they need spaces around them:
`<run NAME >`, not `<run NAME>`.

    The template           The text           What is captured
    ---------------------  -----------------  -------------------------
    <function= NAME >      <function=get>     NAME is `get`
    functions.? NAME:N     functions.get:0    NAME:N is `get:0`
    <parameter= KEY >      <parameter=a b>    KEY is `a b`
    <function= NAME >      <functi            Nothing, but `ran_out` is set
"""

import re
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from proxy.text.calls.tools import DeclaredTools
from proxy.text.scanner import skip_space

# `get`, `my-now`, `functions.get:0`: all up to whitespace, a bracket, a quote, `=` or a comma
_NAME = re.compile(r"""[^\s<>\[\]{}()"'`=,]{0,256}""")
_PLACEHOLDERS = {"NAME": _NAME, "NAME:N": _NAME, "ID": _NAME, "WORD": _NAME, "KEY": re.compile(r'[^<>"]{0,1024}')}


class Mismatch(Exception):
    """The text is no call of the form that was tried."""


class OutOfSteps(Exception):
    """The budget of `Steps` is used up."""


class Steps:
    """A budget for work that is done at a stretch, while no other request is served. A step takes about 1 µs."""

    def __init__(self, count: int = 150_000) -> None:
        self.left = count

    def spend(self, count: int) -> None:
        self.left -= count
        if self.left < 0:
            raise OutOfSteps


class Cursor:
    """Holds the place that one try to read a form has reached, and what that try has learnt on the way.

    reading.py makes one for each form that it tries, and hands it to the form's reader of arguments.
    """

    def __init__(self, text: str, at: int, tools: DeclaredTools, steps: Steps, *, is_uncut: bool = False) -> None:
        self.steps = steps
        self.text = text
        self.at = at
        self.tools = tools
        self.is_uncut = is_uncut  # the model ended the text itself
        self.ran_out = False  # something looked at the end of the text, so more text could change the outcome
        self.has_opening_tag = False
        self.call_name: str | None = None  # set once the text is clearly meant as a call; empty until it has a name
        self.is_repaired = False  # it was only nearly right
        self.lacks_brace = False  # a last `}` was missing, and has been added

    def at_end(self) -> bool:
        """Skips any whitespace, and says whether the text ends there."""
        self.at = skip_space(self.text, self.at)
        if self.at != len(self.text):
            return False
        self.ran_out = True
        return True

    def take(self, literal: str) -> bool:
        """Moves past this text if it comes next, after any whitespace, and says whether it did."""
        self.steps.spend(1)
        at = skip_space(self.text, self.at)
        if self.text.startswith(literal, at):
            self.at = at + len(literal)
            return True
        if literal.startswith(self.text[at : at + len(literal)]):
            self.ran_out = True
        return False

    def expect(self, literal: str) -> None:
        """Moves past this text, or raises Mismatch."""
        if not self.take(literal):
            raise Mismatch

    def match(self, pattern: re.Pattern[str]) -> str:
        """Moves past any whitespace and a match, and returns the match, or "" if there is none.

        The pattern must also match each beginning of a match, or `ran_out` would not be set for one that is cut.
        """
        self.at = skip_space(self.text, self.at)
        found = pattern.match(self.text, self.at)
        self.steps.spend(1)
        self.at = found.end() if found else self.at
        if self.at == len(self.text):
            self.ran_out = True
        return found[0] if found else ""

    def seek(self, pattern: re.Pattern[str]) -> re.Match[str]:
        """Moves past the next match, however far off, and returns it. Raises Mismatch if there is none."""
        self.steps.spend(2)
        found = pattern.search(self.text, self.at)
        if found is None:
            self.at = len(self.text)
            self.ran_out = True
            raise Mismatch
        self.at = found.end()
        return found

    def follow(self, template: str) -> dict[str, str] | None:
        """Moves past text that fits the template, and returns what its placeholders captured.

        If the text differs, it returns None and does not move.
        """
        start = self.at
        captured = {}
        for word in _words(template):
            if word in _PLACEHOLDERS:
                captured[word] = self.match(_PLACEHOLDERS[word]).strip()
                is_there = bool(captured[word])
            else:
                is_there = self.take(word.removesuffix("?")) or word.endswith("?")
            if not is_there:
                self.at = start
                return None
        return captured

    def sees(self, template: str) -> bool:
        """Whether text that fits the template comes next. It does not move."""
        start = self.at
        is_there = self.follow(template) is not None
        self.at = start
        return is_there

    def called(self, name: Any) -> str:
        """Notes that the text is clearly meant as a call, and returns its name. Raises Mismatch if no tool has that."""
        self.call_name = name if isinstance(name, str) else ""
        if not self.tools.find(self.call_name):
            raise Mismatch
        return self.call_name

    def schema_of(self, name: str) -> Any:
        return self.tools.schemas.get(self.tools.find(name) or "")


class WrittenCall(NamedTuple):
    """One call as it was read from a model's text. recovery.py makes a `Call` of it if it counts."""

    name: str
    arguments: str  # a JSON object; of an unreadable call, all its text
    keys: frozenset[str]  # of the arguments
    end: int  # a place in the text
    id: Any = None
    is_doubtful: bool = False  # it lacks a tag or its last brace, or its form has no tag
    is_repaired: bool = False  # it was only nearly right
    is_unreadable: bool = False  # or it names no declared tool
    loose_end: str = ""  # its form's `loose_end`


class Form(NamedTuple):
    """One model's way to write calls: `section[0] (head ARGUMENTS tail)... section[1]`. Each text is a template."""

    head: str
    read_arguments: Callable[[Cursor, "Form", str], list[WrittenCall]]  # it gets the head's NAME, if that has one
    tail: str = ""
    section: tuple[str, str] = ("", "")
    may_lack_section_start: bool = False  # then the call is read, but is doubtful
    is_whole_answer: bool = False  # it looks like ordinary data, so nothing may come before it
    mistaken_tails: tuple[str, ...] = ()  # tags that small models write in place of `tail`
    escapes_values: bool = True  # False if a string value may hold the closing tag as it is

    @property
    def loose_end(self) -> str:
        """Text that shows, if it comes after a call, that the call went on: a second `}`, or a second closing tag.

        It is empty for a form whose end no value can be mistaken for.
        """
        if not self.closing_tags:
            return "}"
        has_tagged_values = hasattr(self.read_arguments, "value_end")  # `Tagged`, which escapes nothing
        return self.closing_tags[0] if has_tagged_values or not self.escapes_values else ""

    @property
    def closing_tags(self) -> list[str]:
        """The closing tags that a call of this form cannot do without."""
        return [word for word in _words(f"{self.tail} {self.section[1]}") if not word.endswith("?")]


def first_words(template: str) -> list[str]:
    """Returns the words with which a text that follows the template can begin: `a` and `b` for `a? b c`."""
    words = _words(template)
    count = next((place for place, word in enumerate(words, 1) if not word.endswith("?")), len(words))
    return [word.removesuffix("?") for word in words[:count]]


@cache
def _words(template: str) -> list[str]:
    return template.split()
