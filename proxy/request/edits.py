"""What the config changes in a request, whichever upstream gets it."""

from proxy.config.schema import Rules
from proxy.jsonio import decoded, merged
from proxy.request.history import edit_history, fill_reasoning_content
from proxy.request.late_lines import move_late_lines
from proxy.wire.body import Body


def edited_by_config(sent: Body, rules: Rules, *, is_chat: bool) -> Body:
    body = sent.copy()
    for name in rules.request.remove:
        body.remove_at((name,) if name in body else tuple(name.split(".")))
    for key, value in rules.request.default.items():
        own = body.get(key)
        body.set(key, value if own is None else merged(value, own))
    for key, value in rules.request.set.items():
        body.set(key, merged(body.get(key), value))
    if is_chat and rules.history_reasoning != "keep":
        edit_history(body, rules.think.tags if rules.think else (), restore=rules.history_reasoning == "restore")
    elif is_chat:
        fill_reasoning_content(body)
    if is_chat and rules.system_prompt:
        add_system_prompt(body, rules.system_prompt)
    if is_chat and rules.late_lines:
        move_late_lines(body, rules.late_lines)
    return body


def add_system_prompt(body: Body, prompt: str) -> None:
    """It goes at the end of the first system message, or becomes that. Malformed messages are left to be refused."""
    messages = list(body.objects("messages"))
    for position, message in enumerate(messages):
        if decoded(message.get("role")) in ("system", "developer"):
            content = decoded(message.get("content"))
            if isinstance(content, list):
                messages[position] = message | {"content": [*content, {"type": "text", "text": prompt}]}
            else:
                messages[position] = message | {"content": f"{content}\n\n{prompt}" if content else prompt}
            return body.replace("messages", messages)
    if messages:
        body.replace("messages", [{"role": "system", "content": prompt}, *messages])
    return None
