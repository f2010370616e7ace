"""Takes the keys out of a recording before it is written, so that the file can be passed on."""

import re
from collections import defaultdict
from collections.abc import Collection
from itertools import product
from typing import Any

import msgspec

from proxy.recording.format import Recording
from proxy.upstream.masking import KeyMask, key_mask

_STRING_FIELD = re.compile(r'"(\w++)"\s*:\s*"((?:[^"\\]++|\\.)*+)"')
_CHOICE = re.compile(r'"index"\s*:\s*(\d+)')


def without_keys(recording: Recording, keys: Collection[str]) -> Any:
    """Gives the recording as plain data with the keys masked, or None if a key cannot be masked.

    That is so where the model wrote one over several events, as in `"content": "sk-1234"`, `"content": "5678"`.
    The recording's own replies may be changed on the way.
    """
    masks = list(map(key_mask, keys))
    exchanges = [exchange for attempt in recording.attempts for exchange in attempt.exchanges]
    if any(_spreads_key(exchange.reply, mask) for exchange, mask in product(exchanges, masks)):
        return None
    for exchange, mask in product(exchanges, masks):
        exchange.reply = mask.in_error_events(exchange.reply)
    return _masked(msgspec.to_builtins(recording), masks)


def _masked(value: Any, masks: list[KeyMask]) -> Any:
    """Copies plain data, with the keys masked in every string value."""
    if isinstance(value, dict):
        return {name: _masked(member, masks) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(item, masks) for item in value]
    if isinstance(value, str):
        for mask in masks:
            value = mask.in_any_text(value)
    return value


def _spreads_key(reply: str, mask: KeyMask) -> bool:
    """Whether the values of one field, joined as a client would join them, spell a key that no single one has."""
    by_field = defaultdict(list)
    for line in mask.in_any_text(reply).split("\n"):
        choice = _CHOICE.search(line)
        for field, text in _STRING_FIELD.findall(line):
            by_field[field, choice[1] if choice else ""].append(text)
            by_field[field, "all"].append(text)  # some servers count their tokens in the index
    return any(mask.in_any_text(text) != text for text in map("".join, by_field.values()))
