"""Writes a reply as a Responses stream, or as one response. Both end in the same object, so all text is kept."""

import time
from io import StringIO

from proxy.apis.envelope import SLOT, named_event, split_at_slot
from proxy.apis.joined import JSON_TYPE
from proxy.apis.openai.errors import error_body as openai_error_body
from proxy.apis.responses.items import Item, NamedEvents, new_item
from proxy.apis.responses.request import Translation
from proxy.apis.token_counts import count_tokens
from proxy.failure import Failure
from proxy.jsonio import Json, dumps, exact_object, new_id
from proxy.wire.events import NO_USAGE, BlockEnd, BlockStart, Event, Finish, Start, Text, Usage, WriterOptions

_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_ITEM_OVERHEAD = 200  # characters, for the limit on what is kept


def error_code(failure: Failure) -> str:
    """Returns the API's code for a failure. In a stream, Codex asks again after every code but the first two."""
    if failure.is_full_context:
        return "context_length_exceeded"
    if failure.status in (400, 413, 422):
        return "invalid_prompt"
    return "rate_limit_exceeded" if failure.status == 429 else "server_error"


def error_body(failure: Failure) -> Json:
    error = openai_error_body(failure)["error"]
    own_code = error["code"] if isinstance(error["code"], str) else None
    return {"error": {"param": None} | error | {"code": error_code(failure) if failure.is_full_context else own_code}}


class ResponseWriter:
    """Writes one reply, with an output item for each block. If it does not stream, it leaves the events out."""

    def __init__(self, translation: Translation, user_agent: str, options: WriterOptions) -> None:
        self._is_for_codex = user_agent.lower().startswith("codex")
        # At `response.incomplete`, Codex fails the turn, and OpenAI's Python SDKs, plain and for agents, raise.
        self._needs_completed = self._is_for_codex or "/Python" in user_agent
        self._translation = translation
        self._stream = options.stream
        self._limit = self._room = options.reply_bytes
        self.content_type = "text/event-stream" if options.stream else JSON_TYPE
        self._head = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time())}
        self._head["model"] = translation.chat["model"]
        self._sequence_number = 0
        self._output: list[Json] = []
        self._item: Item | None = None
        self._text = StringIO()
        self._envelopes: list[list[bytes]] = []  # for each kind of delta that the open item has
        self._characters = 0
        self._finish_reason = "stop"
        self._usage = NO_USAGE

    def write(self, event: Event) -> bytes:
        if type(event) is Text:
            self._characters += self._text.write(event.text)
            if self._characters > self._room:
                raise Failure.reply_too_large(self._limit)
            data = b""
            text = dumps(event.text)
            for before, between in self._envelopes:
                data += b"%b%b%b%d}\n\n" % (before, text, between, self._sequence_number)
                self._sequence_number += 1
            return data
        match event:
            case Start():
                self._head["model"] = event.model
                return self._start_once()
            case BlockStart():
                return self._start_item(new_item(event, self._translation.toolbox, is_for_codex=self._is_for_codex))
            case BlockEnd(complete=True) if self._item:  # Codex keeps a finished item, even if the reply fails
                return self._end_item(self._item, event)
            case Finish():
                self._finish_reason = event.reason
            case Usage():
                self._usage = event
        return b""

    def ping(self) -> bytes:
        """Returns an event that says that the response is in progress, since Codex ignores a comment."""
        progress: Json = {"response": self._response("in_progress") | {"output": []}}
        return self._start_once() or self._events([("in_progress", progress)])

    def end(self, failure: Failure | None) -> bytes:
        if failure:
            failed = self._response("failed") | {"error": {"code": error_code(failure), "message": failure.message}}
            return self._events([("failed", {"response": failed})])
        counts = count_tokens(self._usage, self._translation.chat, self._characters)
        cut_by = _INCOMPLETE.get(self._finish_reason)
        response = self._response("incomplete" if cut_by else "completed")
        response["incomplete_details"] = {"reason": cut_by} if cut_by else None
        response["usage"] = {
            "input_tokens": counts.prompt,
            "input_tokens_details": {"cached_tokens": counts.cached, "cache_write_tokens": 0},
            "output_tokens": counts.output,
            "output_tokens_details": {"reasoning_tokens": counts.reasoning},
            "total_tokens": counts.prompt + counts.output,
        }
        response["completed_at"] = None if cut_by else int(time.time())
        last_event = "incomplete" if cut_by and not self._needs_completed else "completed"
        return self._events([(last_event, {"response": response})]) if self._stream else dumps(response)

    def _response(self, status: str) -> Json:
        blank = {"error": None, "incomplete_details": None, "usage": None, "completed_at": None, "store": False}
        return self._head | self._translation.settings | blank | {"status": status, "output": self._output}

    def _start_once(self) -> bytes:
        names = () if self._sequence_number else ("created", "in_progress")
        return self._events([(name, {"response": self._response("in_progress")}) for name in names])

    def _start_item(self, item: Item) -> bytes:
        self._item = item
        self._text = StringIO()
        self._envelopes = []
        self._room -= _ITEM_OVERHEAD
        if self._stream:
            self._envelopes = [self._envelope(item, name, fields) for name, fields in item.delta_events]
        return self._events(self._adding(item, None)) if item.can_start_empty else b""

    def _envelope(self, item: Item, name: str, fields: Json) -> list[bytes]:
        """Encodes what comes before a delta's text, and what comes between that and its sequence number."""
        delta = named_event(f"response.{name}", self._place(item) | fields | {"delta": SLOT, "sequence_number": 0})
        return split_at_slot(delta.removesuffix(b"0}\n\n"))

    def _adding(self, item: Item, text: str | None) -> NamedEvents:
        added = {"output_index": len(self._output), "item": item.head | {"status": "in_progress"} | item.fields(text)}
        return [("output_item.added", added), *((name, self._place(item) | more) for name, more in item.opening_events)]

    def _end_item(self, item: Item, end: BlockEnd) -> bytes:
        text = self._text.getvalue()
        index = len(self._output)
        is_half = end.is_cut and (end.kind != "call" or exact_object(text) is None)
        events = [] if item.can_start_empty else list(self._adding(item, text))
        events += [(name, self._place(item) | more) for name, more in item.closing_events(text)]
        self._output.append(item.head | {"status": "incomplete" if is_half else "completed"} | item.fields(text))
        if is_half and end.kind == "call" and not self._is_for_codex:
            return b""  # VS Code runs any call that is done, whatever its status
        return self._events([*events, ("output_item.done", {"output_index": index, "item": self._output[-1]})])

    def _place(self, item: Item) -> Json:
        return {"item_id": item.head["id"], "output_index": len(self._output)}

    def _events(self, events: NamedEvents) -> bytes:
        """Numbers and encodes events. It returns nothing unless the reply streams."""
        if not self._stream:
            return b""
        encoded = []
        for name, fields in events:
            encoded.append(named_event(f"response.{name}", fields | {"sequence_number": self._sequence_number}))
            self._sequence_number += 1
        return b"".join(encoded)
