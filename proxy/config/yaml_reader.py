"""Reads YAML into a Document, with `${VAR}` filled in.

Scalars are read as YAML 1.2 does: `no`, `off` and dates are text.
"""

import os
import re
from typing import Any

import yaml

from proxy.config.document import Document, Place

_VARIABLE = re.compile(r"\$(\$?)\{(\w+)(?::-([^}]*))?\}")
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_NUMBER = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,2})?")
_NO_BREAK_SPACE = re.compile(rb"^[ -]*(?:[\w-]+:)?\xc2\xa0", re.MULTILINE)  # in an indent, or after a key
_MAX_VALUES = 100_000  # aliases can multiply them
_HINTS = {  # by a part of PyYAML's message
    "'\\t'": "a tab stands here; YAML is indented with spaces",
    "'`'": "a backtick stands here; leave out the ``` lines around a pasted example",
    "undefined alias": "text that starts with * needs quotes, or an anchor before it",  # YAML's words would quote a key
    "scanning an alias": 'text that starts with * needs quotes, as in "*qwen*"',
    "mapping values are not allowed": "a colon cannot stand here: check the indent, or put the text in quotes",
    "but got '{'": 'inside [] or {}, a variable needs quotes: "${NAME}"',
    "unknown escape": "a backslash in double quotes starts an escape; use single quotes",
}


class YamlReader:
    """Fills the document that it is given. It walks PyYAML's nodes itself, to learn the line of every value."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._values = 0
        self._problems = document.problems

    def read(self, source: bytes) -> None:
        """Reads a file's bytes. What is wrong with them goes into the document's `problems`, and is not raised."""
        if pasted := _NO_BREAK_SPACE.search(source):
            line = source.count(b"\n", 0, pasted.end()) + 1
            self._problems.append(((), line, "a no-break space stands here, as web pages leave; type a plain space"))
            return
        try:
            if root := yaml.compose(source, yaml.SafeLoader):
                self._document.data = self._value(root, ())
        except yaml.MarkedYAMLError as error:
            problem = error.problem or ""
            mark = error.problem_mark
            if error.context_mark and ("end of stream" in problem or "could not find" in problem):
                mark = error.context_mark
            plain = ", ".join(filter(None, [error.context, problem]))
            hint = next((hint for sign, hint in _HINTS.items() if sign in plain), f"not valid YAML: {plain}")
            self._problems.append(((), mark.line + 1 if mark else 1, hint))
        except yaml.reader.ReaderError as error:
            line = source.count(b"\n", 0, error.position) + 1
            self._problems.append(((), line, "a character cannot be read; save the file as UTF-8"))
        except RecursionError:
            self._problems.append(((), 1, "it is nested too deeply, or its aliases repeat too much"))

    def _value(self, node: yaml.Node, place: Place) -> Any:
        """Turns a node into plain data, and notes its line."""
        self._values += 1
        if self._values > _MAX_VALUES:
            raise RecursionError
        self._document.lines.setdefault(place, node.start_mark.line + 1)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, place)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, (*place, position)) for position, item in enumerate(node.value)]
        assert isinstance(node, yaml.ScalarNode)
        text = _VARIABLE.sub(lambda found: self._variable(found, place), node.value)
        if node.style:  # quoted
            return text
        if text != node.value and not _is_request_value(place):
            return text  # a key may be all digits; the schema makes numbers of the others
        if text.lower() in _WORDS:
            return _WORDS[text.lower()]
        if _NUMBER.fullmatch(text) and len(text) < 100:
            return int(text) if text.lstrip("+-").isdigit() else float(text)
        return text

    def _mapping(self, node: yaml.MappingNode, place: Place) -> dict[str, Any]:
        """Turns a mapping into a dict, with those that `<<` names merged in below its own keys."""
        own: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        seen: dict[str, int] = {}
        for key_node, value_node in node.value:
            key = key_node.value
            line = key_node.start_mark.line + 1
            if not isinstance(key, str):
                self._problems.append((place, line, "a key must be text; put it in quotes"))
            elif (lock := key.partition(":")[0]) != key and lock in _locks_at(place):
                self._problems.append(((*place, lock), line, "needs a space after its colon"))
            elif key in seen:
                self._problems.append(((*place, key), line, f"duplicate key, first given on line {seen[key]}"))
            elif key == "<<":
                others = self._value(value_node, place)
                if not isinstance(others, list):
                    others = [others]
                for other in others:
                    if isinstance(other, dict):
                        inherited = other | inherited
                    else:
                        self._problems.append((place, line, "`<<` takes a mapping"))
            else:
                seen[key] = self._document.lines[(*place, key)] = line
                own[key] = self._value(value_node, (*place, key))
        data = inherited | own
        if _is_request_value(place):
            return data
        if place in (("profiles",), ("upstreams",)) or place[-1:] == ("models",):
            return {key: {} if value is None else value for key, value in data.items()}  # a bare name
        # A key with no value is as if left out. An empty secret, or an empty limit on a key, must not pass so quietly.
        kept = {key: value for key, value in data.items() if value is not None or key in _locks_at(place)}
        return {key: "" if value is None else value for key, value in kept.items()}

    def _variable(self, found: re.Match[str], place: Place) -> str:
        """Gives the text for `${NAME}` or `${NAME:-default}`. `$${NAME}` stands for `${NAME}` itself."""
        escaped, name, default = found.groups()
        if escaped:
            return found[0][1:]
        value = os.environ.get(name)
        if value is None and default is None:
            self._problems.append((place, self._document.line(place), f"the environment variable {name} is not set"))
        return value or default or ""


def _locks_at(place: Place) -> tuple[str, ...]:
    """Names the keys that lock something at a place. A slip in one must be an error, or the proxy would be open.

    In `{api_keys:abc}`, YAML reads one key with no value, which would otherwise count as left out.
    """
    return ("api_key", "api_keys", "models") if place[:1] == ("profiles",) else ("api_key", "api_keys")


def _is_request_value(place: Place) -> bool:
    """Tells whether a place is in JSON for the upstream, where null is a value."""
    if "request" not in place:
        return False
    within_request = place[place.index("request") + 1 :]
    return within_request[:1] in (("set",), ("default",))
