"""One choice of a reply: the upstream's deltas go through the text filters, and come out as the client's."""

from proxy.plan import Plan
from proxy.text.chain import Chain
from proxy.text.pieces import Held, Kind, Piece, some
from proxy.wire.apis import CHAT
from proxy.wire.delta import Delta
from proxy.wire.tally import Tally
from proxy.wire.tool_calls import CallNumbering, new_id

FAILED = ("cancel", "error")
_FINISHES = ("stop", "length", "tool_calls", "content_filter")

# For each reasoning format: the kinds of text that go in the reasoning fields, and those that go in the content.
_RAW: tuple[Kind, ...] = ("reasoning", "markup", "close", "answer")
_FIELDS: dict[str, tuple[tuple[Kind, ...], tuple[Kind, ...]]] = {
    "auto": (("reasoning",), ("answer",)),
    "deepseek": (("reasoning",), ("answer",)),
    "drop": ((), ("answer",)),
    "none": ((), _RAW),
    "deepseek-legacy": (("reasoning",), _RAW),
}


class Choice:
    def __init__(self, plan: Plan, index: int, opened: bool, tally: Tally) -> None:
        self._plan = plan
        self._index = index
        self._tally = tally
        self._transcripts = tally.transcripts if index == 0 else None
        self.chain = Chain(plan.text, opened=opened)
        self._as_reasoning, self._as_content = _FIELDS[plan.reasoning_format]
        self._calls = CallNumbering()
        self._needs_role = plan.api is CHAT
        self._needs_id = plan.rules.reasoning_id
        may_promote = plan.rules.promote_reasoning and "reasoning" not in self._as_content and not plan.text.stops
        self._thought = Held() if may_promote else None  # kept until it is clear that there is an answer
        self._recovered = False
        self._last = Delta(index)
        self.finish: str | None = None  # the upstream's; it is passed on only when the reply ends

    @property
    def stop_string(self) -> str | None:
        return self.chain.cutter.match if self.chain.cutter else None

    def feed(self, delta: Delta, *, whole: bool = False) -> list[Delta]:
        if delta.finish in FAILED or self.finish not in (*FAILED, "length", "content_filter"):
            self.finish = delta.finish or self.finish  # of several, one that says it was cut short stands
        if self.stop_string:
            return []
        if delta.finish or not self.finish:
            self._last = delta
        incoming = some("reasoning", delta.reasoning) + some("answer", delta.content)
        incoming += [Piece("call", "", call) for call in delta.calls]
        pieces = [out for piece in incoming for out in self.filter(piece)]
        if whole and delta.finish and delta.finish not in FAILED:
            pieces += self.note(self.chain.flush())
        out = self.render(pieces, delta)
        if out and delta.aligned and _text(out) == _text([delta]) and not self.chain.lags:
            out[-1].aligned = delta.aligned
        progress = "prompt_progress" in delta.top
        if self._needs_role or (not incoming and (progress or any(delta.message.values()))):
            out.insert(0, self._blank(delta, role=self._needs_role or progress))
            self._needs_role = False
        if out and delta.message:
            out[0].message = delta.message | out[0].message
        return out

    def filter(self, piece: Piece) -> list[Piece]:
        self._tally.received = True
        return self.note(self.chain.feed(piece))

    def render(self, pieces: list[Piece], source: Delta) -> list[Delta]:
        """Deltas that each carry one thing, with the unknown fields of `source`."""
        out: list[Delta] = []
        for piece in pieces:
            if piece.call is not None and (call := self._calls.repair(piece.call, recovered=bool(piece.text))):
                out.append(self._blank(source))
                out[-1].calls = [call]
            if piece.kind in self._as_reasoning and self._plan.rules.reasoning_fields:
                if not (out and out[-1].reasoning):
                    out.append(self._blank(source))
                out[-1].reasoning += piece.text
                if self._needs_id:
                    out[-1].message, self._needs_id = {"cot_id": new_id("cot_")}, False
            if piece.kind in self._as_content and piece.text:
                if not (out and out[-1].content):
                    out.append(self._blank(source))
                out[-1].content += piece.text
        return out

    def is_steady(self, kind: Kind) -> bool:
        """Whether all further text of this kind is rendered alike."""
        return not (self._needs_id and kind in self._as_reasoning)

    def end(self, *, complete: bool) -> list[Delta]:
        """What is still held, and then the finish."""
        out = [self._blank(self._last, role=True)] if self._needs_role else []
        pieces = self.note(self.chain.flush(complete))
        out += self.render(pieces, self._last)
        finish = self.finish if self.finish in _FINISHES and not self.stop_string else "stop"
        if self._calls and (finish == "stop" or self._recovered):
            finish = "tool_calls"
        if complete and finish == "stop" and self._thought:
            promoted = some("answer", self._thought.take_text())
            if self._transcripts:
                self._transcripts.note_sent(promoted, self._as_content)
            out += self.render(promoted, self._last)
        out.append(self._blank(self._last))
        out[-1].finish = self._tally.finish = finish if complete else "error"
        out[-1].stop_string = self.stop_string
        self._tally.unopened_tag = self._tally.unopened_tag or self.chain.labeller.unopened_tag
        if self.chain.gate and self._tally.start_matched is not False:
            self._tally.start_matched = self.chain.gate.matched
        return out

    def _blank(self, source: Delta, *, role: bool = False) -> Delta:
        return Delta(self._index, role, top=source.top, choice=source.choice)

    def note(self, pieces: list[Piece]) -> list[Piece]:
        """Takes account of what came out of the filters."""
        tally = self._tally
        for piece in pieces:
            tally.characters[piece.kind] += len(piece.text)
            if piece.kind == "call":
                tally.calls += 1
                if piece.text:
                    tally.recovered_calls += 1
                    self._recovered = True
            if self._thought:
                if piece.kind == "reasoning":
                    self._thought.add("reasoning", piece.text)
                if piece.kind == "answer" or self._thought.size > self._plan.text.limit:
                    self._thought = None
        if self._transcripts:
            self._transcripts.note_received(pieces)
            self._transcripts.note_sent(pieces, self._as_reasoning + self._as_content)
        return pieces


def _text(deltas: list[Delta]) -> str:
    return "".join([delta.reasoning + delta.content for delta in deltas])
