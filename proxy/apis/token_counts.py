"""Usage that is never missing, for the APIs whose clients compact by it."""

import math
from typing import NamedTuple

from proxy.jsonio import Json, dig, dumps
from proxy.wire.events import Usage

_BYTES_PER_TOKEN = 4
_TOKENS_PER_IMAGE = 1000


class TokenCounts(NamedTuple):
    """The tokens of one request and its reply, which the Messages and Responses writers report."""

    prompt: int  # with the cached ones
    cached: int
    output: int
    reasoning: int


def count_tokens(usage: Usage, chat: Json, output_characters: int) -> TokenCounts:
    """Returns the upstream's counts, with an estimate for each that it did not give."""

    def count(*keys: str) -> int | None:
        value = dig(usage.tokens, *keys)
        return value if type(value) is int and value > 0 else None

    prompt = count("prompt_tokens") or estimate_prompt_tokens(chat)
    cached = count("prompt_tokens_details", "cached_tokens") or dig(usage.timings, "cache_n")
    output = count("completion_tokens") or math.ceil(output_characters / _BYTES_PER_TOKEN)
    reasoning = count("completion_tokens_details", "reasoning_tokens") or math.ceil(output * usage.reasoning_share)
    return TokenCounts(prompt, min(prompt, cached) if type(cached) is int else 0, output, reasoning)


def estimate_prompt_tokens(chat: Json) -> int:
    """Estimates a chat's tokens from its bytes. An image counts as a fixed number, whatever its size."""
    size = len(dumps([chat["messages"], chat.get("tools")]))
    images = 0
    for message in chat["messages"]:
        for part in message["content"] if isinstance(message["content"], list) else ():
            if "image_url" in part:
                size -= len(part["image_url"]["url"])
                images += 1
    return math.ceil(size / _BYTES_PER_TOKEN) + images * _TOKENS_PER_IMAGE
