"""What a translated request asks for in a way that llama-server ignores or refuses, spelled as it does understand."""

from proxy.jsonio import Json, dig
from proxy.wire.body import Body
from proxy.wire.dialects import CHAT, Dialect


def respelled_fields(body: Body, dialect: Dialect) -> Json:
    """The fields to replace or add; usually none."""
    fields: Json = {}
    if name := body.at(("tool_choice", "function", "name")):
        named = [tool for tool in body.get("tools") or () if dig(tool, "function", "name") == name]
        fields |= {"tool_choice": "required", "tools": named}
    if body.at(("response_format", "type")) in ("json_object", "json_schema"):
        schema = body.at(("response_format", "json_schema", "schema"))
        if dialect is not CHAT:
            fields["json_schema"] = schema or {"type": "object"}
        elif schema is None:
            fields["response_format"] = {"type": "json_object", "schema": {"type": "object"}}
    return fields
