"""The tools that a request declares: their names, and the JSON types that their schemas allow."""

from collections.abc import Callable
from functools import cached_property
from itertools import groupby
from typing import Any

from proxy.jsonio import dig, listed

Schemas = dict[str, Any]  # each declared tool's `parameters`, by the tool's name

JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
DEEPEST_SCHEMA = 48  # what lies deeper cannot be read


class DeclaredTools:
    """The tools of one request, for all that reads or checks a call.

    They are decoded only when something asks for them. Most replies never do.
    """

    def __init__(self, decode: Callable[[], Schemas]) -> None:
        self._decode = decode
        self._types: dict[int, frozenset[str]] = {}  # both by the id of a part of a schema
        self._targets: dict[int, Any] = {}

    @cached_property
    def schemas(self) -> Schemas:
        return self._decode()

    @cached_property
    def _by_lower_name(self) -> dict[str, list[str]]:
        return {lower: list(names) for lower, names in groupby(sorted(self.schemas, key=str.lower), str.lower)}

    def find(self, name: str) -> str | None:
        """Returns the one tool that has this name, but for case or a prefix: `get` for `Get` or `functions.get`."""
        for spelling in (name, name.removeprefix("functions.")):
            matches = [spelling] if spelling in self.schemas else self._by_lower_name.get(spelling.lower(), [])
            if len(matches) == 1:
                return matches[0]
        return None

    @cached_property
    def _by_plain_name(self) -> dict[str, str]:
        return {plain_name(name): name for name in self.schemas}

    def find_loosely(self, name: str) -> str | None:
        """Returns a tool that has this name, if only in another style: `startHelper` for `start_helper`.

        That is enough to ask about a call, but not to run it.
        """
        return self.find(name) or self._by_plain_name.get(plain_name(name.removeprefix("functions.")))

    def target(self, schema: dict[str, Any], root: Any) -> Any:
        """Returns what the `$ref` of a part of `root` leads to. Only one into `root` is followed, as `#/$defs/list`."""
        reference = schema.get("$ref")
        if isinstance(reference, str) and id(schema) not in self._targets:
            start, *steps = (step.replace("~1", "/").replace("~0", "~") for step in reference.split("/"))
            self._targets[id(schema)] = dig(root, *steps) if start == "#" else None
        return self._targets.get(id(schema))

    def types(self, schema: Any, root: Any, depth: int = 0) -> frozenset[str]:
        """Returns the JSON types that a part of the schema `root` names; none if it does not say.

        `{"anyOf": [{"type": "string"}, {"type": "null"}]}` gives string and null. Each part is read only once.
        """
        if not isinstance(schema, dict) or depth > DEEPEST_SCHEMA:
            return frozenset()
        if id(schema) not in self._types:
            self._types[id(schema)] = frozenset()  # for a reference that leads back here
            types = own_types(schema) or {JSON_TYPES[type(choice)] for choice in choices(schema)}
            alternatives = [*listed(schema, "anyOf"), *listed(schema, "oneOf")]
            if_open = frozenset() if types else frozenset({"string"})  # for an alternative that names no type
            inner = [self.types(part, root, depth + 1) or if_open for part in alternatives]
            parts = [*listed(schema, "allOf"), self.target(schema, root)]
            inner += [self.types(part, root, depth + 1) for part in parts]
            self._types[id(schema)] = frozenset(types.union(*inner))
        return self._types[id(schema)]


def plain_name(name: str) -> str:
    """Returns a spelling that is the same for `startHelper`, `start_helper` and `Start-Helper`."""
    return name.lower().replace("_", "").replace("-", "")


def own_types(schema: dict[str, Any]) -> set[str]:
    """Returns the types that a schema's `type` and `nullable` name, or none at all if one of them is unknown."""
    named = listed(schema, "type") or [schema.get("type")]
    if not all(name in JSON_TYPES.values() for name in named):
        return set()
    return {*named, "null"} if schema.get("nullable") is True else set(named)


def choices(schema: dict[str, Any]) -> list[Any]:
    """Returns the values that a schema's `const` or `enum` allows."""
    return [schema["const"]] if "const" in schema else listed(schema, "enum")
