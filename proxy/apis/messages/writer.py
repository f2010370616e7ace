"""Writes a reply as a Messages stream, or as one message."""

from io import StringIO

from proxy.apis.envelope import SLOT, named_event, split_at_slot
from proxy.apis.joined import JSON_TYPE
from proxy.apis.token_counts import count_tokens
from proxy.failure import Failure
from proxy.jsonio import Json, decoded, dumps, exact_object, new_id
from proxy.wire.delta import NO_EXTRAS
from proxy.wire.events import NO_USAGE, BlockEnd, BlockStart, Event, Finish, Start, Text, Usage, Writer, WriterOptions

_SIGNATURE = "think-proxy"  # nothing checks it, but some clients return only thinking that has one
_BLOCK_OVERHEAD = 100  # characters, for the limit on what is kept
_BY_MODEL = {"type": "direct"}
# The API requires these, and a local model has nothing to put in them.
_NO_STOP = dict.fromkeys(["stop_reason", "stop_sequence", "stop_details", "container"])
_NO_USAGE_DETAILS = ("cache_creation", "inference_geo", "output_tokens_details", "server_tool_use", "service_tier")
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "answer": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use", "content_filter": "refusal"}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def error_body(failure: Failure) -> Json:
    is_the_requests_fault = failure.status < 500 or failure.is_full_context
    kind = _ERROR_TYPES.get(failure.status, "invalid_request_error" if is_the_requests_fault else "api_error")
    return {"type": "error", "error": {"type": kind, "message": failure.message}}


def new_writer(chat: Json, options: WriterOptions) -> Writer:
    return _Stream(chat) if options.stream else _Whole(chat, options.reply_bytes)


def _usage(uncached: int, cached: int, output: int) -> Json:
    inputs = {"input_tokens": uncached, "cache_creation_input_tokens": 0, "cache_read_input_tokens": cached}
    return dict.fromkeys(_NO_USAGE_DETAILS) | inputs | {"output_tokens": output}


def _empty_block(event: BlockStart) -> Json:
    """Returns a block as it is before its text.

    A call gets a new id: Claude Code loses the result of one whose id it has seen in an earlier turn.
    """
    if event.call:
        return {"type": "tool_use", "id": new_id("toolu_"), "name": event.call.name, "input": {}, "caller": _BY_MODEL}
    if event.kind == "reasoning":
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "text", "text": "", "citations": None}


class _MessageWriter(Writer):
    """What both writers share: the message's head, why it stopped, and its usage."""

    def __init__(self, chat: Json) -> None:
        self._chat = chat
        self._model = chat["model"]
        self._finish = Finish(0, "stop", None, NO_EXTRAS)
        self._usage = NO_USAGE
        self._characters = 0

    def _note(self, event: Event) -> None:
        if isinstance(event, Start):
            self._model = event.model
        elif isinstance(event, Finish):
            self._finish = event
        elif isinstance(event, Usage):
            self._usage = event

    def _head(self) -> Json:
        return {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": self._model}

    def _stop_fields(self) -> Json:
        choice = self._finish.extras.choice  # vLLM and SGLang say there which string they stopped at
        asked = decoded(self._chat.get("stop")) or ()
        candidates = (self._finish.stop_string, choice.get("stop_reason"), choice.get("matched_stop"))
        matched = next((stop for stop in candidates if isinstance(stop, str) and stop in asked), None)
        reason = _STOP_REASONS.get(self._finish.reason, "stop_sequence" if matched else "end_turn")
        return _NO_STOP | {"stop_reason": reason, "stop_sequence": matched if reason == "stop_sequence" else None}

    def _usage_fields(self) -> Json:
        counts = count_tokens(self._usage, self._chat, self._characters)
        return _usage(counts.prompt - counts.cached, counts.cached, counts.output)


class _Stream(_MessageWriter):
    """Writes `message_start`, then each block's start, deltas and stop, then `message_delta` and `message_stop`."""

    content_type = "text/event-stream"

    def __init__(self, chat: Json) -> None:
        super().__init__(chat)
        self._has_started = False
        self._index = -1
        self._envelope: list[bytes] = []  # of the open block's deltas

    def write(self, event: Event) -> bytes:
        if type(event) is Text:
            self._characters += len(event.text)
            return dumps(event.text).join(self._envelope)
        self._note(event)
        if isinstance(event, BlockStart):
            self._index += 1
            kind, field = _DELTAS[event.kind]
            self._envelope = split_at_slot(self._block_event("delta", {"delta": {"type": kind, field: SLOT}}))
            return self._block_event("start", {"content_block": _empty_block(event)})
        if isinstance(event, BlockEnd) and event.complete:  # a client acts on a finished block, even if the reply fails
            self._envelope = []
            signature = {"delta": {"type": "signature_delta", "signature": _SIGNATURE}}
            signed = self._block_event("delta", signature) if event.kind == "reasoning" else b""
            return signed + self._block_event("stop", {})
        return self._start_once()

    def ping(self) -> bytes:
        """Returns an empty delta while a block is open, and else a ping.

        Claude Code gives up on nothing but pings after some 13 minutes, but not on empty deltas.
        """
        return b'""'.join(self._envelope) or self._start_once() + named_event("ping", {})

    def end(self, failure: Failure | None) -> bytes:
        if failure:
            return named_event("error", error_body(failure))
        delta = {"delta": self._stop_fields(), "usage": self._usage_fields()}
        return named_event("message_delta", delta) + named_event("message_stop", {})

    def _start_once(self) -> bytes:
        if self._has_started:
            return b""
        self._has_started = True
        empty: Json = {"content": [], "usage": _usage(0, 0, 0)} | _NO_STOP
        return named_event("message_start", {"message": self._head() | empty})

    def _block_event(self, step: str, fields: Json) -> bytes:
        return named_event(f"content_block_{step}", {"index": self._index} | fields)


class _Whole(_MessageWriter):
    """Keeps the blocks, up to a limit, and writes them as one message at the end."""

    content_type = JSON_TYPE

    def __init__(self, chat: Json, limit: int) -> None:
        super().__init__(chat)
        self._limit = limit
        self._blocks: list[Json] = []
        self._text = StringIO()

    def write(self, event: Event) -> bytes:
        self._note(event)
        if isinstance(event, BlockStart):
            self._blocks.append(_empty_block(event))
            self._text = StringIO()
        elif isinstance(event, Text):
            self._characters += self._text.write(event.text)
            if self._characters + len(self._blocks) * _BLOCK_OVERHEAD > self._limit:
                raise Failure.reply_too_large(self._limit)
        elif isinstance(event, BlockEnd):
            self._blocks[-1] |= _filled(event, self._text.getvalue())
        return b""

    def end(self, failure: Failure | None) -> bytes:
        content = self._blocks or [_empty_block(BlockStart(0, "answer"))]  # programs read the first block unchecked
        return dumps(self._head() | {"content": content} | self._stop_fields() | {"usage": self._usage_fields()})


def _filled(event: BlockEnd, text: str) -> Json:
    """Returns the fields that a finished block's text goes into."""
    if event.kind == "call":  # the input must be an object, so broken JSON is wrapped, as Anthropic's docs advise
        arguments = exact_object(text or "{}")
        return {"input": {"INVALID_JSON": text} if arguments is None else arguments}
    return {"thinking": text, "signature": _SIGNATURE} if event.kind == "reasoning" else {"text": text}
