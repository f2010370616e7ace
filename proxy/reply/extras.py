"""Keeps the fields that come with a text, such as logprobs or a copy of the thought, from outliving that text."""

from bisect import bisect_left, bisect_right
from itertools import accumulate
from typing import Any

from proxy.jsonio import Json, dig, merged
from proxy.text.chain import Chain
from proxy.text.pieces import text_of
from proxy.wire.delta import NO_EXTRAS, NOTHING, Delta, Extras
from proxy.wire.dialects import REASONING_FIELDS
from proxy.wire.events import Text

_COPIES = frozenset({*REASONING_FIELDS, "reasoning_details", "thinking_blocks"})
_VENDOR_FIELDS = "provider_specific_fields"


class TokenData:
    """Sends logprobs and the like only with the very text that they came with. `ChoiceStream` has one, if any come."""

    def __init__(self, chain: Chain) -> None:
        self._chain = chain
        self._waiting = NO_EXTRAS  # the token data of the text that waits to show whether it is a thought
        self._waiting_characters = 0

    def attach(self, token_data: Extras, delta: Delta, texts: list[Text]) -> None:
        """Puts a delta's token data on `texts`, which came out of the filters for it, if they are its text unchanged.

        A response that is not streamed keeps the logprobs of its answer even if other text was removed.
        """
        received = text_of(delta.pieces)
        if self._chain.parser.is_waiting:
            self._waiting = self._waiting.followed_by(token_data)
            self._waiting_characters += len(received)
        sent = "".join([event.text for event in texts if event.kind != "call"])
        if texts and sent == received and not self._chain.holds_latest_text:
            texts[-1].token_data = token_data
        elif delta.whole and (answers := [event for event in texts if event.kind == "answer"]):
            answers[-1].token_data = _logprobs_of(answers[-1].text, token_data)

    def attach_waiting(self, released: Text) -> None:
        """Puts the token data that waited on `released`, which the filters gave up at the reply's end."""
        if 0 < len(released.text) == self._waiting_characters:  # all that waited went out unchanged
            released.token_data = self._waiting


def _logprobs_of(answer: str, token_data: Extras) -> Extras | None:
    """Returns a whole reply's logprobs, cut down to the tokens that spell its answer. None if it is not found."""
    logprobs = token_data.choice.get("logprobs")
    wanted = answer.encode(errors="replace")
    try:
        entries = dig(logprobs, "content")
        tokens = [bytes(list(entry["bytes"])) if entry.get("bytes") else entry["token"].encode() for entry in entries]
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
    start = b"".join(tokens).rfind(wanted)
    if start < 0:
        return None
    ends = list(accumulate(map(len, tokens)))
    kept = entries[bisect_right(ends, start) : bisect_left(ends, start + len(wanted)) + 1]
    return Extras(NOTHING, {"logprobs": merged(logprobs, {"content": kept})}, NOTHING)


def without_reasoning(extras: Extras) -> Extras:
    """Returns the fields without any copy of the reasoning, for a reply whose reasoning is withheld.

    Gateways repeat it in fields of their own, such as `reasoning_details` and `provider_specific_fields`.
    """
    return Extras(_cleaned(extras.event), _cleaned(extras.choice), _cleaned(extras.message))


def _cleaned(fields: Json) -> Json:
    kept = {key: value for key, value in fields.items() if key not in _COPIES}
    return kept | {_VENDOR_FIELDS: _cleaned_in_depth(kept[_VENDOR_FIELDS])} if _VENDOR_FIELDS in kept else kept


def _cleaned_in_depth(value: Any) -> Any:
    """Removes the copies at any depth, and each member that is then an empty object."""
    if isinstance(value, list):
        return list(map(_cleaned_in_depth, value))
    if not isinstance(value, dict):
        return value
    kept = {key: _cleaned_in_depth(inner) for key, inner in value.items() if key not in _COPIES}
    return {key: inner for key, inner in kept.items() if inner != {}}
