"""A Responses request, as a chat completion request."""

from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct

from proxy.apis.chat_request import (
    Conversation,
    Part,
    image_part,
    left_out,
    named_tool_choice,
    schema_format,
    stream_fields,
    text_only,
)
from proxy.apis.responses.items import THOUGHT_PREFIX
from proxy.apis.responses.tools import ARGUMENTS_FIELDS, CUSTOM_ARGUMENT, SEARCH_NAME, Tool, Toolbox
from proxy.failure import Failure
from proxy.jsonio import Json, dumps, json_object, merged
from proxy.wire.body import Body

# The API's own fields that mean nothing to a local server. Those that are neither here nor in _Request go upstream.
_DROPPED = (
    *("store", "include", "metadata", "client_metadata", "prompt_cache_key", "prompt_cache_retention", "service_tier"),
    *("truncation", "user", "safety_identifier", "max_tool_calls", "top_logprobs", "stream_options"),
    *("context_management", "prompt_cache_options"),
)
_NEED_STORAGE = ("previous_response_id", "conversation", "prompt", "background")
_NO_STORAGE = (
    "needs stored responses, and the proxy stores none. Send the whole conversation, with `store: false`. "
    "To use an upstream's own, set `translate: never` for it in the proxy's config; no rule then applies"
)
_REPEATED_IN_THE_RESPONSE: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "temperature": 1.0,
    "tool_choice": "auto",
    "tools": [],
    "top_p": 1.0,
    **dict.fromkeys(["previous_response_id", "reasoning", "max_tool_calls", "safety_identifier", "prompt_cache_key"]),
    **dict.fromkeys(["presence_penalty", "frequency_penalty", "top_logprobs"], 0),
    "truncation": "disabled",
    "text": {"format": {"type": "text"}},
    "background": False,
    "service_tier": "default",
}
_BLANK_FUNCTION = dict.fromkeys(["description", "parameters", "strict"])  # which a response must have
_REQUIRED = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name"),
    "custom_tool_call": ("call_id", "name"),
    "function_call_output": ("call_id", "output"),
    "custom_tool_call_output": ("call_id", "output"),
}


class _Part(Struct, gc=False):
    """Every type of part, of an item's content, summary or output, in one."""

    type: str = ""  # a shell's result has none
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    filename: str | None = None
    encrypted_content: str | None = None  # in Codex's message to a subagent it is plain text
    stdout: str | None = None
    stderr: str | None = None
    outcome: Json | None = None

    def __post_init__(self) -> None:
        if self.type.endswith("text") and self.text is None:
            raise ValueError(f"A part of type `{self.type[:100]}` needs `text`")


class _Item(Struct, gc=False):
    """Every type of item in one, so that a type that is new to this code is not an error."""

    type: str = "message"
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | list[_Part] | None = None
    summary: list[_Part] | None = None
    encrypted_content: str | None = None
    id: str | None = None
    status: str | None = None
    operation: Json | None = None
    action: str | Json | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | Json | None = None
    input: str | None = None
    output: str | list[_Part] | None = None
    tools: list[Tool] | None = None

    def __post_init__(self) -> None:
        for field in _REQUIRED.get(self.type, ()):
            if getattr(self, field) is None:
                raise ValueError(f"An item of type `{self.type}` needs `{field}`")


class _ToolChoice(Struct):
    type: Literal["function", "custom", "allowed_tools", "apply_patch", "shell"]
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: list[Tool] = []


class _Reasoning(Struct):
    effort: str | None = None


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: Json | None = None
    strict: bool | None = None


class _Text(Struct):
    format: _Format | None = None


class _Request(Struct):
    """The fields of a Responses request that are translated."""

    input: str | list[_Item]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=0)] | None = None
    stream: bool | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | _ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning: _Reasoning | None = None
    text: _Text | None = None


class Translation(NamedTuple):
    """The chat request, and what the writer needs to answer in the client's terms."""

    chat: Json
    toolbox: Toolbox
    settings: Json  # those that a response repeats
    has_images: bool


def translate(body: Body) -> Translation:
    """Translates a request. Raises a 400 that names a field that is bad, or that needs stored responses."""
    for field in _NEED_STORAGE:
        if body.get(field):
            failure = Failure.bad_field(field, _NO_STORAGE)
            if field == "previous_response_id":  # at this code, VS Code sends the whole conversation
                failure.fields["code"] = "previous_response_not_found"
            raise failure
    request = body.read_as(_Request)
    conversation = Conversation()
    toolbox = Toolbox(request.tools or [])
    conversation.add_system([request.instructions or ""])
    items = [_Item(role="user", content=request.input)] if isinstance(request.input, str) else request.input
    for position, item in enumerate(items):
        _add_item(conversation, toolbox, item, f"input[{position}]")
    fields = {
        "messages": conversation.messages(),
        "max_tokens": request.max_output_tokens,
        "reasoning_effort": request.reasoning and request.reasoning.effort,
        "response_format": _response_format(request.text.format if request.text else None),
    }
    if not fields["messages"]:
        raise Failure.bad_field("input", "must hold at least one message")
    chat = body.without(*_Request.__struct_fields__, *_DROPPED, *_NEED_STORAGE) | {"model": body.model}
    chat |= {key: value for key, value in fields.items() if value is not None}
    chat |= stream_fields(bool(request.stream)) | _tool_fields(request, toolbox)
    return Translation(chat, toolbox, _repeated_settings(body), conversation.images > 0)


def _repeated_settings(body: Body) -> Json:
    """Returns the request's settings as a response repeats them, with the API's defaults for those that it left out."""
    sent = {key: value for key in _REPEATED_IN_THE_RESPONSE if (value := body.get(key)) is not None}
    settings: Json = merged(_REPEATED_IN_THE_RESPONSE, sent)
    tools = settings["tools"]
    settings["tools"] = [_BLANK_FUNCTION | tool if tool.get("type") == "function" else tool for tool in tools]
    return settings


def _add_item(conversation: Conversation, toolbox: Toolbox, item: _Item, place: str) -> None:
    """Adds one item of the input. `place` names it in errors, and is the id of a call that has none."""
    call_id = item.call_id or place
    match item.type:
        case "message" if item.role == "assistant":
            conversation.add_assistant(answer=_text(item.content))
        case "message" if item.role == "user":
            conversation.add_user(_parts(item.content))
        case "message":
            conversation.add_system(_parts(item.content))
        case "reasoning":
            conversation.add_assistant(reasoning=_text(item.content) or _thought_without_content(item))
        case "function_call":
            name = toolbox.flat_name(item.name or "", item.namespace)
            conversation.add_call(call_id, name, _arguments(item.arguments))
        case "custom_tool_call":
            name = toolbox.flat_name(item.name or "", item.namespace)
            conversation.add_call(call_id, name, _arguments({CUSTOM_ARGUMENT: item.input or ""}))
        case "function_call_output" | "custom_tool_call_output":
            conversation.add_result(call_id, _parts(item.output))
        case "agent_message":
            conversation.add_user(_agents_parts(item.content))
        case "apply_patch_call" | "shell_call":
            name = item.type.removesuffix("_call")
            conversation.add_call(call_id, toolbox.flat_name(name), _arguments(getattr(item, ARGUMENTS_FIELDS[name])))
        case "apply_patch_call_output" | "shell_call_output":
            status: list[Part] = [f"Status: {item.status}"] if item.status else []
            conversation.add_result(call_id, status + _parts(item.output))
        case "tool_search_call":
            conversation.add_call(call_id, toolbox.flat_name(SEARCH_NAME), _arguments(item.arguments))
        case "tool_search_output":
            toolbox.declare(item.tools or [], f"{place}.tools")
            names = ", ".join(toolbox.flat_names(item.tools or []))
            result = f"These tools are now available: {names}" if names else "No tool was found."
            conversation.add_result(call_id, [result])
        case "additional_tools":
            toolbox.declare(item.tools or [], f"{place}.tools")
        case "item_reference" if (item.id or "").startswith("rs_"):
            pass  # a model can go on without its earlier thought
        case "item_reference":
            raise Failure.bad_field(place, _NO_STORAGE)
        case "compaction_trigger":
            raise Failure.bad_field(place, 'asks the server to compact. In Codex, do not name the provider "OpenAI"')
        case _:
            conversation.add_user([left_out(f"An item of type `{item.type}`")])


def _thought_without_content(item: _Item) -> str:
    """Returns the best that is left of a thought: the proxy's own copy, a summary, or a note that it is encrypted."""
    sealed = item.encrypted_content or ""
    own = sealed.removeprefix(THOUGHT_PREFIX) if sealed.startswith(THOUGHT_PREFIX) else ""
    note = left_out("Encrypted reasoning") if sealed else ""
    return own or _text(item.summary, "\n\n") or note


def _arguments(arguments: str | Json | None) -> str:
    """Returns a call's arguments as JSON text, or `{}` if they are no object.

    Codex sends a call's broken JSON back with every later request, and chat templates fail on it.
    """
    if isinstance(arguments, str):
        return "{}" if json_object(arguments) is None else arguments
    return dumps(arguments or {}).decode()


def _parts(content: str | list[_Part] | None) -> list[Part]:
    return [content] if isinstance(content, str) else list(map(_part, content or []))


def _agents_parts(content: str | list[_Part] | None) -> list[Part]:
    return [content] if isinstance(content, str) else [part.encrypted_content or _part(part) for part in content or []]


def _part(part: _Part) -> Part:
    if part.image_url:
        return image_part(part.image_url)
    if part.outcome is not None:
        return "\n".join(filter(None, [part.stdout, part.stderr, dumps(part.outcome).decode()]))
    text = part.refusal if part.text is None else part.text
    if text is None:
        return left_out(f"The file `{part.filename}`" if part.filename else f"A part of type `{part.type}`")
    return text


def _text(content: str | list[_Part] | None, separator: str = "") -> str:
    return text_only(_parts(content), separator)


def _response_format(format_: _Format | None) -> Json | None:
    if format_ is None or format_.type == "text":
        return None
    if format_.type == "json_object":
        return {"type": "json_object"}
    if format_.schema is None:
        raise Failure.bad_field("text.format.schema", "is required where the type is `json_schema`")
    chat_format = schema_format(format_.schema, format_.name)
    if format_.strict is not None:
        chat_format["json_schema"]["strict"] = format_.strict
    return chat_format


def _tool_fields(request: _Request, toolbox: Toolbox) -> Json:
    """Returns the chat's `tools`, `tool_choice` and `parallel_tool_calls`, or nothing if no tool is offered."""
    functions = toolbox.functions
    choice = request.tool_choice
    chat_choice: Any = choice
    if isinstance(choice, _ToolChoice) and choice.type == "allowed_tools":
        allowed = set(toolbox.flat_names(choice.tools))
        functions = [tool for tool in functions if tool["function"]["name"] in allowed]
        chat_choice = choice.mode
    elif isinstance(choice, _ToolChoice):
        name = choice.type if choice.type in ARGUMENTS_FIELDS else choice.name
        chat_choice = named_tool_choice(toolbox.flat_name(name, choice.namespace), functions)
    fields = {"tools": functions, "tool_choice": chat_choice, "parallel_tool_calls": request.parallel_tool_calls}
    return {key: value for key, value in fields.items() if value is not None} if functions else {}
