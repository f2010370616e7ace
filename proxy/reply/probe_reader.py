"""Reads the reply to a probe, up to where it shows how the model's replies begin."""

from proxy.failure import Failure
from proxy.request.plan import Plan
from proxy.text.chain import Chain, TextRules
from proxy.text.scanner import Scanner
from proxy.text.think import Opening
from proxy.wire.delta import Delta, Token
from proxy.wire.models import Finding


class ProbeReader:
    def __init__(self, plan: Plan) -> None:
        self._reader = plan.new_reader()
        self._chain = Chain(TextRules(plan.text.tags, plan.text.limit), Opening())
        self._closing_tags = Scanner(self._chain.parser.tags.closers)
        self._most_tokens: int = plan.body.get("max_tokens")
        self.tokens = 0  # events with text
        self.finding: Finding | None = None  # until it is decided

    def feed(self, data: bytes) -> None:
        found = next(filter(None, map(self._see, self._reader.feed(data))), None)
        self.finding = found or (self.end() if self._reader.done else None)

    def end(self) -> Finding:
        if found := next(filter(None, map(self._see, self._reader.end(body_complete=True))), None):
            return found
        if self._reader.failed_finish or not self.tokens:
            raise Failure(502, "The upstream sent no reply")
        return "none"

    def _see(self, delta: Token | Delta) -> Finding | None:
        pieces, finish = ([delta.piece], None) if isinstance(delta, Token) else (delta.pieces, delta.finish)
        self.tokens += bool(pieces)
        if any(piece.kind == "reasoning" for piece in pieces):
            return "split"
        kinds = {out.kind for piece in pieces for out in self._chain.feed(piece)}
        if kinds <= {"answer"} and any(self._closing_tags.feed(piece.text)[1] for piece in pieces):
            return "opened"
        if kinds - {"answer", "call"}:
            return "inline"
        if self.tokens >= self._most_tokens or (self.tokens and finish == "length"):
            return "unclear"
        return "none" if finish in ("stop", "tool_calls", "length") else None
