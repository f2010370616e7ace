"""Adds the config's `system_prompt` to a chat."""

from proxy.jsonio import decoded
from proxy.wire.body import Body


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
