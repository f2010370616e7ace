"""What the tasks' results say about a model and its server. None stands for what is not known."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from proxy.agents import TERMINAL_AGENTS
from proxy.agents.base import Agent
from proxy.agents.warnings import how_to_raise_context
from proxy.commands.agent.loop import FaultKind, Result
from proxy.commands.agent.tasks import TASKS
from proxy.jsonio import dig
from proxy.wire.models import Capabilities

TASKS_TO_BE_FIT = math.ceil(len(TASKS) * 3 / 4)
_CACHED_SHARE_FOR_A_HIT = 0.9  # of the first turn's prompt, whose end a template may write anew
_SLOW_SECONDS = 60

_ADVICE_FOR_HIDDEN_TOOLS = (
    "The chat template hides tools or earlier calls. Unless `tools_as_text` is `never`, they went as text."
)
_ADVICE_FOR_FAULT: dict[FaultKind, str] = {
    "refused": "The server refused requests. Its words above say what to change in how it is started.",
    "cut": "Replies hit the output limit. If they were thoughts, set `reasoning_budget: 1000` or `reasoning: off`.",
    "thought_as_text": "Thoughts reach the answer. Unless `reasoning_format` puts them there, run `check --probe`.",
    "call_as_text": "Calls were left as text. `--json` shows them, and docs/troubleshooting.md gives the causes.",
}


@dataclass
class Findings:
    model: Capabilities | None = None
    results: list[Result] = field(default_factory=list)
    stopped: str | None = None  # why not all tasks were run

    @property
    def done(self) -> int:
        return sum(result.is_done for result in self.results)

    @property
    def failed(self) -> list[Result]:
        return [result for result in self.results if result.fault]

    @property
    def context(self) -> int | None:
        return self.model.context if self.model else None

    @property
    def does_the_tasks(self) -> bool | None:
        if self.done >= TASKS_TO_BE_FIT:
            return True
        return False if len(self.failed) > len(TASKS) - TASKS_TO_BE_FIT else None

    def has_context_for(self, agent: Agent) -> bool | None:
        return None if self.context is None else self.context >= agent.context

    @property
    def lacks_context_for(self) -> list[str]:
        return [agent.title for agent in TERMINAL_AGENTS if self.has_context_for(agent) is False]

    @property
    def is_fit(self) -> bool | None:
        return False if len(self.lacks_context_for) == len(TERMINAL_AGENTS) else self.does_the_tasks

    def tokens_a_second(self, stage: Literal["prompt", "predicted"]) -> float | None:
        """From llama-server's `timings`, over all turns."""
        timings = [turn.timings for result in self.results for turn in result.turns]
        pairs = [(_count(dig(one, f"{stage}_n")), _count(dig(one, f"{stage}_ms"))) for one in timings]
        known = [(tokens, milliseconds) for tokens, milliseconds in pairs if tokens and milliseconds]
        return 1000 * sum(pair[0] for pair in known) / sum(pair[1] for pair in known) if known else None

    def first_prompt_seconds(self, agent: Agent) -> float | None:
        return (speed := self.tokens_a_second("prompt")) and agent.first_prompt / speed

    @property
    def hits_cache(self) -> bool | None:
        """Whether in most tasks the second turn found the first one's prompt in the server's cache."""
        pairs = [(one.turns[0].tokens.prompt, one.turns[1].tokens.cached) for one in self.results if one.turns[1:]]
        hits = [cached >= first * _CACHED_SHARE_FOR_A_HIT for first, cached in pairs if first and cached is not None]
        return sum(hits) * 2 > len(hits) if hits else None

    @property
    def _server_is_to_blame(self) -> bool:
        refused = [one for one in self.failed if one.fault and one.fault.kind in ("refused", "full_context")]
        return self.does_the_tasks is False and len(refused) * 2 > len(self.failed)

    def verdict(self) -> str:
        if self.is_fit is None or not self.model:
            return "No verdict: too few tasks were run."
        name = self.model.name
        score = f"it did {self.done} of {len(TASKS)} tasks"
        if self.does_the_tasks is None:
            return f"{name} is not fit for agent work as it is served: its context is too small for every agent."
        if self._server_is_to_blame:
            return f"{name} is not fit for agent work as it is served: {score}, and the server refused most others."
        if self.does_the_tasks is False:
            too_small = ", and its context is too small" if len(self.lacks_context_for) == len(TERMINAL_AGENTS) else ""
            return f"{name} is not fit for agent work: {score}, where {TASKS_TO_BE_FIT} are needed{too_small}."
        if not self.is_fit:
            return f"{name} is not fit for agent work as it is served: {score}, but its context is too small."
        if self.context is None:
            return f"{name} is fit for agent work, if its context is large enough: {score}."
        but = f", but its context is too small for {' and '.join(self.lacks_context_for)}"
        return f"{name} is fit for agent work: {score}{but if self.lacks_context_for else ''}."

    def advice(self) -> Iterator[str]:
        if not self.model:
            return
        kinds = {result.fault.kind for result in self.results if result.fault}
        if self.lacks_context_for or "full_context" in kinds:
            yield f"The context is too small. {how_to_raise_context(self.model)}"
        if self.context is None:
            yield "The server reports no context size. Look it up, and state it under `upstreams.NAME.models`."
        if self.model.hides_tools and self.does_the_tasks is False:
            yield _ADVICE_FOR_HIDDEN_TOOLS
        yield from (advice for kind, advice in _ADVICE_FOR_FAULT.items() if kind in kinds)
        if self.does_the_tasks is False and not self._server_is_to_blame:
            yield "Try a larger model, or one that was trained to call tools."
        if self.hits_cache is False:
            yield "Each turn's prompt is read from its start. Switch on the server's prompt cache."
        if any((self.first_prompt_seconds(agent) or 0) > _SLOW_SECONDS for agent in TERMINAL_AGENTS):
            yield "An agent's first reply will take minutes. `only_tools` can halve that: see docs/prompts.md."


def _count(value: Any) -> float | None:
    return value if type(value) in (int, float) and 0 <= value < 1e15 else None
