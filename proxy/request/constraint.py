"""Holds a reply to one tool call, with the call's JSON schema as the request's `response_format`."""

from typing import Any

from proxy.jsonio import Json
from proxy.wire.body import Body

_DEFINITIONS = ("$defs", "definitions")


def constrained(body: Body, schemas: Json) -> Body:
    """Returns a body whose reply must be one call to one of these tools: {"name": "read", "arguments": {...}}.

    `schemas` has each tool's schema by its name. The stop strings are removed, since one could only cut the call.
    """
    definitions: Json = {}
    calls = []
    for number, (name, schema) in enumerate(schemas.items()):
        arguments = _movable(schema, f"tool{number}", definitions) if isinstance(schema, dict) else {}
        properties = {"name": {"enum": [name]}, "arguments": {"type": "object"} | arguments}
        calls.append(
            {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        )
    root: Json = calls[0] if len(calls) == 1 else {"anyOf": calls}
    if definitions:
        root["$defs"] = definitions
    body = body.with_field("response_format", {"type": "json_schema", "json_schema": {"name": "call", "schema": root}})
    body.remove("stop", "tool_choice")
    return body


def _movable(schema: Json, prefix: str, definitions: Json) -> Json:
    """Returns a tool's schema in a form that can stand inside a larger one, and adds to `definitions`.

    References start at the root, so what they lead to moves into `definitions`, under names of its own:

        #/$defs/Path         ->  #/$defs/tool0_Path
        #/properties/path    ->  #/$defs/tool0/properties/path
        https://example.com  ->  no reference
    """
    refers_to_itself = False

    def renamed(part: Any) -> Any:
        nonlocal refers_to_itself
        if isinstance(part, list):
            return list(map(renamed, part))
        if not isinstance(part, dict):
            return part
        copy = {key: renamed(value) for key, value in part.items()}
        reference = copy.get("$ref")
        if isinstance(reference, str):
            start, *steps = reference.split("/")
            if start != "#":  # a server might fetch it
                del copy["$ref"]
            elif steps[1:] and steps[0] in _DEFINITIONS:
                copy["$ref"] = f"#/$defs/{prefix}_{'/'.join(steps[1:])}"
            else:
                copy["$ref"] = "/".join(["#/$defs", prefix, *steps])
                refers_to_itself = True
        return copy

    moved: Json = renamed(schema)
    for key in _DEFINITIONS:
        own = moved.pop(key, None)
        if isinstance(own, dict):
            definitions |= {f"{prefix}_{name}": part for name, part in own.items()}
    if refers_to_itself:
        definitions[prefix] = moved
    return moved
