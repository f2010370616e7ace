"""A request body. Only the fields that a rule reads are decoded, and an untouched body keeps its bytes."""

import contextlib
import re
import sys
from typing import Any, TypeVar

import msgspec

from proxy.failure import Failure
from proxy.jsonio import Json, decoded, dig, dumps, has_more_outside_strings, is_deeper_than, loads, merged

_top_level = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_list_of_objects = msgspec.json.Decoder(list[dict[str, msgspec.Raw]]).decode
_FILLED_LIST = re.compile(rb"\[\s*+[^\]]")
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_REREAD_UP_TO_BYTES = 2**20
_MOST_KEYS = 500_000  # in the whole body
_MOST_LEVELS = 1000
_DECODER_LIMITS_DEPTH = sys.version_info < (3, 14)  # later, it goes as deep as the machine's stack allows
_MOST_VALUES = dict.fromkeys(["messages", "tools", "input", "system", "instructions", "images", "suffix"], 250_000)
_MOST_VALUES["prompt"] = 1_100_000  # it may be token numbers
_MOST_VALUES_IN_A_SETTING, _MOST_BYTES_IN_A_SETTING = 50_000, 4 * 2**20  # any other field
_MAX_MODEL_NAME = 4096
_TOO_DEEP = "The request body is nested too deeply"
_PROBLEM_AND_PLACE = re.compile(r"(.*?)(?: - at `\$\.?(.*)`)?", re.DOTALL)  # how msgspec words an error

FieldPath = tuple[str, ...]  # a field, and the keys that lead into it
Shape = TypeVar("Shape", bound=msgspec.Struct)


class Body:
    """A request's JSON object, which the APIs, the rules and the mends read and edit field by field.

    A client's bytes are only split at the top level. Each value stays undecoded, as a `msgspec.Raw`, until it is asked
    for, so a long history that no rule reads is never decoded. `encode` gives the client's own bytes back until a field
    is changed. A translated request is made from a dict instead, whose values may be of either kind.
    """

    def __init__(self, source: bytes | Json) -> None:
        self._source = source if isinstance(source, bytes) else None
        self._fields = _split(source) if isinstance(source, bytes) else source
        self._size_checked: tuple[str, ...] = ()
        self._fully_decoded: Json = {}
        self._objects: dict[str, tuple[msgspec.Raw, list[Json]]] = {}  # shared with copies, so each has its source

    def __contains__(self, key: str) -> bool:
        return key in self._fields

    def has_any(self, keys: frozenset[str]) -> bool:
        return not keys.isdisjoint(self._fields)

    def get(self, key: str) -> Any:
        """Returns a field's value, or None. Raises a 400 if it is too large or cannot be read.

        A field that is still undecoded is decoded anew for each call. One that was replaced is returned as it was
        given, perhaps with undecoded parts.
        """
        value = self._fields.get(key)
        if type(value) is not msgspec.Raw:
            return value
        self.check_size(key)
        try:
            return loads(bytes(value), finite=True)
        except ValueError as error:
            raise Failure.bad_field(key, f"cannot be read: {error}") from None

    def fully_decoded(self, key: str) -> Any:
        """Like `get`, but with no undecoded JSON inside, and decoded only once. The value must not be changed."""
        if key not in self._fully_decoded:
            value = self.get(key)
            if type(self._fields.get(key)) is not msgspec.Raw:  # an edit may have left undecoded parts in it
                value = loads(dumps(value), finite=True)
            self._fully_decoded[key] = value
        return self._fully_decoded[key]

    def with_field(self, key: str, fully_decoded: Any) -> "Body":
        """Returns a copy with this field replaced, by a value that has no undecoded JSON inside."""
        twin = self.copy()
        twin.replace(key, fully_decoded)
        twin._fully_decoded[key] = fully_decoded
        return twin

    def check_size(self, key: str) -> None:
        """Raises a 400 if an undecoded field is too large: a few bytes of JSON can take a hundred when decoded."""
        most = _MOST_VALUES.get(key, _MOST_VALUES_IN_A_SETTING)
        value = self._fields.get(key)
        if type(value) is msgspec.Raw and len(value) > most and key not in self._size_checked:
            if key not in _MOST_VALUES and len(value) > _MOST_BYTES_IN_A_SETTING:
                raise Failure.bad_field(key, f"is too large: it has more than {_MOST_BYTES_IN_A_SETTING:,} bytes")
            if _has_more_values(value, most):
                raise Failure.bad_field(key, f"is too large: it has more than {most:,} JSON values")
            self._size_checked += (key,)

    def read_as(self, shape: type[Shape]) -> Shape:
        """Returns the fields that `shape` has, checked against its types. Raises a 400 that names the field.

        It first decodes straight into `shape`, which is quicker. If that fails, it takes the way that also reads JSON
        which is not strict, and that words what is wrong.
        """
        keys = [key for key in shape.__struct_encode_fields__ if key in self._fields]
        if self._source:
            for key in keys:
                self.check_size(key)
            with contextlib.suppress(msgspec.MsgspecError, ValueError, RecursionError):
                return msgspec.json.decode(self._source, type=shape)
        fields = {key: self.get(key) for key in keys}
        try:
            return msgspec.convert(fields, shape)
        except msgspec.ValidationError as error:
            problem, place = _PROBLEM_AND_PLACE.fullmatch(str(error)).groups()  # type: ignore[union-attr]
            problem = problem[0].lower() + problem[1:200]
            if not place:
                raise Failure(400, f"The request is not valid: {problem}") from None
            raise Failure.bad_field(place, f"is not valid: {problem}") from None

    def set(self, key: str, value: Any) -> None:
        """Like `replace`, but an equal value leaves the body untouched."""
        if key not in self._fields or dumps(self.get(key)) != dumps(value):
            self.replace(key, value)

    def replace(self, key: str, value: Any) -> None:
        """Sets a field. From then on, the body is encoded anew."""
        self._fields[key] = value
        self._source = None
        self._fully_decoded.pop(key, None)

    def remove(self, *keys: str) -> None:
        for key in keys:
            if key in self._fields:
                self.replace(key, None)
                del self._fields[key]

    def at(self, path: FieldPath) -> Any:
        """Returns the value that the path leads to, or None."""
        return dig(self.get(path[0]), *path[1:]) if path[0] in self._fields else None

    def set_at(self, path: FieldPath, value: Any) -> None:
        """Sets a value inside a field, and keeps the keys beside it."""
        for key in reversed(path[1:]):
            value = {key: value}
        self.set(path[0], merged(self.get(path[0]), value))

    def remove_at(self, path: FieldPath) -> None:
        if len(path) == 1:
            self.remove(path[0])
        elif path[0] in self._fields:
            self.set(path[0], _without(self.get(path[0]), path[1:]))

    def without(self, *keys: str) -> Json:
        """Returns all other fields as they are held, so perhaps undecoded."""
        return {key: value for key, value in self._fields.items() if key not in keys}

    def copy(self) -> "Body":
        """Returns a body whose fields can be replaced without changing this one. The values are shared."""
        twin = Body(dict(self._fields))
        twin._source = self._source
        twin._size_checked = self._size_checked
        twin._objects = self._objects
        return twin

    def encode(self) -> bytes:
        return self._source or dumps(self._fields)

    @property
    def model(self) -> str:
        """The model's name, or "" if there is none. Raises a 400 if it is no string, or too long."""
        model = self.get("model")
        if type(model) is str:
            self._fields["model"] = model  # it is read several times
        if model is not None and not (isinstance(model, str) and len(model) <= _MAX_MODEL_NAME):
            raise Failure.bad_field("model", f"must be a string of at most {_MAX_MODEL_NAME} characters")
        return model or ""

    def has_items(self, key: str) -> bool:
        """Whether the field is a list that is not empty. It decodes nothing."""
        value = self._fields.get(key)
        if isinstance(value, msgspec.Raw):
            return bool(_FILLED_LIST.match(memoryview(value)))
        return isinstance(value, list) and bool(value)

    @property
    def last_role(self) -> Any:
        messages = self.objects("messages")
        return role_of(messages[-1]) if messages else None

    def has_in_a_message(self, *keys: str) -> bool:
        """Whether any message has any of these keys."""
        return not all(map(frozenset(keys).isdisjoint, self.objects("messages")))

    def objects(self, key: str) -> list[Json]:
        """Returns a field's list of objects, or an empty list if it is anything else.

        The objects' values may be undecoded. The list is shared, and must not be changed.
        """
        value = self._fields.get(key)
        if isinstance(value, msgspec.Raw):
            self.check_size(key)
            try:
                if key not in self._objects or self._objects[key][0] is not value:
                    self._objects[key] = value, _list_of_objects(value)
                return self._objects[key][1]
            except (msgspec.DecodeError, UnicodeError):
                value = self.get(key)
        return value if isinstance(value, list) and set(map(type, value)) <= {dict} else []


def role_of(message: Json) -> Any:
    return decoded(message.get("role"))


def is_system(message: Json) -> bool:
    return role_of(message) in ("system", "developer")


def _without(value: Any, path: FieldPath) -> Any:
    """Returns the value without what the path leads to.

    A key may have dots of its own, as `a.b` has, and then stands for the rest of the path.
    """
    if not isinstance(value, dict):
        return value
    if (name := ".".join(path)) in value:
        return {key: inner for key, inner in value.items() if key != name}
    return value | {path[0]: _without(value[path[0]], path[1:])} if path[0] in value else value


def _split(source: bytes) -> Json:
    """Splits a JSON object into its undecoded fields, or raises a 400. One that is not strict JSON is decoded whole."""
    if len(source) > 5 * _MOST_KEYS and has_more_outside_strings(source, b":", _MOST_KEYS):
        raise Failure(400, f"The request body is too large: it has more than {_MOST_KEYS:,} JSON keys")
    if not _DECODER_LIMITS_DEPTH and is_deeper_than(source, _MOST_LEVELS):
        raise Failure(400, _TOO_DEEP)
    try:
        try:
            if not source.isascii():
                source.decode()  # skipping over a value does not check it
            return _top_level(source)
        except msgspec.ValidationError:
            fields = None
        except msgspec.DecodeError:
            if len(source) > _REREAD_UP_TO_BYTES and not _SURROGATE.search(source):
                raise  # a second, lenient reading would cost many times the body's size
            most = _MOST_VALUES["messages"]
            if _has_more_values(source, most):
                problem = f"The request body is not strict JSON, and has more than {most:,} JSON values"
                raise Failure(400, problem) from None
            fields = loads(source, finite=True)
    except RecursionError:
        raise Failure(400, _TOO_DEEP) from None
    except UnicodeError:
        raise Failure(400, "The request body is not valid JSON: it is not UTF-8") from None
    except (ValueError, msgspec.DecodeError) as error:
        raise Failure(400, f"The request body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise Failure(400, "The request body must be a JSON object")
    return fields


def _has_more_values(data: bytes | msgspec.Raw, most: int) -> bool:
    return len(data) > 2 * most and has_more_outside_strings(bytes(data), b",[{", most)
