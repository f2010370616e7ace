"""What a model is told after a turn that the agent cannot act on, and how it is held to a call (rules N2 and N3)."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from proxy.jsonio import Json
from proxy.request.plan import Plan
from proxy.request.text_tools import HOW_TO_CALL
from proxy.wire.body import Body

Reason = Literal["invalid_call", "no_answer", "call_demanded", "call_as_text", "colon"]

_NOTES: dict[Reason, str] = {
    "invalid_call": "PROBLEM Nothing of that was run. Write the corrected call now.",
    "no_answer": "You have not answered yet. Call a tool now, or give your answer.",
    "call_demanded": "A tool call is required now. Call PROBLEM.",
    "call_as_text": "That call was only text, so it was not run. Unless it was just an example, make it now.",
    "colon": "You stopped after a colon. Unless you are waiting for me, make your call now.",
}
_ASKED_ONCE: tuple[Reason, ...] = ("call_as_text", "colon")  # the model may have meant no call
_DEFINITIONS = ("$defs", "definitions")


class Fault(Struct, frozen=True):
    """Why a turn cannot be acted on."""

    reason: Reason
    turn: str  # what the model wrote
    problem: str = ""  # in words for the model
    tool: str | None = None  # the declared one that an invalid call was for
    only_thought: bool = False
    has_kept_calls: bool = False

    def note(self, *, tools_are_text: bool) -> str:
        kept = " Your other calls are fine, so do not repeat them." if self.has_kept_calls else ""
        form = f"\n{HOW_TO_CALL}" if tools_are_text and self.reason != "no_answer" else ""
        return _NOTES[self.reason].replace("PROBLEM", self.problem) + kept + form


def has_tries_left(plan: Plan, faults: Sequence[Fault]) -> bool:
    return len(faults) <= plan.rules.ask_again and not (faults[1:] and faults[0].reason in _ASKED_ONCE)


def with_faults(body: Body, faults: Sequence[Fault], *, tools_are_text: bool) -> Body:
    """A failed call goes back as text, since servers refuse broken arguments, and a call with no result."""
    messages = list(body.objects("messages"))
    for fault in faults:
        note = fault.note(tools_are_text=tools_are_text)
        messages += [{"role": "assistant", "content": fault.turn}, {"role": "user", "content": note}]
    body = body.copy()
    body.replace("messages", messages)
    return body


def tools_to_force(plan: Plan, faults: Sequence[Fault], *, tools_are_text: bool) -> list[str]:
    """Those that the next reply is held to; usually none. A model is not forced to swap its tool for another."""
    if not faults:
        return plan.demanded_tools() if tools_are_text else []
    if faults[0].reason == "call_demanded":
        return plan.demanded_tools()
    is_last_try = len(faults) == plan.rules.ask_again
    return [faults[-1].tool] if faults[-1].tool and is_last_try else []


def constrained(body: Body, schemas: Json) -> Body:
    """The reply must be one call to one of these tools. A stop string could only cut it."""
    definitions: Json = {}
    calls = []
    for number, (name, schema) in enumerate(schemas.items()):
        arguments = _movable(schema, f"tool{number}", definitions) if isinstance(schema, dict) else {}
        properties = {"name": {"enum": [name]}, "arguments": {"type": "object"} | arguments}
        calls.append(
            {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        )
    root = (calls[0] if len(calls) == 1 else {"anyOf": calls}) | ({"$defs": definitions} if definitions else {})
    body = body.with_field("response_format", {"type": "json_schema", "json_schema": {"name": "call", "schema": root}})
    for field in ("stop", "tool_choice"):
        body.remove(field)
    return body


def _movable(schema: Json, prefix: str, definitions: Json) -> Json:
    """References start at the root, so what they lead to moves into `definitions`, under names of its own."""
    refers_to_itself = False

    def renamed(part: Any) -> Any:
        nonlocal refers_to_itself
        if isinstance(part, list):
            return list(map(renamed, part))
        if not isinstance(part, dict):
            return part
        copy = {key: renamed(value) for key, value in part.items()}
        if isinstance(reference := copy.get("$ref"), str):
            start, *steps = reference.split("/")
            if start != "#":  # a server might fetch it
                del copy["$ref"]
            elif steps[1:] and steps[0] in _DEFINITIONS:
                copy["$ref"] = f"#/$defs/{prefix}_{'/'.join(steps[1:])}"
            else:
                copy["$ref"], refers_to_itself = "/".join(["#/$defs", prefix, *steps]), True
        return copy

    moved: Json = renamed(schema)
    for key in _DEFINITIONS:
        if isinstance(own := moved.pop(key, None), dict):
            definitions |= {f"{prefix}_{name}": part for name, part in own.items()}
    definitions |= {prefix: moved} if refers_to_itself else {}
    return moved
