"""Decides which of the declared tools the model is shown, and with what description."""

from typing import Any

from proxy.config.routing import matches
from proxy.config.schema import Rules
from proxy.jsonio import decoded, dig
from proxy.wire.body import Body


def with_shown_tools(body: Body, rules: Rules) -> Body:
    """Returns the body under the rules `only_tools`, `hide_tools` and `tool_descriptions`.

    A tool that `tool_choice` names is always shown. If nothing changes, the very same body is returned.
    """
    has_tool_rules = rules.only_tools or rules.hide_tools or rules.tool_descriptions
    if not has_tool_rules:
        return body
    tools = body.objects("tools")
    if not tools:
        return body
    demanded = body.at(("tool_choice", "function", "name"))
    shown = []
    for tool in tools:
        function = decoded(tool.get("function"))
        name = dig(function, "name")
        if not isinstance(name, str):  # it is no function, so no glob can match it
            if not rules.only_tools:
                shown.append(tool)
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
    """Returns the tools that `tool_choice` lists as `allowed_tools`, or all of them if it has no such list."""
    allowed = body.at(("tool_choice", "allowed_tools", "tools"))
    if not isinstance(allowed, list):
        return tools
    names = {str(dig(tool, "function", "name") or dig(tool, "name")) for tool in allowed}
    return [tool for tool in tools if str(dig(tool, "function", "name")) in names]


def is_shown(name: str, rules: Rules) -> bool:
    """Whether `only_tools` and `hide_tools` let the model see the tool of this name."""
    return (not rules.only_tools or matches(rules.only_tools, name)) and not matches(rules.hide_tools, name)
