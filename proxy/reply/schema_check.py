"""Holds a call's arguments to their schema's types, required keys and enums.

Nothing else is judged, and a part of a schema that cannot be read passes everything. Arguments are first checked as
they are, so that valid ones keep their spelling. Only if they do not fit are they checked again, with two repairs:

    quoted_value    {"n": "5"} becomes {"n": 5}, where the schema takes no string
    null_argument   {"n": null} becomes {}, where `n` is optional and may not be null
"""

import contextlib
from typing import Any

from msgspec import Raw

from proxy.jsonio import Json, dumps, has_many_values, is_strict_json, listed, loads, loads_exactly, most_values_in
from proxy.text.calls.cursor import OutOfSteps, Steps
from proxy.text.calls.tools import DEEPEST_SCHEMA, JSON_TYPES, DeclaredTools, choices, own_types

_STEPS_FOR_A_VALUE = 15
_MOST_SHOWN_CHARACTERS = 600

Place = tuple[str | int, ...]  # the keys and indexes that lead to a value


class Misfit(Exception):
    """A value does not fit its schema. It holds where that is, and what the schema demands there."""

    def __init__(self, place: Place, demand: str, options: Any = None) -> None:
        self.place = place
        self._demand = demand
        self._options = options

    def __str__(self) -> str:
        """Says what is wrong, in words for the model."""
        path = "".join([f"[{step}]" if isinstance(step, int) else f".{step}" for step in self.place]).removeprefix(".")
        options = "" if self._options is None else f" {dumps(self._options).decode()[:_MOST_SHOWN_CHARACTERS]}"
        subject = f"the argument `{path[:200]}`" if path else "the arguments"
        return f"{subject} {self._demand}{options}"


class SchemaCheck:
    """Checks all calls of one choice, for `CallCheck`. Its work has a budget, since nested alternatives multiply."""

    def __init__(self, tools: DeclaredTools, steps: Steps) -> None:
        self._tools = tools
        self._spend = steps.spend
        self._root: Any = None
        self._repairs: list[str] | None = None  # those made so far; None while none may be made

    def checked(self, name: str, arguments: str) -> tuple[str, list[str]]:
        """Returns the arguments and the names of the repairs made to them. Raises Misfit if they do not fit.

        Arguments that are too much work to check pass, unless they have been found not to fit by then.
        """
        self._root = self._tools.schemas[name]
        self._repairs = None
        misfit = None
        with contextlib.suppress(OutOfSteps):
            if has_many_values(arguments):
                return arguments, []
            self._spend(most_values_in(arguments) // 4)
            value = loads_exactly(arguments)
            try:
                self._fitted(value, self._root, (), 0)
            except Misfit as first_misfit:
                self._repairs = []
                misfit = first_misfit
                return dumps(self._fitted(value, self._root, (), 0)).decode(), self._repairs
        if misfit:
            raise misfit
        return arguments, []

    def _fitted(self, value: Any, schema: Any, place: Place, depth: int) -> Any:
        """Returns the value, repaired if repairs may be made. Raises Misfit if it does not fit the schema."""
        self._spend(_STEPS_FOR_A_VALUE)
        if not isinstance(schema, dict) or depth > DEEPEST_SCHEMA:
            return value
        if self._repairs is not None and isinstance(value, str):
            value = self._unquoted(value, self._tools.types(schema, self._root), self._repairs)
        self._spend(len(listed(schema, "type")) + len(choices(schema)) + len(listed(schema, "required")))
        if (types := own_types(schema)) and not _has_type(value, types):
            raise Misfit(place, f"must be of type {' or '.join(sorted(types))}")
        if (options := choices(schema)) and not _is_among(value, options):
            raise Misfit(place, "must be one of", options)
        for part in [self._tools.target(schema, self._root), *listed(schema, "allOf")]:
            value = value if part is None else self._fitted(value, part, place, depth + 1)
        for key in ("anyOf", "oneOf"):
            value = self._fitted_to_one(value, listed(schema, key), place, depth + 1)
        if isinstance(value, dict):
            return self._fitted_object(value, schema, place, depth + 1)
        if isinstance(value, list) and isinstance(schema.get("items"), dict) and "prefixItems" not in schema:
            return [self._fitted(item, schema["items"], (*place, index), depth + 1) for index, item in enumerate(value)]
        return value

    def _fitted_to_one(self, value: Any, alternatives: list[Any], place: Place, depth: int) -> Any:
        """Fits the value to the first alternative that takes it. If one does so as it is, it is not repaired."""
        repairs = self._repairs
        misfits = []
        rounds = (False,) if repairs is None else (False, True)
        try:
            for may_repair in rounds:
                for alternative in alternatives:
                    made: list[str] = []
                    self._repairs = made if may_repair else None
                    try:
                        fitted = self._fitted(value, alternative, place, depth)
                    except Misfit as misfit:
                        misfits.append(misfit)
                    else:
                        if repairs is not None:
                            repairs += made
                        return fitted
        finally:
            self._repairs = repairs
        if misfits:
            raise max(misfits[-len(alternatives) :], key=lambda misfit: len(misfit.place))  # the one that came nearest
        return value

    def _fitted_object(self, value: Json, schema: Json, place: Place, depth: int) -> Json:
        """Fits each member of an object, which must have all required keys."""
        properties = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
        others = None if "patternProperties" in schema else schema.get("additionalProperties")
        required = {key: None for key in listed(schema, "required") if isinstance(key, str)}
        if missing := [key for key in required if key not in value]:
            raise Misfit((*place, missing[0]), "is missing. Required are", list(required))
        fitted = {}
        for key, member in value.items():
            try:
                fitted[key] = self._fitted(member, properties.get(key, others), (*place, key), depth)
            except Misfit:
                is_optional_null = member is None and key in properties and key not in required
                if self._repairs is None or not is_optional_null:
                    raise
                self._repairs.append("null_argument")
        return fitted

    def _unquoted(self, text: str, types: frozenset[str], repairs: list[str]) -> Any:
        """Returns the JSON value that a string spells, if the schema wants that type and no string. Else the string."""
        if "string" in types or not types:
            return text
        self._spend(len(text) // 8)
        if not is_strict_json(text):
            return text
        value = loads_exactly(text)
        if not _has_type(value, types):
            return text
        repairs.append("quoted_value")
        return value


def _has_type(value: Any, types: set[str] | frozenset[str]) -> bool:
    """Whether the value has one of these JSON types. `3.0` is an integer, and each integer is a number."""
    value = float(bytes(value)) if isinstance(value, Raw) else value
    kind = "integer" if isinstance(value, float) and value.is_integer() else JSON_TYPES[type(value)]
    return kind in types or (kind == "integer" and "number" in types)


def _is_among(value: Any, options: list[Any]) -> bool:
    """Whether the value is one of an enum's. Unlike in Python, `true` is not `1`."""
    value = loads(dumps(value)) if isinstance(value, Raw | list | dict) else value  # with its numbers decoded
    return any(value == option and isinstance(value, bool) == isinstance(option, bool) for option in options)
