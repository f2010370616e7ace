"""Fields of a chat completion request that several APIs translate to."""

from proxy.failure import Failure
from proxy.jsonio import Json


def named_tool_choice(name: str | None, tools: list[Json]) -> Json:
    if not any(tool["function"]["name"] == name for tool in tools):
        raise Failure.bad_field("tool_choice.name", "must name one of the declared tools")
    return {"type": "function", "function": {"name": name}}


def function_tool(name: str, description: str | None, parameters: Json | None) -> Json:
    function = {
        "name": name,
        "description": description or "",
        "parameters": parameters or {"type": "object", "properties": {}},
    }
    return {"type": "function", "function": function}


def schema_format(schema: Json, name: str | None = None) -> Json:
    return {"type": "json_schema", "json_schema": {"name": name or "reply", "schema": schema}}


def stream_fields(stream: bool) -> Json:
    return {"stream": True, "stream_options": {"include_usage": True}} if stream else {"stream": False}
