"""Which of the declared tools the model is shown, and with what description."""

from typing import Any

from proxy.config.routing import matches
from proxy.config.schema import Rules
from proxy.jsonio import decoded, dig
from proxy.wire.body import Body


def with_shown_tools(body: Body, rules: Rules) -> Body:
    if not ((rules.only_tools or rules.hide_tools or rules.tool_descriptions) and (tools := body.objects("tools"))):
        return body
    demanded, shown = body.at(("tool_choice", "function", "name")), []
    for tool in tools:
        name = dig(function := decoded(tool.get("function")), "name")
        if not isinstance(name, str):  # it is no function
            shown += [] if rules.only_tools else [tool]
        elif name == demanded or is_shown(name, rules):
            description = rules.tool_descriptions.get(name)
            shown.append(tool if description is None else tool | {"function": function | {"description": description}})
    if shown == tools:
        return body
    body = body.copy()
    body.replace("tools", shown)
    if not shown:
        body.remove("tools", "tool_choice", "parallel_tool_calls")
    return body


def allowed_tools(body: Body, tools: list[Any]) -> list[Any]:
    """All of them, unless `tool_choice` lists some."""
    allowed = body.at(("tool_choice", "allowed_tools", "tools"))
    if not isinstance(allowed, list):
        return tools
    names = {str(dig(tool, "function", "name") or dig(tool, "name")) for tool in allowed}
    return [tool for tool in tools if str(dig(tool, "function", "name")) in names]


def is_shown(name: str, rules: Rules) -> bool:
    return (not rules.only_tools or matches(rules.only_tools, name)) and not matches(rules.hide_tools, name)
