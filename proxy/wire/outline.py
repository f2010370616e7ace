"""Reduces a chat to hashes, so that two requests can be compared without keeping the text of either.

A chat's opening is its tools and its instructions, which are the leading system messages. `cache_miss.py` compares
outlines to say why a server read a prompt again.
"""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from proxy.jsonio import Json, decoded, dig, dumps
from proxy.wire.body import Body, is_system, role_of

_MOST_LINES = 5000  # of the instructions. All that follow count as one


class Outline(Struct, frozen=True, gc=False):
    """The shape of one chat: a hash of its tools, of its instructions and of each message, and where its turns lie.

    Thoughts are left out of the hashes, since clients and templates drop them at will.
    """

    model: str
    tools: int | None  # None if there are none
    instructions: int  # the leading system messages
    messages: tuple[int, ...]  # all that follow those
    system_messages: int  # how many lead
    first_answer: int | None  # this and the next two are places in `messages`
    last_question: int | None  # the user's last message
    first_thought_of_turn: int | None  # the first message after that which has a thought
    opening_share: float  # of the chat's bytes, for the tools and the instructions together

    @property
    def is_side_request(self) -> bool:
        """Whether it has no tools and no answer yet, as a request for a title has. So has a plain chat's first turn."""
        return self.tools is None and self.first_answer is None

    def begins_with(self, other: "Outline") -> bool:
        """Whether this chat has all of the other, and more."""
        if (self.model, self.tools, self.instructions) != (other.model, other.tools, other.instructions):
            return False
        return len(self.messages) > len(other.messages) and self.messages[: len(other.messages)] == other.messages


class OpeningHashes(Struct, frozen=True, gc=False):
    """One hash for each tool, and for each line of the instructions. They tell where two outlines differ."""

    tools: tuple[int, ...]
    lines: tuple[int, ...]


def outline_of(body: Body) -> Outline:
    """Makes the outline of a chat's body."""
    all_messages = body.objects("messages")
    instructions = list(takewhile(is_system, all_messages))
    messages = all_messages[len(instructions) :]
    tools = dumps(body.without()["tools"]) if body.has_items("tools") else b""
    system_text = dumps([message.get("content") for message in instructions])
    hashes = []
    opening_bytes = all_bytes = len(tools) + len(system_text)
    for message in messages:
        encoded = dumps((message.get("role"), message.get("content"), message.get("tool_calls")))
        hashes.append(xxh3_64_intdigest(encoded))
        all_bytes += len(encoded)
    places = range(len(messages))
    last_question = next((place for place in reversed(places) if role_of(messages[place]) == "user"), None)
    turn = places[last_question or 0 :]
    return Outline(
        model=body.model,
        tools=xxh3_64_intdigest(tools) if tools else None,
        instructions=xxh3_64_intdigest(system_text),
        messages=tuple(hashes),
        system_messages=len(instructions),
        first_answer=next((place for place in places if role_of(messages[place]) == "assistant"), None),
        last_question=last_question,
        first_thought_of_turn=next(
            (place for place in turn if decoded(messages[place].get("reasoning_content"))), None
        ),
        opening_share=opening_bytes / all_bytes,
    )


def conversation_of(sent: Body) -> int:
    """Gives a number that is the same for all requests of one conversation: a hash of the user's first messages.

    `sent` is the chat before any rule, since `late_lines` puts lines there that may change from turn to turn.
    """
    before_the_first_answer = takewhile(lambda message: role_of(message) != "assistant", sent.objects("messages"))
    contents = [message.get("content") for message in before_the_first_answer if not is_system(message)]
    return xxh3_64_intdigest(dumps(contents))


def opening_hashes_of(body: Body) -> OpeningHashes:
    """Hashes each tool of a chat, and each line of its instructions."""
    text = "\n".join(_texts(list(takewhile(is_system, body.objects("messages")))))
    tools = [xxh3_64_intdigest(dumps(tool)) for tool in body.objects("tools")]
    return OpeningHashes(tuple(tools), tuple(map(hash, text.split("\n", _MOST_LINES))))


def _texts(messages: list[Json]) -> Iterator[str]:
    """Yields the text of each message, or of each of its parts."""
    for message in messages:
        content: Any = decoded(message.get("content"))
        parts = [dig(part, "text") for part in content] if isinstance(content, list) else [content]
        yield from (part for part in parts if isinstance(part, str))
