"""A place in text that may still grow, and the words in which a call's form is written down.

A template is a row of words, with any whitespace allowed around each. A word stands for itself, and may be missing if
it ends in `?`. The words in `_PLACEHOLDERS` stand for text that is captured. So they need spaces around them:
`<run NAME >`, not `<run NAME>`.
"""

import re
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from proxy.text.calls.tools import DeclaredTools
from proxy.text.scanner import skip_space

_NAME = re.compile(r"""[^\s<>\[\]{}()"'`=,]{0,256}""")
_PLACEHOLDERS = {"NAME": _NAME, "NAME:N": _NAME, "ID": _NAME, "WORD": _NAME, "KEY": re.compile(r'[^<>"]{0,1024}')}


class Mismatch(Exception):
    """The text is no call of the form that was tried."""


class OutOfSteps(Exception):
    pass


class Steps:
    """A budget for work that is done at a stretch, while no other request is served. A step takes about 1 µs."""

    def __init__(self, count: int = 150_000) -> None:
        self.left = count

    def spend(self, count: int) -> None:
        self.left -= count
        if self.left < 0:
            raise OutOfSteps


class Cursor:
    def __init__(self, text: str, at: int, tools: DeclaredTools, steps: Steps, *, is_uncut: bool = False) -> None:
        self.steps = steps
        self.text = text
        self.at = at
        self.tools = tools
        self.is_uncut = is_uncut  # the model ended the text itself
        self.ran_out = False  # something looked at the end of the text, so more text could change the outcome
        self.has_opening_tag = False
        self.call_name: str | None = None  # set once the text is clearly meant as a call; empty until it has a name
        self.is_mended = False  # it was only nearly right
        self.lacks_brace = False

    def at_end(self) -> bool:
        """After any whitespace, which it skips."""
        self.at = skip_space(self.text, self.at)
        self.ran_out |= self.at == len(self.text)
        return self.at == len(self.text)

    def take(self, literal: str) -> bool:
        self.steps.spend(1)
        at = skip_space(self.text, self.at)
        if self.text.startswith(literal, at):
            self.at = at + len(literal)
            return True
        self.ran_out |= literal.startswith(self.text[at : at + len(literal)])
        return False

    def expect(self, literal: str) -> None:
        if not self.take(literal):
            raise Mismatch

    def match(self, pattern: re.Pattern[str]) -> str:
        """After any whitespace; empty if it does not match. The pattern must also match each beginning of a match."""
        self.at = skip_space(self.text, self.at)
        found = pattern.match(self.text, self.at)
        self.steps.spend(1)
        self.at = found.end() if found else self.at
        self.ran_out |= self.at == len(self.text)
        return found[0] if found else ""

    def seek(self, pattern: re.Pattern[str]) -> re.Match[str]:
        """Moves past the next match."""
        self.steps.spend(2)
        found = pattern.search(self.text, self.at)
        if found is None:
            self.at, self.ran_out = len(self.text), True
            raise Mismatch
        self.at = found.end()
        return found

    def follow(self, template: str) -> dict[str, str] | None:
        """What its placeholders captured. None, without moving, if the text differs."""
        start, captured = self.at, {}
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
        start = self.at
        is_there = self.follow(template) is not None
        self.at = start
        return is_there

    def called(self, name: Any) -> str:
        """For the name in what is clearly meant as a call. It must be a declared tool's."""
        self.call_name = name if isinstance(name, str) else ""
        if not self.tools.find(self.call_name):
            raise Mismatch
        return self.call_name

    def schema_of(self, name: str) -> Any:
        return self.tools.schemas.get(self.tools.find(name) or "")


class WrittenCall(NamedTuple):
    name: str
    arguments: str  # a JSON object; of an unreadable call, all its text
    keys: frozenset[str]  # of the arguments
    end: int  # a place in the text
    id: Any = None
    is_doubtful: bool = False
    is_mended: bool = False
    is_unreadable: bool = False  # or it names no declared tool
    loose_end: str = ""  # its form's `loose_end`


class Form(NamedTuple):
    """One model's way to write calls: `section[0] (head ARGUMENTS tail)... section[1]`. Each text is a template."""

    head: str
    read_arguments: Callable[[Cursor, "Form", str], list[WrittenCall]]  # it gets the head's NAME, if that has one
    tail: str = ""
    section: tuple[str, str] = ("", "")
    may_lack_section_start: bool = False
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
        return "" if self.escapes_values and not hasattr(self.read_arguments, "value_end") else self.closing_tags[0]

    @property
    def closing_tags(self) -> list[str]:
        """Those that it cannot do without."""
        return [word for word in _words(f"{self.tail} {self.section[1]}") if not word.endswith("?")]


def first_words(template: str) -> list[str]:
    """Those with which a text that follows the template can begin."""
    words = _words(template)
    count = next((n for n, word in enumerate(words, 1) if not word.endswith("?")), len(words))
    return [word.removesuffix("?") for word in words[:count]]


@cache
def _words(template: str) -> list[str]:
    return template.split()
