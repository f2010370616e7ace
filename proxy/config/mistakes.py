"""Words the mistakes in a config for the person who wrote it, with the likely remedy where there is one.

The config has                       The message is
-----------------------------------  ------------------------------------------------------
think: {opend: true}                 unknown key; did you mean `opened`?
routes: [{model: q}]                 belongs under `match`, as in `match: {model: ...}`
timeouts: {idle: 10m}                must be a plain number of seconds
"""

from collections.abc import Iterable
from typing import Any, get_args, get_origin

from pydantic_core import ErrorDetails

from proxy.config.document import Place
from proxy.config.schema import Config, Profile, Route, RouteMatch, Rules, Section


def suggestion(word: object, choices: Iterable[str]) -> str:
    """Words the choice that is closest to a misspelt word, or lists them all if none is close."""
    import difflib  # imported here, since a valid config never needs it

    choices = list(choices)
    close = difflib.get_close_matches(str(word)[:100].lower(), choices, n=1)
    return f"did you mean `{close[0]}`?" if close else f"known: {', '.join(choices) or 'none'}"


def in_plain_words(error: ErrorDetails) -> str:
    """Words one of pydantic's errors. It never quotes a free-form value, which may be a key."""
    place = error["loc"]
    value = error["input"]
    match error["type"]:
        case "extra_forbidden":
            section = _section_at(place[:-1])
            if section is Profile and place[-1] in Rules.model_fields:
                return "is a fact about a model, so it belongs in a route or in `defaults`"
            if section is Config and place[-1] in Rules.model_fields:
                return "is a rule, so it belongs under `defaults`, a route or a profile"
            if section is Route and place[-1] in RouteMatch.model_fields:
                return f"belongs under `match`, as in `match: {{{place[-1]}: ...}}`"
            return f"unknown key; {suggestion(place[-1], section.model_fields)}"
        case "literal_error":
            choices = error["ctx"]["expected"].replace(" or ", ", ").replace("'", "").lower().split(", ")
            return f"unknown value; {suggestion(value, choices)}"
        case "string_type" if isinstance(value, dict):
            return 'must be text, but YAML read a mapping here; put text with a colon in quotes, as in ["User:"]'
        case "string_type":
            return "must be text; put it in quotes"
        case "model_type":
            return f"must be a mapping of `key: value` lines; known keys: {', '.join(_section_at(place).model_fields)}"
        case "dict_type":
            example = ", as in `main: http://127.0.0.1:8080`" if place == ("upstreams",) else ""
            return f"must be a mapping of `name: value` lines{example}"
        case "int_parsing" | "float_parsing":
            unit = {"timeouts": " of seconds", "limits": " of bytes"}.get(str(place[0]), "")
            number = "whole number" if error["type"] == "int_parsing" else "number"
            return f"must be a plain {number}{unit}"
        case "list_type" | "tuple_type":
            return "must be a list"
        case "missing":
            return "is missing"
    return error["msg"].removeprefix("Value error, ").replace("Input should", "must")


def _section_at(place: Place) -> type[Section]:
    """Finds the class of the section at a place, such as `Think` for `routes[0].think`."""
    section: type[Section] = Config
    parts = iter(place)
    for part in parts:
        if isinstance(part, str):
            annotation: Any = section.model_fields[part].annotation
            if get_origin(annotation) is dict:
                next(parts)  # the entry's name
                annotation = get_args(annotation)[1]
            while get_args(annotation):
                annotation = get_args(annotation)[0]
            section = annotation
    return section
