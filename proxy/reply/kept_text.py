"""Keeps what one choice has written, for as long as a retry or `promote_reasoning` may need it."""

from io import StringIO

from msgspec import Struct


class KeptText(Struct, gc=False):
    _limit: int  # characters
    _thought: StringIO | None  # None where it is not needed, or has passed the limit
    _answer: StringIO | None
    thought_characters: int = 0
    has_answer: bool = False  # which is more than whitespace

    def add_thought(self, text: str) -> None:
        self.thought_characters += len(text)
        if self._thought:
            self._thought.write(text)
            self._thought = self._thought if self.thought_characters <= self._limit else None

    def add_answer(self, text: str) -> None:
        if not self.has_answer and text.strip():
            self.has_answer, self._thought = True, None
        if self._answer:
            self._answer.write(text)
            self._answer = self._answer if self._answer.tell() <= self._limit else None

    @property
    def thought(self) -> str:
        return self._thought.getvalue() if self._thought else ""

    @property
    def answer(self) -> str:
        return self._answer.getvalue() if self._answer else ""
