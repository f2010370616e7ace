"""Reads the reply to a probe, up to where it shows how the model's replies begin.

    The reply                                   Finding
    ------------------------------------------  -------
    Has reasoning in a field of its own         split
    `<think>plan`                               inline
    `plan</think>`                              opened
    `Paris`, and the model ends it              none
    `So the user`, and the limit ends it        unclear

Only a reply that the model has ended shows that it has no tag.
"""

from proxy.failure import Failure
from proxy.jsonio import decoded
from proxy.request.build import UpstreamRequest
from proxy.request.plan import Plan
from proxy.text.chain import Chain, TextRules
from proxy.text.scanner import Scanner
from proxy.text.think import Opening
from proxy.wire.delta import Delta, Token
from proxy.wire.events import reported_tokens
from proxy.wire.models import Finding


class ProbeReader:
    """Takes a probe's bytes until it has a `finding`. `server/probe_exchange.py` feeds it."""

    def __init__(self, plan: Plan, request: UpstreamRequest) -> None:
        self._reader = request.new_reader(plan)
        self._chain = Chain(TextRules(plan.text.tags, plan.text.limit), Opening())
        self._closing_tags = Scanner(self._chain.parser.tags.closers)
        self._most_tokens: int = plan.body.get("max_tokens")
        self.tokens = 0  # events with text
        self.finish: str | None = None  # the usage may still come, and show that the limit was reached
        self.finding: Finding | None = None  # until it is decided

    def feed(self, data: bytes) -> None:
        """Reads the next bytes, and sets `finding` if they decide it."""
        found = next(filter(None, map(self._see, self._reader.feed(data))), None)
        self.finding = found or (self.end() if self._reader.done else None)

    def end(self) -> Finding:
        """Returns the finding once no more bytes will come. Raises Failure if the reply has failed."""
        if found := next(filter(None, map(self._see, self._reader.end(body_complete=True))), None):
            return found
        if self._reader.failed_finish or not self.tokens:
            raise Failure(502, "The upstream sent no reply")
        if not (self.finish or self._reader.done):
            raise Failure.broken_off()
        reported = reported_tokens(self._reader.usage, decoded(self._reader.timings)).output or 0
        is_cut = self.finish in ("length", "content_filter") or reported >= self._most_tokens
        return "unclear" if is_cut else "none"

    def _see(self, delta: Token | Delta) -> Finding | None:
        """Returns the finding that this delta decides, if it does."""
        pieces = [delta.piece] if isinstance(delta, Token) else delta.pieces
        if isinstance(delta, Delta):
            self.finish = delta.finish or self.finish
        if pieces:
            self.tokens += 1
        if any(piece.kind == "reasoning" for piece in pieces):
            return "split"
        kinds = {out.kind for piece in pieces for out in self._chain.feed(piece)}
        if kinds <= {"answer"} and any(self._closing_tags.feed(piece.text)[1] for piece in pieces):
            return "opened"
        if kinds - {"answer", "call"}:
            return "inline"
        return "unclear" if self.tokens >= self._most_tokens else None
