"""What Ollama says about a model, in /api/show and /api/ps."""

import re
from typing import Any

from msgspec.structs import replace

from proxy.config.schema import StatedModel, spellings
from proxy.jsonio import dig
from proxy.wire.models import Traits


def with_ollamas_word(traits: Traits, stated: StatedModel, shown: Any, running: list[Any]) -> Traits:
    """The context is the one in use, which is not known of a model that is not loaded, unless it sets its own."""
    loaded = next((one for one in running if dig(one, "model") in spellings(traits.name)), None)
    own = re.search(r"^num_ctx +(\d{1,9})$", str(dig(shown, "parameters")), re.MULTILINE)
    sizes = [dig(loaded, "context_length"), own and int(own[1])]
    in_use = next((size for size in sizes if type(size) is int and size > 0), None)
    context = min(filter(None, [in_use, stated.context]), default=None)  # stating more would not stop Ollama's cutting
    traits = replace(traits, is_ollama=True, context=context)
    if not isinstance(able := dig(shown, "capabilities"), list):
        return traits
    return replace(
        traits,
        tools="tools" in able if stated.tools is None else stated.tools,
        template_keeps_tools="tools" in able,
        template_keeps_calls="tools" in able,
        vision="vision" in able if stated.vision is None else stated.vision,
        thinking="thinking" in able,
        splits_reasoning="thinking" in able,
        purpose="chat" if "completion" in able else "embedding" if "embedding" in able else "other",
    )
