"""Learns from replies whether a model's chat template opens the think block (rules O1 to O5 in docs/thinking.md).

No request shows it: servers and models ignore switches, and some templates open a block only after a user's turn,
or only after a tool's. So the config gives a first belief for each situation, and replies correct it:

the reply had                              | opened | unsure | plain
-------------------------------------------+--------+--------+-------
evidence (text/evidence.py)                | opened | opened | opened
evidence, with thinking off                | unsure | unsure | unsure   a small model writes a stray tag now and then
split reasoning, and no evidence           | plain  | plain  | plain    for all of the model's situations
an ordinary end, and no sign of thinking   | unsure | plain* | plain    * unless the config starts it as opened

Only split reasoning lowers what `opened: always` says. All clients share the beliefs, so a request that shapes its own
reply teaches nothing.
"""

from collections import OrderedDict
from collections.abc import Collection
from functools import cached_property
from typing import Literal

import msgspec

from proxy.config.schema import Upstream
from proxy.jsonio import decoded, dumps
from proxy.observe.tally import Change, Situation
from proxy.request.asker import Ask
from proxy.request.plan import Plan
from proxy.text.think import Belief, Labeller, Opening
from proxy.wire.dialects import CHAT
from proxy.wire.models import Traits

Lesson = Literal["evidence", "split", "no_thought"]
_MOST_MODELS = 1024
_ROLES = ("system", "user", "assistant", "tool")
_TEMPLATE_FIELDS = frozenset({"chat_template", "add_generation_prompt"})
# With one of these, a reply may have no thought only because the request forbade it.
_SHAPING_FIELDS = frozenset(
    {"grammar", "json_schema", "logit_bias", "structured_outputs"}
    | _TEMPLATE_FIELDS
    | {f"guided_{kind}" for kind in ("json", "regex", "choice", "grammar")}
)
_DOUBTED: dict[Belief, Belief] = {"opened": "unsure", "unsure": "plain", "plain": "plain"}


class Learned(msgspec.Struct):
    """About one model on one upstream."""

    routed_name: str  # the name that routes match
    opens_blocks: bool = False
    splits_reasoning: bool = False
    reasoning_field: str | None = None  # in which it came, if it was split
    refuses_tools: bool = False
    beliefs: dict[Situation, Belief] = {}


class Beliefs:
    """The models that taught something, by upstream and served name. Those used least recently are forgotten."""

    def __init__(self) -> None:
        self.models: OrderedDict[tuple[str, str], Learned] = OrderedDict()

    def recall(self, key: tuple[str, str]) -> Learned | None:
        if key in self.models:
            self.models.move_to_end(key)
        return self.models.get(key)

    def keep_only(self, urls: Collection[str]) -> None:
        self.models = OrderedDict((key, learned) for key, learned in self.models.items() if key[0] in urls)

    def added_to(self, traits: Traits, upstream: Upstream) -> Traits:
        learned = self.recall((upstream.url, traits.name))
        if learned is None:
            return traits
        return msgspec.structs.replace(
            traits, reasoning_field=learned.reasoning_field, refuses_tools=learned.refuses_tools
        )

    def keep(self, key: tuple[str, str], learned: Learned) -> Learned:
        kept = self.models.setdefault(key, learned)
        if len(self.models) > _MOST_MODELS:
            self.models.popitem(last=False)
        return kept


class Expectation:
    """What is believed about the reply to one upstream request, and what is learned from it."""

    def __init__(self, beliefs: Beliefs, plan: Plan, upstream: Upstream, ask: Ask) -> None:
        self._beliefs = beliefs
        self._plan = plan
        self._ask = ask
        self._tag_is_in_request: dict[str, bool] = {}
        self._key = (upstream.url, upstream.name_for(plan.model))
        self._configured = plan.rules.think.opened if plan.rules.think else False
        self.is_fixed = plan.dialect is not CHAT or self._configured is False or upstream.splits_reasoning
        self.learned = beliefs.recall(self._key) or Learned(plan.model)
        if ask.tools_were_refused:
            self.learned = beliefs.keep(self._key, self.learned)
            self.learned.refuses_tools = True
        self.belief = self._believe(self.learned)

    @property
    def may_promote(self) -> bool:
        """Whether text that was reasoning only by belief may turn out to be the answer (rule O6)."""
        return not self.is_fixed and self._configured != "always"

    def opening(self, choice: int) -> Opening:
        plan, text, belief = self._plan, self._plan.text, self.belief
        if plan.dialect is not CHAT:
            return Opening("opened" if plan.prompt_opens_block(choice) else "plain")
        waiting_is_free = (bool(self._ask.faults) or not plan.writing.stream) and not text.stops
        if belief == "plain" and waiting_is_free and not (self.is_fixed or self.learned.splits_reasoning):
            belief = "unsure"
        if belief == "unsure" and plan.reasoning_format == "none" and not (text.starts or text.stops or text.tools):
            belief = "plain"  # all is sent as content, whatever it turns out to be
        thought_is_due = belief == "unsure" and self._is_known_to_open and (self._ask.follows_cut or self._should_think)
        return Opening(
            belief,
            thought_is_due,
            self._may_be_echo,
            lambda: self._situation.switch == "off",
            self._may_start_with_closing_tag,
        )

    def _may_start_with_closing_tag(self) -> bool:
        """Not where the client has shaped the reply's beginning, since it may need the tag."""
        return not (
            self.is_fixed or self._plan.body.has_any(_TEMPLATE_FIELDS) or self._situation.last_role == "assistant"
        )

    def learn_from(self, labeller: Labeller, ended_normally: bool) -> Change | None:
        plan = self._plan
        if self._ask.faults or self._ask.is_constrained:  # the proxy has shaped this reply
            return None
        if labeller.saw_split_reasoning and not labeller.watch.evidence:
            asked_for_it = plan.body.get("reasoning_format") in ("auto", "deepseek")
            return None if asked_for_it else self._learn("split")
        if plan.wants_raw_reasoning and plan.rules.reasoning_format != "none":  # the server may split for others
            return None
        if labeller.watch.evidence:
            return None if self._client_opened_the_block else self._learn("evidence")
        is_shaped = plan.text.json_answer or plan.text.stops or plan.body.has_any(_SHAPING_FIELDS)
        return self._learn("no_thought") if ended_normally and not (labeller.watch.saw_tag or is_shaped) else None

    @property
    def _client_opened_the_block(self) -> bool:
        if self._plan.body.has_any(_TEMPLATE_FIELDS):
            return True
        if self._situation.last_role != "assistant":
            return False
        last = self._plan.body.objects("messages")[-1]
        has_thought = bool(decoded(last.get("reasoning_content")))  # which a template writes after an opening tag
        return has_thought or any(_holds(last, opener) for opener, _ in self._plan.text.tags)

    def note_reasoning_field(self, name: str) -> None:
        self.learned = self._beliefs.keep(self._key, self.learned)
        self.learned.reasoning_field = name

    def _learn(self, lesson: Lesson) -> Change | None:
        # Under `reasoning_format: none`, a server that otherwise splits reasoning is asked not to.
        is_exception = self.learned.splits_reasoning and self._plan.reasoning_format == "none"
        if self.is_fixed or is_exception:
            return None
        learned = self._beliefs.recall(self._key) or self.learned  # another reply may have taught it meanwhile
        was = self._believe(learned)
        if lesson == "split":
            learned.splits_reasoning, learned.opens_blocks = True, False
            learned.beliefs.clear()
        elif lesson == "evidence" and self._situation.switch == "off":
            if learned.splits_reasoning:
                return None
            learned.beliefs[self._situation] = "unsure"
        elif lesson == "evidence":
            learned.splits_reasoning, learned.opens_blocks = False, True
            learned.beliefs[self._situation] = "opened"
        elif was == "plain":
            return None
        else:
            learned.beliefs[self._situation] = _DOUBTED[was]
        self._beliefs.keep(self._key, learned)
        now = self._believe(learned)
        return None if now == was else Change(None if lesson == "split" else self._situation, was, now)

    def _believe(self, learned: Learned) -> Belief:
        """It reads the messages only for a model that may open blocks."""
        may_open = learned.opens_blocks or self._configured != "auto"
        if self.is_fixed or learned.splits_reasoning or not (may_open or learned.beliefs):
            return "plain"
        switch, last_role = self._situation
        is_on = self._configured == "always" or (self._configured is True and switch != "off")
        starts_opened = is_on and last_role != "assistant"
        belief = learned.beliefs.get(self._situation, "opened" if starts_opened else "unsure" if may_open else "plain")
        if starts_opened and self._configured == "always":
            return "opened"
        return "unsure" if starts_opened and belief == "plain" else belief

    @property
    def _is_known_to_open(self) -> bool:
        return self.learned.opens_blocks or (self._configured in (True, "always") and not self.is_fixed)

    @property
    def _should_think(self) -> bool:
        return self._situation.switch != "off" and self._situation.last_role != "assistant"

    @cached_property
    def _situation(self) -> Situation:
        messages = self._plan.body.objects("messages")
        roles = [decoded(message.get("role")) for message in messages]
        last_user = max((at for at, role in enumerate(roles) if role == "user"), default=None)
        instructions = (m for at, m in enumerate(messages) if at == last_user or roles[at] in ("system", "developer"))
        has_no_budget = self._plan.body.at(("chat_template_kwargs", "thinking_budget")) == 0  # Seed-OSS's switch
        is_switched_off = self._ask.thinking_is_off or self._plan.switch is False or has_no_budget
        is_off = is_switched_off or any(_holds(message, "/no_think") for message in instructions)
        last_role = "user" if self._ask.faults else roles[-1] if roles and roles[-1] in _ROLES else "other"
        return Situation("off" if is_off else "on" if self._plan.switch else "unsaid", last_role)

    def _may_be_echo(self, tag: str) -> bool:
        if self._is_known_to_open:
            return False
        if tag not in self._tag_is_in_request:
            others = (one for one in self._plan.body.objects("messages") if decoded(one.get("role")) != "assistant")
            self._tag_is_in_request[tag] = any(_holds(message, tag) for message in others)
        return self._tag_is_in_request[tag]


def _holds(message: dict[str, object], text: str) -> bool:
    """The content is encoded anew, since a client may have spelled any character as an escape."""
    return dumps(text)[1:-1] in dumps(decoded(message.get("content")))
