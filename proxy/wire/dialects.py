"""Where text sits in each API that an upstream is asked in: chat, text completions, and llama-server's own.

Reading is tolerant, and knows no vendor.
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
    """What a client's own API asks of a generation, beyond what the body says in the upstream's dialect."""

    is_translated: bool = True  # from another API
    thinking_enabled: bool | None = None  # thinking on or off, where the API has a field of its own for that
    has_images: bool = False  # a model that cannot see then gets notes in their place
    reports_stop_string: bool = False
    hides_reasoning: bool = False  # its API gives none to a request like this
    prefill: str = ""  # the beginning of the answer, which the client wrote and does not want back
    fills_middle: bool = False  # of a file, by a route that does nothing else
    for_ollama: OllamaSettings = OllamaSettings()
    late_lines: tuple[str, ...] = ()  # this and the next are a known client's habits (agents/habits.py)
    drops_thoughts: bool = False


UNTRANSLATED = ClientNeeds(is_translated=False)


class Dialect:
    """OpenAI's text completions, and what the other two share with it."""

    name = "completions"
    path = "/v1/completions"  # the usual one
    own_keys = frozenset({"choices", "usage"})  # an event with none of these is not part of a reply

    def read(self, event: Json, whole: bool) -> list[Delta]:
        """Takes its own fields out of `event`; what is left there becomes the deltas' extras."""
        choices = _objects(event.pop("choices", None), "choices")
        for key in HEAD_FIELDS:
            event.pop(key, None)
        raw_copy = _take_filled(event, "__verbose")  # llama-server's copy of the text, before any rule
        deltas = []
        for position, choice in enumerate(choices):
            if choice.get("error"):
                raise Failure.reported(choice)
            index, finish = choice.pop("index", position), str(choice.pop("finish_reason", None) or "").lower()
            per_token = _take_filled(choice, "logprobs", "token_ids")
            token_data = Extras(raw_copy, per_token, NOTHING) if raw_copy or per_token else None
            reason = _FINISH_MEANINGS.get(finish, finish)
            deltas.append(Delta(index or 0, [], Extras(event, choice, {}), reason, token_data, whole))
            self._take_text(choice, deltas[-1])
        return deltas

    def _take_text(self, choice: Json, delta: Delta) -> None:
        delta.pieces = _content(choice.pop("text", None))


class _Chat(Dialect):
    name = "chat"
    path = CHAT_PATH

    def _take_text(self, choice: Json, delta: Delta) -> None:
        streamed, message = choice.pop("delta", None), choice.pop("message", None)
        if delta.whole and message and not streamed:
            delta.finish = delta.finish or "stop"
        if not (message and (streamed is None or delta.whole)):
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
    """llama-server's /completion and /infill: an event is one choice, and the last has `stop: true`."""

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


CHAT, COMPLETIONS, NATIVE = _Chat(), Dialect(), _Native()


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    """As a chat message has it."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _take_filled(fields: Json, *keys: str) -> Json:
    return {key: fields.pop(key) for key in keys if fields.get(key)}


def _objects(value: Any, name: str) -> list[Json]:
    if value and not (isinstance(value, list) and set(map(type, value)) == {dict}):
        raise Failure.unreadable(f"`{name}` is not a list of objects")
    return value or []


def _content(value: Any, kind: Kind = "answer") -> list[Piece]:
    """A string, or a list of parts. Those of another type than text and thinking hold no text."""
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
    for key in REASONING_FIELDS:
        text = message.pop(key, None) if isinstance(message.get(key), str | None) else None
        if text and not delta.reasoning_field:
            delta.reasoning_field, delta.pieces = key, [Piece("reasoning", text)]


def _calls(value: Any, *, are_whole: bool) -> list[Piece]:
    """Whole ones are each a call of their own, whatever their index says."""
    entries = enumerate(_objects(value, "tool_calls"))
    return [Piece("call", "", _call(entry | {"index": place} if are_whole else entry)) for place, entry in entries]


def _call(fields: Json) -> Call:
    function = fields.pop("function", None) or {}
    if not isinstance(function, dict) or not isinstance(name := function.pop("name", None) or "", str):
        raise Failure.unreadable("a tool call has no proper `function`")
    arguments = function.pop("arguments", None)
    if not isinstance(arguments, str):
        arguments = "" if arguments is None else dumps(arguments).decode()
    return Call(name, arguments, fields.pop("index", None), fields.pop("id", None), fields, function)
