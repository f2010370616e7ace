"""Finds in a conversation what a model may only be repeating: its own earlier calls, or a tool's result."""

import msgspec

from proxy.jsonio import Json, decoded, dig, dumps, has_many_values, json_object, loads_exactly
from proxy.request.mends.messages import IMAGES, parts_of
from proxy.wire.body import Body, role_of

CallKey = tuple[str, str]  # the name, and the arguments in one layout


def call_key(name: str, arguments: str) -> CallKey:
    """Returns a key that is the same for two calls that differ only in how their JSON is laid out."""
    if has_many_values(arguments) or json_object(arguments or "{}") is None:
        return name, arguments
    try:
        return name, msgspec.json.encode(loads_exactly(arguments or "{}"), order="sorted").decode()
    except UnicodeError:
        return name, arguments


def text_of_results(body: Body) -> str:
    """Returns the text of all tool results in the conversation, so that a call which is quoted from one is known."""
    texts = []
    for message in body.objects("messages"):
        if role_of(message) == "tool":
            for part in parts_of(decoded(message.get("content"))):
                text = dig(part, "text")
                if isinstance(text, str):
                    texts.append(text)
                elif dig(part, "type") not in IMAGES:
                    texts.append(dumps(part).decode())
    return "\0".join(texts)


def latest_calls(body: Body) -> set[CallKey]:
    """Returns the calls of the last message that has any."""
    turns = (_calls_by_id(message) for message in reversed(body.objects("messages")))
    return {key for _, key in next(filter(None, turns), [])}


def calls_in_circles(body: Body, *, once_is_enough: bool = False) -> set[CallKey]:
    """Returns the calls that the model keeps making to no avail, since the user's last message.

    Those are the calls that both of its latest two turns have made, with the same result. With `once_is_enough`, they
    are all calls of its latest turn, but for those whose result has changed since the turn before.

    turn before  | latest turn  | in circles | with once_is_enough
    -------------+--------------+------------+--------------------
    read(a) -> 1 | read(a) -> 1 | read(a)    | read(a)
    read(b) -> 1 | read(a) -> 1 | none       | read(a)
    read(a) -> 1 | read(a) -> 2 | none       | none
    """
    turns: list[set[tuple[CallKey, bytes]]] = []  # each turn's calls with their results, the latest turn first
    results: dict[str, bytes] = {}
    for message in reversed(body.objects("messages")):
        role = role_of(message)
        if role == "user" or len(turns) == 2:
            break
        if role == "tool":
            results[str(decoded(message.get("tool_call_id")))] = dumps(message.get("content"))
        elif role == "assistant":
            turns.append({(key, results[call_id]) for call_id, key in _calls_by_id(message) if call_id in results})
            results = {}
    latest = turns[0] if turns else set()
    before = turns[1] if len(turns) == 2 else set()
    changing = {key for key, _ in before - latest}
    return {key for key, _ in (latest if once_is_enough else latest & before)} - changing


def _calls_by_id(message: Json) -> list[tuple[str, CallKey]]:
    """Returns the id and the key of each call in a message."""
    calls = decoded(message.get("tool_calls"))
    if not isinstance(calls, list):
        return []
    keyed = []
    for call in calls:
        arguments = dig(call, "function", "arguments") or ""
        text = arguments if isinstance(arguments, str) else dumps(arguments).decode()
        keyed.append((str(dig(call, "id")), call_key(str(dig(call, "function", "name")), text)))
    return keyed
