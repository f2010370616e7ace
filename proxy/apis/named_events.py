"""What the Messages and Responses APIs share: server-sent events with names, and usage that is never missing."""

from typing import NamedTuple

from proxy.apis.conversation import estimate_prompt_tokens, tokens_for
from proxy.jsonio import Json, dig, dumps
from proxy.wire.events import Usage


def named_event(name: str, fields: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), dumps({"type": name} | fields))


class TokenCounts(NamedTuple):
    prompt: int  # with the cached ones
    cached: int
    output: int
    reasoning: int


def count_tokens(usage: Usage, chat: Json, output_characters: int) -> TokenCounts:
    """What the upstream did not count is estimated, because these APIs' clients compact by it (rule A3)."""

    def count(*keys: str) -> int | None:
        value = dig(usage.tokens, *keys)
        return value if type(value) is int and value > 0 else None

    prompt = count("prompt_tokens") or estimate_prompt_tokens(chat)
    cached = count("prompt_tokens_details", "cached_tokens") or dig(usage.timings, "cache_n")
    return TokenCounts(
        prompt=prompt,
        cached=min(prompt, cached) if type(cached) is int else 0,
        output=count("completion_tokens") or tokens_for(output_characters),
        reasoning=count("completion_tokens_details", "reasoning_tokens") or 0,
    )
