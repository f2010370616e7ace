"""Decides what one upstream is sent for a reply, and whether it is asked again (rules R3 and B2).

The server has one loop: it sends `body()`, and after a refusal or a cut thought it tells this class, and sends again.
"""

import re

from proxy.config.schema import Upstream
from proxy.failure import Failure
from proxy.jsonio import dumps
from proxy.rewrite.beliefs import Beliefs, Expectation
from proxy.rewrite.history import copy_reasoning_to
from proxy.rewrite.plan import Plan
from proxy.rewrite.switch import remove_opposite, switch_fields
from proxy.wire.body import FieldPath

_REFUSALS = (400, 422, 500)


class Asking:
    def __init__(self, plan: Plan, upstream: Upstream, beliefs: Beliefs) -> None:
        self._plan = plan
        self._upstream = upstream
        self._beliefs = beliefs
        self._refused_fields: set[FieldPath] = set()
        self._added_fields: list[FieldPath] = []  # in the latest body
        self.after_cut = False
        self.expectation = Expectation(beliefs, plan, upstream)

    def body(self) -> bytes:
        plan, body = self._plan, self._plan.body.copy()
        if (name := self._upstream.name_for(plan.model)) != plan.model:
            body.set("model", name)
        if plan.restores_history and self.expectation.learned.reasoning_field == "reasoning":
            copy_reasoning_to(body, "reasoning")
        switch, wanted = False if self.after_cut else plan.switch, plan.optional_fields
        if switch is not None:
            remove_opposite(body, switch)
            wanted = wanted | switch_fields(switch)
        self._added_fields = [
            path
            for path, value in wanted.items()
            if not (path in self._refused_fields or plan.removes(path) or body.has_at(path, value))
        ]
        for path in self._added_fields:
            body.set_at(path, wanted[path])
        return body.encode()

    def after_refusal(self, refusal: Failure) -> None:
        """Returns if there is something else to try, and raises what the client gets if there is not."""
        words = refusal.message + dumps(refusal.fields).decode()
        named = [path for path in self._added_fields if any(_names(words, key) for key in path)]
        if refusal.status not in _REFUSALS or refusal.is_full_context or not named:
            raise refusal
        self._refused_fields.update([path for path in named if len(path) == 1] or named)
        if ("stream",) in self._refused_fields:  # these are valid only in a stream
            self._refused_fields.add(("stream_options", "include_usage"))

    def after_cut_thought(self) -> None:
        self.after_cut = True
        self.expectation = Expectation(self._beliefs, self._plan, self._upstream, after_cut=True)


def _names(words: str, field: str) -> bool:
    return re.search(rf"\b{field}\b", words) is not None
