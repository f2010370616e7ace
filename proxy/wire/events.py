"""The one form in which a rewritten reply reaches every client API.

    Start  (Aside | BlockStart Text Text... BlockEnd)...  Finish...  Usage

A choice has one open block at a time, so a writer never sees two tool calls, or a call and text, interleaved.
Every block ends before the first Finish, even in a reply that failed.
"""

import math
from typing import Any, Literal, NamedTuple, Protocol

import msgspec

from proxy.failure import Failure
from proxy.jsonio import Json, dig, merged
from proxy.text.pieces import Call
from proxy.wire.delta import Extras

BlockKind = Literal["reasoning", "answer", "call"]
_TOO_MANY_TOKENS = 2**40  # a count this large is not believed


class Start(msgspec.Struct, frozen=True):
    """The reply begins. It comes once, for all choices together."""

    id: str
    created: Any  # seconds since 1970, as the upstream gave them
    model: str  # under the name that the client asked for


class Aside(msgspec.Struct):
    """No text, but worth passing on: a chat choice has begun, the prompt has progressed, or an unknown field came."""

    choice: int
    extras: Extras


class BlockStart(msgspec.Struct):
    """A stretch of reasoning, of answer, or one call begins."""

    choice: int
    kind: BlockKind
    call: Call | None = None  # with its whole name, an id, and an index from 0; its arguments follow as Text


class Text(msgspec.Struct, gc=False):
    """More of the open block: a piece of a thought, of the answer, or of a call's arguments."""

    choice: int
    kind: BlockKind
    text: str  # empty only as the first of a call's block
    extras: Extras
    token_data: Extras | None = None
    call_extras: Json | None = None  # the other fields of a call's later fragment


class BlockEnd(msgspec.Struct):
    """The choice's open block ends."""

    choice: int
    kind: BlockKind
    complete: bool  # False if the reply failed inside the block
    is_cut: bool = False  # by a limit such as `max_tokens`


class Finish(msgspec.Struct, frozen=True):
    """One choice has ended, for this reason."""

    choice: int
    reason: str  # stop, length, tool_calls, content_filter or error
    stop_string: str | None  # the one at which the proxy ended the choice
    extras: Extras


class Usage(msgspec.Struct, frozen=True):
    """What the upstream said about the reply as a whole."""

    tokens: Json | None  # OpenAI's `usage`
    timings: Any  # llama-server's
    event_extras: Json  # from events that had no choices
    came_alone: bool  # the usage had an event of its own
    reasoning_share: float = 0  # of the characters that the model wrote
    whole_body: bytes | None = None  # of an upstream's reply that was not streamed


def with_reasoning_tokens(tokens: Json, reasoning_share: float) -> Json:
    """Returns the usage with an estimate of the reasoning tokens, where the upstream has not counted them."""
    output = tokens.get("completion_tokens")
    details = tokens.get("completion_tokens_details")
    needs_estimate = reasoning_share and not dig(details, "reasoning_tokens")
    if not needs_estimate or type(output) is not int or not 0 < output < _TOO_MANY_TOKENS:
        return tokens
    estimate = {"reasoning_tokens": math.ceil(output * reasoning_share)}
    return tokens | {"completion_tokens_details": merged(details, estimate)}


def usage_from_timings(timings: Any) -> Json | None:
    """Makes OpenAI's `usage` of llama-server's own counts, as of its latest token. None if they are missing."""
    prompt, cached, predicted = (dig(timings, key) for key in ("prompt_n", "cache_n", "predicted_n"))
    if not (isinstance(prompt, int) and isinstance(predicted, int)):
        return None
    return {"prompt_tokens": prompt + (cached if isinstance(cached, int) else 0), "completion_tokens": predicted}


class ReportedTokens(NamedTuple):
    """The counts of tokens that the upstream reported. One that it did not report is None."""

    prompt: int | None = None  # with the cached ones
    cached: int | None = None
    output: int | None = None


def reported_tokens(usage: Json | None, timings: Any) -> ReportedTokens:
    """Reads the counts from OpenAI's `usage`, or else from llama-server's timings."""
    usage = usage or usage_from_timings(timings) or {}
    cached = dig(usage, "prompt_tokens_details", "cached_tokens")
    if cached is None:
        cached = dig(timings, "cache_n")
    counts = usage.get("prompt_tokens"), cached, usage.get("completion_tokens")
    return ReportedTokens(
        *[count if type(count) is int and 0 <= count < _TOO_MANY_TOKENS else None for count in counts]
    )


NO_USAGE = Usage(None, None, {}, False)
Event = Start | Aside | BlockStart | Text | BlockEnd | Finish | Usage


class WriterOptions(msgspec.Struct, frozen=True):
    """What the request and the rules say about the client's side of a reply."""

    stream: bool
    include_usage: bool
    reasoning_fields: list[str]
    reasoning_id: bool
    reply_bytes: int  # the most that a writer may keep
    selected_fields: list[Any] | None = None  # llama-server's `response_fields`


class Writer(Protocol):
    """Turns the events of one reply into the bytes of one client API. Each folder in `apis/` has its own.

    `reply/reply.py` gives it every event once, in order, so it may keep state.
    """

    content_type: str

    def write(self, event: Event) -> bytes:
        """Returns the bytes to send for this event, which may be none yet."""

    def ping(self) -> bytes:
        """Returns the bytes that keep a quiet stream alive. It may be called before Start."""
        return b""

    def end(self, failure: Failure | None) -> bytes:
        """Returns the reply's last bytes.

        Only a stream is ended with a failure; a whole reply that fails becomes an HTTP error.
        """
