"""Where text sits in each API that an upstream is asked in: chat, text completions, and llama-server's own.

Nearly every event is one token in its API's regular shape, and decodes straight into the Structs here.
What they refuse (an unknown field, an odd type, a whole reply) is read field by field. Neither way knows a vendor.
"""

from typing import Any

import msgspec
from msgspec import UNSET, Raw, UnsetType

from proxy.failure import Failure
from proxy.jsonio import Json, decoded, dig, dumps
from proxy.text.pieces import Call, Piece, piece_if_nonempty
from proxy.wire.delta import Delta, Extras

CHAT_PATH = "/v1/chat/completions"
_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_text", "thinking")  # the first with text counts
_NOTHING: Json = {}  # shared, and never written to


class _Regular(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    pass


class _Function(_Regular):
    arguments: str


class _MoreArguments(_Regular):
    index: int
    function: _Function


class _Message(_Regular):
    role: str | None = None
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_MoreArguments] | None = None


class _RunningChoice(_Regular, kw_only=True):
    index: int = 0
    finish_reason: None = None
    logprobs: UnsetType | None = UNSET


class _ChatChoice(_RunningChoice):
    delta: _Message


class _TextChoice(_RunningChoice):
    text: str


class Dialect:
    """OpenAI's text completions, and what the other two share with it."""

    name = "completions"
    own_keys: tuple[str, ...] = ("choices", "usage")  # an event with none of these is not part of a reply
    _decode_regular: Any = msgspec.json.Decoder(tuple[_TextChoice]).decode

    def read(self, event: Json, whole: bool) -> list[Delta]:
        """Takes its own fields out of `event`; what is left there becomes the deltas' extras."""
        choices = event.pop("choices", None)
        if type(choices) is Raw and "__verbose" not in event:
            try:
                (choice,) = self._decode_regular(choices)
            except (msgspec.DecodeError, UnicodeError):
                pass
            else:
                extras = Extras(event, _NOTHING if choice.logprobs is UNSET else {"logprobs": None}, _NOTHING)
                return [Delta(choice.index, self._regular_pieces(choice), extras)]
        return self._read_irregular(_objects(decoded(choices), "choices"), event, whole)

    def _regular_pieces(self, choice: Any) -> list[Piece]:
        return piece_if_nonempty("answer", choice.text)

    def _read_irregular(self, choices: list[Json], event: Json, whole: bool) -> list[Delta]:
        raw_copy = _take_filled(event, "__verbose")  # llama-server's copy of the text, before any rule
        deltas = []
        for position, choice in enumerate(choices):
            if choice.get("error"):
                raise Failure.reported(choice)
            index, finish = choice.pop("index", position), str(choice.pop("finish_reason", None) or "").lower()
            per_token = _take_filled(choice, "logprobs", "token_ids")
            pieces, message, is_complete = self._take_text(choice, whole)
            if finish in ("", "null", "none"):
                finish = "stop" if is_complete else ""
            token_data = Extras(raw_copy, per_token, _NOTHING) if raw_copy or per_token else None
            deltas.append(Delta(index, pieces, Extras(event, choice, message), finish or None, token_data, whole))
        return deltas

    def _take_text(self, choice: Json, whole: bool) -> tuple[list[Piece], Json, bool]:
        """The pieces, the message's other fields, and whether the choice is complete even without a finish."""
        return piece_if_nonempty("answer", _text(choice.pop("text", None))), _NOTHING, False


class _Chat(Dialect):
    name = "chat"
    _decode_regular = msgspec.json.Decoder(tuple[_ChatChoice]).decode

    def _regular_pieces(self, choice: _ChatChoice) -> list[Piece]:
        message = choice.delta
        reasoning = message.reasoning_content or message.reasoning
        pieces = [Piece("reasoning", reasoning)] if reasoning else []
        if message.content:
            pieces.append(Piece("answer", message.content))
        for more in message.tool_calls or ():
            pieces.append(Piece("call", "", Call("", more.function.arguments, more.index, None, _NOTHING, _NOTHING)))
        return pieces

    def _take_text(self, choice: Json, whole: bool) -> tuple[list[Piece], Json, bool]:
        streamed, message = choice.pop("delta", None), choice.pop("message", None)
        is_complete = bool(whole and message and not streamed)
        if not (message and (streamed is None or whole)):
            message = streamed or {}
        if not isinstance(message, dict):
            raise Failure.unreadable("a delta or message is not an object")
        message.pop("role", None)
        reasonings = [message.pop(key, None) for key in _REASONING_FIELDS if isinstance(message.get(key), str | None)]
        pieces = piece_if_nonempty("reasoning", next(filter(None, reasonings), ""))
        pieces += piece_if_nonempty("answer", _text(message.pop("content", None)))
        for position, call in enumerate(_objects(message.pop("tool_calls", None), "tool_calls")):
            if message is not streamed:  # each entry is a call of its own, whatever its index says
                call["index"] = position
            pieces.append(Piece("call", "", _call(call)))
        return pieces, message, is_complete


class _Native(Dialect):
    """llama-server's /completion and /infill: an event is one choice, and the last has `stop: true`."""

    name = "native"
    own_keys = ("content", "stop")

    def read(self, event: Json, whole: bool) -> list[Delta]:
        finish = None
        if decoded(event.pop("stop", None)) or whole:
            finish = "length" if decoded(event.get("stop_type")) == "limit" else "stop"
        pieces = piece_if_nonempty("answer", _text(decoded(event.pop("content", None))))
        per_token = _take_filled(event, "tokens", "completion_probabilities")
        token_data = Extras(per_token, _NOTHING, _NOTHING) if per_token else None
        index = decoded(event.pop("index", 0))
        return [Delta(index, pieces, Extras(event, _NOTHING, _NOTHING), finish, token_data, whole)]


CHAT, COMPLETIONS, NATIVE = _Chat(), Dialect(), _Native()


def _take_filled(fields: Json, *keys: str) -> Json:
    taken = {key: value for key in keys if key in fields and (value := decoded(fields[key]))}
    for key in taken:
        del fields[key]
    return taken


def _objects(value: Any, name: str) -> list[Json]:
    if value and not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
        raise Failure.unreadable(f"`{name}` is not a list of objects")
    return value or []


def _text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list) and all(isinstance(dig(part, "text"), str) for part in value):
        return "".join(part["text"] for part in value)
    raise Failure.unreadable("its text is not a string")


def _call(fields: Json) -> Call:
    function = fields.pop("function", None) or {}
    if not isinstance(function, dict) or not isinstance(name := function.pop("name", None) or "", str):
        raise Failure.unreadable("a tool call has no proper `function`")
    arguments = function.pop("arguments", None)
    if not isinstance(arguments, str):
        arguments = "" if arguments is None else dumps(arguments).decode()
    return Call(name, arguments, fields.pop("index", None), fields.pop("id", None), fields, function)
