"""Repairs a structured call that a client could not run (rule C4). No value is guessed at."""

from collections.abc import Callable, Container

from proxy.jsonio import json_object, loads


def repaired_name(name: str, declared: Callable[[], Container[str]]) -> str:
    """A server's parser may leave one of the model's markers on it, as in `read<|channel|>commentary`."""
    bare, marker, _ = name.partition("<|")
    return bare.rstrip() if marker and name not in declared() and bare.rstrip() in declared() else name


def repaired_arguments(arguments: str, *, was_cut_short: bool) -> str:
    """For arguments that are blank, or begin as a JSON string."""
    if not arguments.strip():
        return "" if was_cut_short else "{}"
    try:
        decoded_once = loads(arguments)
    except ValueError:
        return arguments
    return arguments if json_object(decoded_once) is None else decoded_once
