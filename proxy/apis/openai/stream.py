"""Writes a reply as OpenAI's server-sent chunks."""

from collections import defaultdict

from msgspec import Struct

from proxy.apis.envelope import SLOT, split_at_slot
from proxy.apis.openai.errors import error_body
from proxy.failure import Failure
from proxy.jsonio import Json, dumps, new_id
from proxy.text.pieces import Call
from proxy.wire.delta import Extras
from proxy.wire.events import Aside, BlockStart, Event, Finish, Start, Text, Usage, WriterOptions


def data_event(value: Json) -> bytes:
    return b"data: %b\n\n" % dumps(value)


def head_fields(start: Start, kind: str) -> Json:
    return {"id": start.id, "created": start.created, "model": start.model, "object": kind}


def call_entry(call: Call) -> Json:
    function = {**call.function_extras, "name": call.name, "arguments": call.arguments}
    return {**call.extras, "id": call.id, "type": call.extras.get("type") or "function", "function": function}


class TextStream:
    """Streams a text completion, and is the base of the chat's stream and of llama-server's own.

    The finishes wait for the usage, which the last of them may carry.
    """

    content_type = "text/event-stream"
    _object = "text_completion"
    _last_line = b"data: [DONE]\n\n"

    def __init__(self, options: WriterOptions) -> None:
        self._options = options
        self._head: Json = {}
        self._finishes: list[Finish] = []

    def write(self, event: Event) -> bytes:
        if type(event) is Text:
            return self._write_text(event)
        match event:
            case Start():
                self._head = head_fields(event, self._object)
            case Aside():
                return data_event(self._chunk(event.choice, self._aside_fields(event), event.extras))
            case Finish():
                self._finishes.append(event)
            case Usage():
                return b"".join(map(data_event, self._closing_chunks(event)))
            case BlockStart():
                self._start_block(event)
        return b""

    def ping(self) -> bytes:
        return b": ping\n\n"

    def end(self, failure: Failure | None) -> bytes:
        return (data_event(error_body(failure)) if failure else b"") + self._last_line

    def _write_text(self, event: Text) -> bytes:
        return data_event(self._chunk(event.choice, self._text_fields(event), event.extras, event.token_data))

    def _chunk(self, index: int, fields: Json, extras: Extras, token_data: Extras | None = None) -> Json:
        choice = {**extras.choice, "index": index, "finish_reason": None, **fields}
        chunk = {**extras.event, **self._head, "choices": [choice]}
        if token_data:
            choice |= token_data.choice
            chunk |= token_data.event
        return chunk

    def _closing_chunks(self, usage: Usage) -> list[Json]:
        """Returns the finishes that have waited. The usage is in the last, or in a chunk with no choices after it."""
        chunks = [self._finish_chunk(finish) for finish in self._finishes if self._is_sent(finish)]
        if usage.tokens and self._usage_goes_alone(usage) and self._finishes[-1].reason != "error":
            chunks.append({**self._finishes[-1].extras.event, **self._head, "choices": []})
        if chunks:
            chunks[-1] |= usage.event_extras | ({"usage": usage.tokens} if usage.tokens else {})
        return chunks

    def _finish_chunk(self, finish: Finish) -> Json:
        return self._chunk(finish.choice, {"text": "", "finish_reason": finish.reason}, finish.extras)

    def _is_sent(self, finish: Finish) -> bool:
        return finish.reason != "error"  # on the text routes, the error event says it alone

    def _usage_goes_alone(self, usage: Usage) -> bool:
        return usage.came_alone

    def _text_fields(self, event: Text) -> Json:
        return {"text": event.text}

    def _aside_fields(self, event: Aside) -> Json:
        return {"text": ""}

    def _start_block(self, event: BlockStart) -> None:
        """Text completions have only one kind of block."""


class _ChatChoice(Struct, gc=False):
    """What a stream has said of one choice."""

    has_role: bool = False
    has_reasoning_id: bool = False
    open_call_index: int = 0
    envelope: list[bytes] = []  # of the open block's text
    extras_in_envelope: Json | None = None  # None until the block has an envelope


class ChatStream(TextStream):
    """Streams a chat completion.

    Most chunks of a block differ only in their text and in the event's own extras, so the rest is encoded once, as the
    block's envelope. A chunk that has more is encoded whole.
    """

    _object = "chat.completion.chunk"

    def __init__(self, options: WriterOptions) -> None:
        super().__init__(options)
        self._choices: defaultdict[int, _ChatChoice] = defaultdict(_ChatChoice)
        self._unsent_call: Call | None = None  # its id and name go out with its first arguments

    def _write_text(self, event: Text) -> bytes:
        extras = event.extras
        choice = self._choices[event.choice]
        if choice.extras_in_envelope == extras.choice and not (extras.message or event.token_data or event.call_extras):
            ending = b",%b\n\n" % dumps(extras.event)[1:] if extras.event else b"}\n\n"
            return dumps(event.text).join(choice.envelope) + ending
        chunk = super()._write_text(event)  # a block's first may have more than the others
        blank = super()._write_text(Text(event.choice, event.kind, SLOT, Extras({}, extras.choice, {})))
        choice.envelope = split_at_slot(blank.removesuffix(b"}\n\n"))
        choice.extras_in_envelope = extras.choice
        return chunk

    def _text_fields(self, event: Text) -> Json:
        delta: Json
        if event.kind == "answer":
            delta = {"content": event.text}
        elif event.kind == "call":
            delta = self._call_delta(event)
        else:
            delta = dict.fromkeys(self._options.reasoning_fields, event.text)
            if self._options.reasoning_id and not self._choices[event.choice].has_reasoning_id:
                self._choices[event.choice].has_reasoning_id = True
                delta["cot_id"] = new_id("cot_")
        return {"delta": event.extras.message | delta if event.extras.message else delta}

    def _call_delta(self, event: Text) -> Json:
        entry: Json = {"index": self._choices[event.choice].open_call_index, "function": {"arguments": event.text}}
        if self._unsent_call:
            entry |= call_entry(self._unsent_call)
            self._unsent_call = None
            entry["function"]["arguments"] = event.text
        elif event.call_extras:
            entry = {key: value for key, value in event.call_extras.items() if key != "type"} | entry
        return {"tool_calls": [entry]}

    def _start_block(self, event: BlockStart) -> None:
        choice = self._choices[event.choice]
        choice.extras_in_envelope = None
        if event.call:
            self._unsent_call = event.call
            choice.open_call_index = event.call.index

    def _aside_fields(self, event: Aside) -> Json:
        """Returns a delta without text. The first has the role, as has each report of progress, like llama-server's."""
        choice = self._choices[event.choice]
        gives_role = not choice.has_role or "prompt_progress" in event.extras.event
        choice.has_role = True
        return {"delta": ({"role": "assistant", "content": None} if gives_role else {}) | event.extras.message}

    def _finish_chunk(self, finish: Finish) -> Json:
        return self._chunk(finish.choice, {"delta": {}, "finish_reason": finish.reason}, finish.extras)

    def _is_sent(self, finish: Finish) -> bool:
        return True

    def _usage_goes_alone(self, usage: Usage) -> bool:
        return usage.came_alone or self._options.include_usage
