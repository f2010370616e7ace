"""A low estimate of a prompt's size, for a server that does not count it."""

from proxy.jsonio import decoded, dig, dumps
from proxy.request.mends.content import parts_of
from proxy.text.runaway import BYTES_PER_TOKEN
from proxy.wire.body import Body


def least_tokens(body: Body) -> int:
    """Few prompts have fewer. Images and earlier reasoning are left out, since a template may not show them."""
    size = len(dumps(body.get("tools")))
    for message in body.objects("messages"):
        texts = [dig(part, "text") for part in parts_of(decoded(message.get("content")))]
        texts += [dig(call, "function", "arguments") for call in parts_of(decoded(message.get("tool_calls")))]
        size += sum(len(text.encode(errors="replace")) for text in texts if isinstance(text, str))
    return size // BYTES_PER_TOKEN
