"""A Messages request, as a chat completion request."""

from collections.abc import Iterator
from itertools import takewhile
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from proxy.apis.chat_request import (
    Conversation,
    Part,
    function_tool,
    image_part,
    left_out,
    named_tool_choice,
    schema_format,
    stream_fields,
    text_only,
)
from proxy.apis.client_tools import ANTHROPICS
from proxy.failure import Failure
from proxy.jsonio import Json, dumps
from proxy.wire.body import Body
from proxy.wire.dialects import ClientNeeds

# The API's own fields that mean nothing to a local server. Those that are neither here nor in _Request go upstream.
_DROPPED = (
    *("metadata", "cache_control", "context_management", "service_tier", "container", "inference_geo", "speed"),
    *("safeguards", "betas", "anthropic_beta", "anthropic_version", "diagnostics"),
)
_BILLING_LINE = "x-anthropic-billing-header:"  # it differs between prompts, which would spoil the server's prompt cache
_MOST_STOP_SEQUENCES = 128  # the limit on `stop`, checked here so that the error names this API's field
_REQUIRED = {
    "text": ("text",),
    "thinking": ("thinking",),
    "image": ("source",),
    "tool_use": ("id", "name"),
    "tool_result": ("tool_use_id",),
    "tool_reference": ("tool_name",),
}


class _Source(Struct):
    """Where an image's or a document's content is."""

    type: str
    media_type: str = "image/png"
    data: str | None = None
    url: str | None = None
    content: "str | list[_Block] | None" = None


class _Block(Struct, gc=False):
    """Every type of block in one, so that a type that is new to this code is not an error."""

    type: str
    text: str | None = None
    thinking: str | None = None
    source: _Source | str | None = None
    title: str | None = None
    id: str | None = None
    name: str | None = None
    input: Json | None = None
    tool_use_id: str | None = None
    tool_name: str | None = None
    is_error: bool | None = None
    content: "str | list[_Block] | Json | None" = None

    def __post_init__(self) -> None:
        for field in _REQUIRED.get(self.type, ()):
            if getattr(self, field) is None:
                raise ValueError(f"A block of type `{self.type}` needs `{field}`")


class _Message(Struct, gc=False):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]


class _Tool(Struct):
    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None
    defer_loading: bool | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: str
    budget_tokens: int | None = None


class _Format(Struct):
    schema: Json


class _OutputConfig(Struct):
    effort: str | None = None
    format: _Format | None = None


class _Request(Struct):
    """The fields of a Messages request that are translated."""

    messages: list[_Message]
    system: str | list[_Block] | None = None
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    stream: bool | None = None
    stop_sequences: Annotated[list[str], Meta(max_length=_MOST_STOP_SEQUENCES)] | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None  # the earlier spelling of output_config.format
    mcp_servers: list[Any] | None = None


def translate(body: Body) -> tuple[Json, ClientNeeds]:
    """Returns the chat request, and what the client needs of its reply. Raises a 400 that names a bad field."""
    request = body.read_as(_Request)
    if not request.messages:
        raise Failure.bad_field("messages", "must hold at least one message")
    if request.mcp_servers:
        raise Failure.bad_field("mcp_servers", "is not supported: a local model's server calls no tools itself")
    conversation = Conversation()
    conversation.add_system([_without_billing_line(part) for part in _parts(request.system)])
    for message in _with_early_system_text_first(request.messages):
        _add_message(conversation, message)
    messages = conversation.messages()
    thinking = request.thinking or _Thinking("")
    output = request.output_config or _OutputConfig()
    format_ = output.format or request.output_format
    fields = {
        "messages": messages,
        "max_tokens": request.max_tokens,
        "stop": request.stop_sequences or None,
        "thinking_budget_tokens": thinking.budget_tokens,
        "reasoning_effort": output.effort,
        "response_format": format_ and schema_format(format_.schema),
    }
    chat = body.without(*_Request.__struct_fields__, *_DROPPED) | {"model": body.model}
    chat |= {key: value for key, value in fields.items() if value is not None}
    chat |= stream_fields(bool(request.stream)) | _tool_fields(request)
    last = messages[-1] if messages else {}
    return chat, ClientNeeds(
        thinking_enabled={"enabled": True, "disabled": False}.get(thinking.type),
        has_images=conversation.images > 0,
        reports_stop_string=True,
        hides_reasoning=thinking.type in ("", "disabled") and not request.tools,  # a tool loop needs its thoughts back
        prefill=(last["content"] or "") if last.get("role") == "assistant" else "",
    )


def _with_early_system_text_first(messages: list[_Message]) -> list[_Message]:
    """Moves the system messages that follow the user's first, before any reply, to the front of that message.

    Claude Code's is the same in every conversation, so before the user's words it stays in the cache.
    """
    opening = list(takewhile(lambda message: message.role != "assistant", messages))
    first = next((place for place, message in enumerate(opening) if message.role == "user"), len(opening))
    later = opening[first + 1 :]
    moved = [block for message in later if message.role == "system" for block in _blocks(message.content)]
    if not moved:
        return messages
    question = _Message("user", moved + _blocks(opening[first].content))
    further_questions = [message for message in later if message.role == "user"]
    return [*opening[:first], question, *further_questions, *messages[len(opening) :]]


def _without_billing_line(part: Part) -> Part:
    return part.partition("\n")[2] if isinstance(part, str) and part.startswith(_BILLING_LINE) else part


def _blocks(content: str | list[_Block] | Json | None) -> list[_Block]:
    """Returns content of any shape as blocks. An object becomes its JSON text."""
    if isinstance(content, dict):
        return [_Block("text", dumps(content).decode())]
    return [_Block("text", content)] if isinstance(content, str) else content or []


def _add_message(conversation: Conversation, message: _Message) -> None:
    """Adds one message. The tools' results in it go before the rest, since they must follow their calls."""
    blocks = _blocks(message.content)
    if message.role == "assistant":
        conversation.add_assistant()
        for block in blocks:
            _add_assistant_block(conversation, block)
        return
    others = []
    for block in blocks:
        if block.type == "tool_result":
            failed: list[Part] = ["The tool reported an error:"] if block.is_error else []
            conversation.add_result(block.tool_use_id or "", failed + _parts(block.content))
        else:
            others.append(block)
    if others or not blocks:
        add = conversation.add_system if message.role == "system" else conversation.add_user
        add(_parts(others))


def _add_assistant_block(conversation: Conversation, block: _Block) -> None:
    match block.type:
        case "thinking":
            conversation.add_assistant(reasoning=block.thinking or "")
        case "text":
            conversation.add_assistant(answer=block.text or "")
        case "tool_use":
            conversation.add_call(block.id or "", block.name or "", dumps(block.input or {}).decode())
        case "redacted_thinking":
            conversation.add_assistant(reasoning=left_out("Encrypted reasoning"))
        case _:
            conversation.add_assistant(answer=text_only(_parts([block]), "\n\n"))


def _parts(content: str | list[_Block] | Json | None) -> list[Part]:
    parts: list[Part] = []
    for block in _blocks(content):
        if block.type == "text":
            parts.append(block.text or "")
        else:
            parts += _block_parts(block)
    return parts


def _block_parts(block: _Block) -> list[Part]:
    """Translates a block that is not plain text. One that a chat has no room for becomes a note."""
    source = block.source if isinstance(block.source, _Source) else _Source("")
    title: list[Part] = [block.title] if block.title else []
    match block.type:
        case "image" if source.data:
            return [image_part(f"data:{source.media_type};base64,{source.data}")]
        case "image" if source.url:
            return [image_part(source.url)]
        case "document" if source.type in ("text", "content"):
            return title + _parts(source.data or source.content)
        case "search_result":
            return title + _parts(block.content)
        case "tool_reference":
            return [f"The tool {block.tool_name} is now available."]
    return [*title, left_out(f"A block of type `{block.type}`")]


def _tool_fields(request: _Request) -> Json:
    """Returns the chat's `tools`, `tool_choice` and `parallel_tool_calls`, as far as the request has them."""
    choice = request.tool_choice
    defers_some = any(tool.defer_loading for tool in request.tools or [])
    named = {*_named_tools(request.messages), choice and choice.name} if defers_some else set()
    tools = []
    for position, tool in enumerate(request.tools or []):
        if known := ANTHROPICS.get((tool.type or "").rpartition("_")[0]):
            tool.description, tool.input_schema = known
        elif tool.type not in (None, "custom"):
            problem = f"`{tool.type[:100]}` is one of Anthropic's own tools, which a local model does not have"
            raise Failure.bad_field(f"tools[{position}].type", problem)
        if not tool.name:
            raise Failure.bad_field(f"tools[{position}].name", "is required")
        if not tool.defer_loading or tool.name in named:
            tools.append(function_tool(tool.name, tool.description, tool.input_schema))
    fields: Json = {"tools": tools} if tools else {}
    if choice and choice.type == "tool":
        fields["tool_choice"] = named_tool_choice(choice.name, tools)
    elif choice and tools:
        fields["tool_choice"] = "required" if choice.type == "any" else choice.type
    if choice and tools and choice.disable_parallel_tool_use is not None:
        fields["parallel_tool_calls"] = not choice.disable_parallel_tool_use
    return fields


def _named_tools(messages: list[_Message]) -> Iterator[str | None]:
    """Yields the tools that the conversation refers to. A deferred one is hidden from the model until then."""
    for message in messages:
        for block in _blocks(message.content):
            yield block.name or block.tool_name
            if isinstance(block.content, list):
                yield from (inner.tool_name for inner in block.content)
