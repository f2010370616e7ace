"""Logprobs and the like go out only with the very text that they came with (rule W6 in docs/behaviour.md)."""

from proxy.text.chain import Chain
from proxy.wire.delta import NO_EXTRAS, Delta, Extras
from proxy.wire.events import Text


class TokenData:
    """For the text that goes through one chain of filters."""

    def __init__(self, chain: Chain) -> None:
        self._chain = chain
        self._waiting = NO_EXTRAS  # the token data of the text that waits under rule O3
        self._waiting_characters = 0

    def attach(self, token_data: Extras, delta: Delta, texts: list[Text]) -> None:
        """`texts` are what came out of the filters when `delta` went in."""
        received = "".join([piece.text for piece in delta.pieces])
        if self._chain.labeller.is_waiting:
            self._waiting = self._waiting.followed_by(token_data)
            self._waiting_characters += len(received)
        sent = "".join([event.text for event in texts if event.kind != "call"])
        if texts and sent == received and not self._chain.holds_latest_text:
            texts[-1].token_data = token_data

    def attach_waiting(self, released: Text) -> None:
        """`released` is what the filters gave up at the reply's end."""
        if 0 < len(released.text) == self._waiting_characters:  # all that waited went out unchanged
            released.token_data = self._waiting
