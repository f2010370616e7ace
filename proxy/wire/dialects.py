"""Says where text sits in each API that an upstream is asked in, and what a client's own API needs beyond that.

dialect     | route                               | an event's text
------------+-------------------------------------+----------------------------------------------
CHAT        | /v1/chat/completions                | {"choices": [{"delta": {"content": "Hi"}}]}
COMPLETIONS | /v1/completions                     | {"choices": [{"text": "Hi"}]}
NATIVE      | llama-server's /completion, /infill | {"content": "Hi", "stop": false}

Reading is tolerant, and never asks which server it is. A dialect takes out the fields that it knows, and what is left
is passed on to the client as `Extras`.
"""

from typing import Any, NamedTuple

from proxy.failure import Failure
from proxy.jsonio import Json, dumps
from proxy.text.pieces import Call, Kind, Piece, piece_if_nonempty
from proxy.wire.delta import NOTHING, Delta, Extras

CHAT_PATH = "/v1/chat/completions"
MOVED_IMAGE_NOTE = "[An image; see the next user message.]"  # in a tool's result, where few templates take one
HEAD_FIELDS = ("id", "created", "model", "object")  # a writer gives these itself
REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_text", "thinking")  # the first with text counts
_FINISH_MEANINGS = {"": None, "null": None, "none": None, "repetition": "length"}  # vLLM ends a loop with the last


# Ollama's options that other servers know too, as fields of the request itself.
OLLAMA_SAMPLING = (
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "seed", "stop", "repeat_last_n", "repeat_penalty"),
    *("presence_penalty", "frequency_penalty", "mirostat", "mirostat_tau", "mirostat_eta"),
)


class OllamaSettings(NamedTuple):
    """What a client of Ollama's API says that only Ollama understands. No other upstream is sent it."""

    fields: Json = {}  # noqa: RUF012  # such as `keep_alive`, and `options` with `num_ctx`. It is never written to
    may_be_cut: bool = False  # it declares no tools, so it expects Ollama to cut a long chat, under its own `truncate`


class ClientNeeds(NamedTuple):
    """What a client's own API asks of a generation, beyond what the body says in the upstream's dialect.

    An endpoint in `apis/` fills it in, and the plan keeps it as `client`.
    """

    is_translated: bool = True  # from another API
    thinking_enabled: bool | None = None  # thinking on or off, where the API has a field of its own for that
    has_images: bool = False  # a model that cannot see then gets notes in their place
    reports_stop_string: bool = False  # its API says which stop string matched, as Anthropic's does
    hides_reasoning: bool = False  # its API gives no reasoning to a request like this
    prefill: str = ""  # the beginning of the answer, which the client wrote and does not want back
    fills_middle: bool = False  # it asks for the middle of a file, by a route that does nothing else
    for_ollama: OllamaSettings = OllamaSettings()
    late_lines: tuple[str, ...] = ()  # this and the next are a known client's habits (agents/habits.py)
    drops_thoughts: bool = False  # it does not send earlier thoughts back


UNTRANSLATED = ClientNeeds(is_translated=False)


class Dialect:
    """Reads the events of OpenAI's text completions, and is the base of the other two dialects.

    Each dialect has one instance, with no state, so they are compared with `is`. `Reader` calls `read`.
    """

    name = "completions"
    path = "/v1/completions"  # the usual one
    own_keys = frozenset({"choices", "usage"})  # an event with none of these is not part of a reply

    def read(self, event: Json, whole: bool) -> list[Delta]:
        """Returns a delta for each choice in the event. `whole` says that the event is a reply that was not streamed.

        It takes its own fields out of `event`; what is left there becomes the deltas' extras.
        """
        choices = _objects(event.pop("choices", None), "choices")
        for key in HEAD_FIELDS:
            event.pop(key, None)
        raw_copy = _take_filled(event, "__verbose")  # llama-server's copy of the text, before any rule
        deltas = []
        for position, choice in enumerate(choices):
            if choice.get("error"):
                raise Failure.reported(choice)
            index = choice.pop("index", position)
            finish = str(choice.pop("finish_reason", None) or "").lower()
            per_token = _take_filled(choice, "logprobs", "token_ids")
            token_data = Extras(raw_copy, per_token, NOTHING) if raw_copy or per_token else None
            reason = _FINISH_MEANINGS.get(finish, finish)
            deltas.append(Delta(index or 0, [], Extras(event, choice, {}), reason, token_data, whole))
            self._take_text(choice, deltas[-1])
        return deltas

    def _take_text(self, choice: Json, delta: Delta) -> None:
        """Moves the choice's text into `delta.pieces`."""
        delta.pieces = _content(choice.pop("text", None))


class _Chat(Dialect):
    """Reads OpenAI's chat completions, where a choice has a `delta` or a `message`, with reasoning, text and calls."""

    name = "chat"
    path = CHAT_PATH

    def _take_text(self, choice: Json, delta: Delta) -> None:
        streamed = choice.pop("delta", None)
        message = choice.pop("message", None)
        if delta.whole and message and not streamed:
            delta.finish = delta.finish or "stop"
        # Foundry Local sends its text in both. In a stream, the delta counts.
        message_counts = message and (streamed is None or delta.whole)
        if not message_counts:
            message = streamed or {}
        if not isinstance(message, dict):
            raise Failure.unreadable("a delta or message is not an object")
        message.pop("role", None)
        if not message.keys().isdisjoint(REASONING_FIELDS):
            _take_reasoning(message, delta)
        content = _content(message.pop("content", None))
        if delta.reasoning_field:  # thinking parts only repeat it
            content = [piece for piece in content if piece.kind == "answer"]
        delta.pieces += content
        if "tool_calls" in message:
            delta.pieces += _calls(message.pop("tool_calls"), are_whole=message is not streamed)
        delta.extras.message.update(message)


class _Native(Dialect):
    """Reads llama-server's /completion and /infill: an event is one choice, and the last has `stop: true`."""

    name = "native"
    path = ""  # it has several, which do different things
    own_keys = frozenset({"content", "stop"})

    def read(self, event: Json, whole: bool) -> list[Delta]:
        finish = None
        if event.pop("stop", None) or whole:
            finish = "length" if event.get("stop_type") == "limit" else "stop"
        per_token = _take_filled(event, "tokens", "completion_probabilities") if "content" in event else {}
        pieces = _content(event.pop("content", None))
        token_data = Extras(per_token, NOTHING, NOTHING) if per_token else None
        index = event.pop("index", 0) or 0
        return [Delta(index, pieces, Extras(event, NOTHING, NOTHING), finish, token_data, whole)]


CHAT = _Chat()
COMPLETIONS = Dialect()
NATIVE = _Native()


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    """Returns a call as a chat message has it in `tool_calls`."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _take_filled(fields: Json, *keys: str) -> Json:
    """Removes and returns those of the keys that have a value. An empty one stays where it is."""
    return {key: fields.pop(key) for key in keys if fields.get(key)}


def _objects(value: Any, name: str) -> list[Json]:
    """Returns a list of objects, or [] for an empty value. Raises Failure for anything else."""
    if value and not (isinstance(value, list) and set(map(type, value)) == {dict}):
        raise Failure.unreadable(f"`{name}` is not a list of objects")
    return value or []


def _content(value: Any, kind: Kind = "answer") -> list[Piece]:
    """Reads a content, which is a string or a list of parts. Only parts with text or thinking give a piece."""
    if value is None or isinstance(value, str):
        return piece_if_nonempty(kind, value or "")
    if not (isinstance(value, list) and all(isinstance(part, dict) for part in value)):
        raise Failure.unreadable("its text is not a string")
    pieces = []
    for part in value:
        is_thinking = part.get("type") in ("thinking", "reasoning")
        pieces += _content(part.get("thinking") or part.get("text"), "reasoning" if is_thinking else kind)
    return pieces


def _take_reasoning(message: Json, delta: Delta) -> None:
    """Moves a message's reasoning into the delta. Of several fields with text, only the first is kept."""
    for key in REASONING_FIELDS:
        text = message.pop(key, None) if isinstance(message.get(key), str | None) else None
        if text and not delta.reasoning_field:
            delta.reasoning_field = key
            delta.pieces = [Piece("reasoning", text)]


def _calls(value: Any, *, are_whole: bool) -> list[Piece]:
    """Reads `tool_calls` as pieces. Whole ones are each a call of their own, whatever their index says."""
    entries = enumerate(_objects(value, "tool_calls"))
    return [Piece("call", "", _call(entry | {"index": place} if are_whole else entry)) for place, entry in entries]


def _call(fields: Json) -> Call:
    """Reads one entry of `tool_calls`, which may be a fragment. Arguments that came as an object become JSON text."""
    function = fields.pop("function", None) or {}
    name = (function.pop("name", None) or "") if isinstance(function, dict) else None
    if not isinstance(name, str):
        raise Failure.unreadable("a tool call has no proper `function`")
    arguments = function.pop("arguments", None)
    if not isinstance(arguments, str):
        arguments = "" if arguments is None else dumps(arguments).decode()
    return Call(name, arguments, fields.pop("index", None), fields.pop("id", None), fields, function)
