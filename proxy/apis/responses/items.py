"""Each kind of output item: how it looks empty and filled, and the events around its text."""

from collections.abc import Sequence

from proxy.apis.responses.tools import ARGUMENTS_FIELDS, CUSTOM_ARGUMENT, Target, Toolbox
from proxy.jsonio import Json, exact_object, json_object, new_id
from proxy.wire.events import BlockStart

NamedEvents = Sequence[tuple[str, Json]]  # each name without its leading "response."
THOUGHT_PREFIX = "think-proxy:"  # of an `encrypted_content` that is a thought in plain text


def _answer_part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _summary_part(text: str) -> Json:
    return {"type": "summary_text", "text": text}


class Item:
    """One item of a response's output, for one block of the reply. The writer asks it for its fields and events."""

    opening_events: NamedEvents = ()
    delta_events: NamedEvents = ()  # none where the text cannot be sent before it is whole
    can_start_empty = True

    def __init__(self, id_prefix: str, kind: str) -> None:
        self.head: Json = {"id": new_id(id_prefix), "type": kind}

    def fields(self, text: str | None) -> Json:
        """Returns the fields that hold the item's text, which is None while the item is in progress."""
        raise NotImplementedError

    def closing_events(self, text: str) -> NamedEvents:
        return []


class _Message(Item):
    """The answer."""

    opening_events = (("content_part.added", {"content_index": 0, "part": _answer_part("")}),)
    delta_events = (("output_text.delta", {"content_index": 0, "logprobs": []}),)

    def fields(self, text: str | None) -> Json:
        return {"role": "assistant", "content": [] if text is None else [_answer_part(text)]}

    def closing_events(self, text: str) -> NamedEvents:
        return [
            ("output_text.done", {"content_index": 0, "text": text, "logprobs": []}),
            ("content_part.done", {"content_index": 0, "part": _answer_part(text)}),
        ]


class _Reasoning(Item):
    """A thought, as Codex gets it."""

    delta_events: NamedEvents = (("reasoning_text.delta", {"content_index": 0}),)

    def fields(self, text: str | None) -> Json:
        """Gives the thought as the summary too: Codex shows only that, and drops an item that has none."""
        if text is None:
            return {"summary": [], "content": []}
        return {"summary": [_summary_part(text)], "content": [{"type": "reasoning_text", "text": text}]}

    def closing_events(self, text: str) -> NamedEvents:
        return [("reasoning_text.done", {"content_index": 0, "text": text})]


class _SummarisedReasoning(_Reasoning):
    """A thought for other clients, which also streams as a summary and has a copy in `encrypted_content`.

    VS Code and the AI SDK stream only the summary, and send back only the `encrypted_content`.
    """

    opening_events = (("reasoning_summary_part.added", {"summary_index": 0, "part": _summary_part("")}),)
    delta_events = (*_Reasoning.delta_events, ("reasoning_summary_text.delta", {"summary_index": 0}))

    def fields(self, text: str | None) -> Json:
        return super().fields(text) | ({} if text is None else {"encrypted_content": THOUGHT_PREFIX + text})

    def closing_events(self, text: str) -> NamedEvents:
        return [
            *super().closing_events(text),
            ("reasoning_summary_text.done", {"summary_index": 0, "text": text}),
            ("reasoning_summary_part.done", {"summary_index": 0, "part": _summary_part(text)}),
        ]


class _Call(Item):
    """What all kinds of tool call share."""

    def __init__(self, id_prefix: str, kind: str, target: Target) -> None:
        super().__init__(id_prefix, kind)
        self.head["call_id"] = new_id("call_")  # an upstream's ids may repeat from turn to turn
        if target.kind in ("function", "custom"):
            self.head |= {"name": target.name} | ({"namespace": target.namespace} if target.namespace else {})


class _FunctionCall(_Call):
    """A call to a function. Its arguments stream."""

    delta_events = (("function_call_arguments.delta", {}),)

    def fields(self, text: str | None) -> Json:
        return {"arguments": text or ""}

    def closing_events(self, text: str) -> NamedEvents:
        return [("function_call_arguments.done", {"name": self.head["name"], "arguments": text})]


class _CustomCall(_Call):
    """A call to a tool that takes plain text, which the model was shown as a function with one argument."""

    def fields(self, text: str | None) -> Json:
        """Unwraps the input. If the model did not wrap it as it was asked to, the tool gets what it wrote."""
        arguments = json_object(text or "") or {}
        value = next(iter(arguments.values())) if len(arguments) == 1 else arguments.get(CUSTOM_ARGUMENT)
        return {"input": value if isinstance(value, str) else text or ""}

    def closing_events(self, text: str) -> NamedEvents:
        fields = self.fields(text)
        return [("custom_tool_call_input.delta", {"delta": fields["input"]}), ("custom_tool_call_input.done", fields)]


class _SearchCall(_Call):
    """A call to the client's search for deferred tools."""

    def fields(self, text: str | None) -> Json:
        return {"execution": "client", "arguments": exact_object(text or "") or {}}


class _BuiltInCall(_Call):
    """A call to `apply_patch` or `shell`, which have items of their own."""

    can_start_empty = False  # clients read its arguments when it is added

    def fields(self, text: str | None) -> Json:
        return {ARGUMENTS_FIELDS[self.head["type"].removesuffix("_call")]: exact_object(text or "") or {}}


_CALLS = {
    "function": (_FunctionCall, "fc_", "function_call"),
    "custom": (_CustomCall, "ctc_", "custom_tool_call"),
    "search": (_SearchCall, "tsc_", "tool_search_call"),
}


def new_item(event: BlockStart, toolbox: Toolbox, *, is_for_codex: bool) -> Item:
    if event.call:
        target = toolbox.target(event.call.name)
        if target.kind == "built_in":
            return _BuiltInCall("bic_", f"{target.name}_call", target)
        call_class, id_prefix, kind = _CALLS[target.kind]
        return call_class(id_prefix, kind, target)
    if event.kind == "reasoning":
        return (_Reasoning if is_for_codex else _SummarisedReasoning)("rs_", "reasoning")
    return _Message("msg_", "message")
