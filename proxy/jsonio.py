"""JSON, read and written by msgspec where it can, and by `json` where it will not.

msgspec refuses a lone surrogate escape and a raw tab in a string. Real servers send both.
"""

import json
import math
import re
import secrets
from typing import Any

import msgspec

Json = dict[str, Any]

_decode = msgspec.json.Decoder().decode
_decode_exactly = msgspec.json.Decoder(float_hook=msgspec.Raw).decode
_skip = msgspec.json.Decoder(msgspec.Raw).decode
_MANY_VALUES = 30_000
_encode = msgspec.json.Encoder().encode


def loads(data: bytes | str, *, finite: bool = False) -> Any:
    """Decodes JSON, or raises a ValueError whose message quotes nothing of the data.

    `finite` refuses NaN and the infinities, which `dumps` would turn into null.
    """
    try:
        try:
            return _decode(data)
        except (msgspec.DecodeError, UnicodeError):
            text = data if isinstance(data, str) else data.decode("utf-8-sig")
            number = _finite if finite else None
            return json.loads(text, strict=False, parse_float=number, parse_constant=number)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except UnicodeError:
        raise ValueError("it is not UTF-8") from None


def _finite(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError("it has NaN or an infinite number")
    return number


def json_object(text: str) -> Json | None:
    """Decodes a JSON object, and returns None if the text is anything else."""
    try:
        value = loads(text, finite=True)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def loads_exactly(text: str | bytes) -> Any:
    """Like `loads`, but a number that is not whole stays undecoded, so that `dumps` gives it back to the digit."""
    try:
        try:
            return _decode_exactly(text)
        except (msgspec.DecodeError, UnicodeError):
            return json.loads(text, strict=False, parse_float=msgspec.Raw, parse_constant=_finite)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def exact_object(text: str) -> Any:
    """Returns a JSON object in a form that `dumps` puts into a document on one line, with its numbers to the digit.

    It returns None if the text is no JSON object, or is not strict and has too many values to decode.
    """
    if is_strict_object(text):
        return msgspec.Raw(msgspec.json.format(text, indent=-1))
    return None if has_many_values(text) or json_object(text) is None else loads_exactly(text)


def has_many_values(text: str) -> bool:
    """Whether the JSON has so many values that decoding them would keep other requests waiting."""
    if len(text) <= _MANY_VALUES:
        return False
    return has_more_outside_strings(text.encode(errors="replace"), b",[{", _MANY_VALUES)


def most_values_in(text: str) -> int:
    """Estimates the number of values from above, without decoding. It is for JSON that has not many."""
    return min(sum(map(text.count, ",[{")), _MANY_VALUES)


def has_more_outside_strings(data: bytes, marks: bytes, most: int) -> bool:
    """Whether JSON has more than `most` of these characters, not counting those in its strings."""
    if sum(map(data.count, marks)) <= most:  # much quicker, and nearly always enough
        return False
    return re.match(rb'(?:(?:"[^"]*+")*+[^"]){%d}+' % (most + 1), _marks_and_quotes(data, marks)) is not None


def is_deeper_than(data: bytes, levels: int) -> bool:
    """Whether JSON is nested more deeply. For speed it looks only now and then, so it is sure from twice that depth."""
    if len(data) <= levels:
        return False
    marks = _marks_and_quotes(data, b"[]{}")
    depth = quotes = 0
    for start in range(0, len(marks), levels):
        pieces = marks[start : start + levels].split(b'"')
        brackets = b"".join(pieces[quotes % 2 :: 2])  # those outside strings
        opened = brackets.count(b"[") + brackets.count(b"{")
        depth += opened - (len(brackets) - opened)
        quotes += len(pieces) - 1
        if depth > levels:
            return True
    return False


def _marks_and_quotes(data: bytes, marks: bytes) -> bytes:
    """Keeps only these characters, and the quotes that begin or end a string."""
    without_escapes = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    return without_escapes.translate(None, bytes(set(range(256)).difference(marks + b'"')))


def is_strict_json(text: str) -> bool:
    """Whether the text is JSON by the standard, with none of the leniency of `loads`."""
    check = _skip if has_many_values(text) else _decode
    try:
        check(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return False
    return True


def is_strict_object(text: str) -> bool:
    return text.lstrip().startswith("{") and is_strict_json(text)


def dumps(value: Any) -> bytes:
    """Encodes compact JSON. Parts that were left undecoded, as `msgspec.Raw`, are copied in."""
    try:
        return _encode(value)
    except UnicodeError:
        return json.dumps(value, separators=(",", ":"), default=decoded).encode()


def decoded(value: Any) -> Any:
    """Decodes a value that was left as undecoded JSON, and returns any other as it is."""
    return loads(bytes(value)) if isinstance(value, msgspec.Raw) else value


def dig(value: Any, *keys: str) -> Any:
    """Returns value[key][key]..., or None where that does not exist."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def listed(value: Any, key: str) -> list[Any]:
    """Returns value[key], or an empty list where that is no list."""
    found = dig(value, key)
    return found if isinstance(found, list) else []


def merged(below: Any, above: Any) -> Any:
    """Lays `above` over `below`. Mappings merge in depth; anything else is replaced."""
    if isinstance(below, dict) and isinstance(above, dict):
        return below | {key: merged(below.get(key), value) for key, value in above.items()}
    return above


def keep_latest_keys(fields: Json, count: int = 100) -> Json:
    """Keeps only the last keys, so that an upstream that sends a new one with every event cannot grow memory."""
    return fields if len(fields) <= count else dict(list(fields.items())[-count:])


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def appended(total: Any, more: Any) -> Any:
    """Like `merged`, but lists grow, in place: logprobs, token after token."""
    if isinstance(total, dict) and isinstance(more, dict):
        return total | {key: appended(total.get(key), value) for key, value in more.items()}
    if isinstance(total, list) and isinstance(more, list):
        total.extend(more)
        return total
    return more
