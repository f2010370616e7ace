"""Has a model do one task as an agent would: it streams a chat reply, runs the calls, and sends their results."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import aiohttp

from proxy.commands.agent.tasks import SYSTEM_PROMPT, Task, shows_call
from proxy.commands.agent.tools import Workspace, declarations, run_call
from proxy.config.schema import DEFAULT_TAGS
from proxy.failure import Failure
from proxy.jsonio import Json, decoded, dumps, new_id
from proxy.text.tags import Tags
from proxy.upstream.transport import refusal
from proxy.wire.delta import Delta, Token
from proxy.wire.dialects import CHAT, CHAT_PATH, tool_call
from proxy.wire.events import ReportedTokens, reported_tokens
from proxy.wire.reader import Reader
from proxy.wire.sse import Framer

MOST_TURNS = 8
_MOST_REPEATS = 3  # of one call with one result
_MOST_CHARACTERS_IN_A_TOKEN = 16  # by which a reply is ended where the server ignores `max_tokens`
_MOST_EVENT_BYTES = 2**24
_JSON = {"Content-Type": "application/json"}

FaultKind = Literal["refused", "full_context", "cut", "loop", "thought_as_text", "call_as_text", "no_call", "wrong"]


class Fault(NamedTuple):
    kind: FaultKind
    reason: str


@dataclass
class Turn:
    """One reply."""

    reasoning: str = ""
    content: str = ""
    calls: dict[Any, Json] = field(default_factory=dict)  # by index
    finish: str | None = None
    tokens: ReportedTokens = field(default_factory=ReportedTokens)
    timings: Any = None

    def add(self, delta: Token | Delta) -> int:
        """Returns the number of characters that it brought."""
        pieces = [delta.piece] if isinstance(delta, Token) else delta.pieces
        for piece in pieces:
            if piece.call:
                call = self.calls.setdefault(piece.call.index, tool_call(piece.call.id or new_id("call_"), "", ""))
                call["function"]["name"] += piece.call.name
                call["function"]["arguments"] += piece.call.arguments
            elif piece.kind == "reasoning":
                self.reasoning += piece.text
            else:
                self.content += piece.text
        if isinstance(delta, Delta) and delta.finish:
            self.finish = delta.finish
        return sum(len(piece.call.name + piece.call.arguments if piece.call else piece.text) for piece in pieces)

    def message(self) -> Json:
        optional = {"reasoning_content": self.reasoning, "tool_calls": list(self.calls.values())}
        return {"role": "assistant", "content": self.content} | {key: value for key, value in optional.items() if value}


@dataclass
class Result:
    """It fills as the task goes on, so that an interrupted one still has its transcript."""

    task: Task
    transcript: list[Json] = field(default_factory=list)  # chat messages
    turns: list[Turn] = field(default_factory=list)
    is_over: bool = False
    fault: Fault | None = None

    @property
    def is_done(self) -> bool:
        return self.is_over and not self.fault

    def as_json(self) -> Json:
        return {
            "name": self.task.name,
            "done": self.is_done if self.is_over else None,
            "fault": self.fault and self.fault.kind,
            "reason": self.fault and self.fault.reason,
            "turns": len(self.turns),
            "transcript": self.transcript,
        }


@dataclass
class Agent:
    session: aiohttp.ClientSession  # with the address of a chat server as its base
    fields: Json  # of every request; at least `model` and `max_tokens`
    tags: Tags = DEFAULT_TAGS

    async def do(self, result: Result) -> None:
        """Raises Failure if the server fails in a way that says nothing about the model."""
        try:
            result.fault = await self._work(result)
        except Failure as failure:
            if failure.is_full_context:
                result.fault = Fault("full_context", "the context was full")
            elif failure.status in (400, 422) or failure.is_about_output:
                result.fault = Fault("refused", f"the server refused: {failure.message[:200]}")
            else:
                raise
        result.is_over = True

    async def _work(self, result: Result) -> Fault | None:
        workspace = result.task.new_workspace()
        seen = Counter[tuple[str, ...]]()
        messages = result.transcript
        messages += [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": result.task.prompt}]
        for _ in range(MOST_TURNS):
            turn = await self._ask(messages)
            result.turns.append(turn)
            messages.append(turn.message())
            if turn.finish == "length":
                return Fault("cut", f"a reply did not end within {self.fields['max_tokens']} tokens")
            if not turn.calls:
                return self._judge(result, workspace, turn.content)
            for call in turn.calls.values():
                name = call["function"]["name"]
                arguments = call["function"]["arguments"]
                output = run_call(workspace, name, arguments)
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": output})
                seen[name, arguments, output] += 1
                if seen[name, arguments, output] == _MOST_REPEATS:
                    return Fault("loop", f"it made the same call to {name[:40]} {_MOST_REPEATS} times")
        return Fault("loop", f"it gave no answer within {MOST_TURNS} turns")

    def _judge(self, result: Result, workspace: Workspace, answer: str) -> Fault | None:
        if any(tag in answer for pair in self.tags for tag in pair):
            return Fault("thought_as_text", "a thought or its tag shows in the answer")
        if shows_call(answer):
            return Fault("call_as_text", "a call shows as text in the answer")
        if not (reason := result.task.fault_in_outcome(workspace, answer)):
            return None
        if result.task.needs_tools and not result.turns[0].calls:
            return Fault("no_call", f"it called no tool, and {reason}")
        return Fault("wrong", reason)

    async def _ask(self, messages: list[Json]) -> Turn:
        body = {"messages": messages, "tools": declarations(), "stream": True}
        body |= {"stream_options": {"include_usage": True}, **self.fields}
        try:
            async with self.session.post(CHAT_PATH, data=dumps(body), headers=_JSON) as response:
                if response.status != 200:
                    raise await refusal(response)
                return await self._read(response)
        except aiohttp.ClientError:
            raise Failure.broken_off() from None

    async def _read(self, response: aiohttp.ClientResponse) -> Turn:
        turn = Turn()
        reader = Reader(CHAT, Framer(_MOST_EVENT_BYTES))
        characters_left = self.fields["max_tokens"] * _MOST_CHARACTERS_IN_A_TOKEN
        async for data in response.content.iter_any():
            characters_left -= sum(map(turn.add, reader.feed(data)))
            if characters_left < 0:
                turn.finish = "length"
                break
        if not turn.finish:
            raise Failure.broken_off()
        turn.timings = decoded(reader.timings)
        turn.tokens = reported_tokens(reader.usage, turn.timings)
        return turn
