"""Decides what one upstream is sent for a reply, and whether it is asked again (rules M1, R3 and B2).

The server has one loop: it sends `body()`, and after a refusal or a cut thought it tells this class, and sends again.
"""

import contextlib
import re

from proxy.config.schema import Upstream
from proxy.failure import Failure
from proxy.jsonio import dumps
from proxy.rewrite.beliefs import Beliefs, Expectation
from proxy.rewrite.history import copy_reasoning_to
from proxy.rewrite.mends.table import LAST_STEP, Mend, apply_mends, mends_for_step
from proxy.rewrite.plan import Plan
from proxy.rewrite.switch import remove_opposite, switch_fields
from proxy.wire.body import Body, FieldPath
from proxy.wire.dialects import CHAT

_REFUSALS = (400, 422, 500)


class Asking:
    def __init__(self, plan: Plan, upstream: Upstream, beliefs: Beliefs) -> None:
        self._plan = plan
        self._upstream = upstream
        self._beliefs = beliefs
        self._refused_fields: list[FieldPath] = []
        self._added_fields: list[FieldPath] = []  # in the latest body
        self._first_refusal: Failure | None = None  # of those that named no added field
        self._refusal_words = ""
        self._step = 0
        self._mends: list[Mend] = []
        self.mends_made: list[str] = []  # in the latest body
        self.after_cut = False
        self.expectation = Expectation(beliefs, plan, upstream)

    def body(self) -> bytes:
        body = self._unmended_body()
        if self._mends:
            self.mends_made = apply_mends(body, self._mends)
        return body.encode()

    def after_refusal(self, refusal: Failure) -> None:
        """Returns if there is something else to try, and raises what the client gets if there is not."""
        if refusal.status not in _REFUSALS or refusal.is_full_context or refusal.is_about_output:
            raise refusal
        words = refusal.message + dumps(refusal.fields).decode()
        if self._give_up_named_fields(words):
            return
        if self.after_cut:  # the reply has started
            raise refusal
        self._first_refusal = self._first_refusal or refusal
        self._refusal_words += words
        if not (self._plan.dialect is CHAT and self._plan.rules.mend_requests and self._find_more_mends()):
            raise self._first_refusal

    def after_cut_thought(self) -> None:
        self.after_cut = True
        self.expectation = Expectation(self._beliefs, self._plan, self._upstream, after_cut=True)

    def _unmended_body(self) -> Body:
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
        return body

    def _give_up_named_fields(self, words: str) -> bool:
        named = [path for path in self._added_fields if any(re.search(rf"\b{key}\b", words) for key in path)]
        self._refused_fields += [path for path in named if len(path) == 1] or named
        if ("stream",) in self._refused_fields:  # these are valid only in a stream
            self._refused_fields.append(("stream_options", "include_usage"))
        return bool(named)

    def _find_more_mends(self) -> bool:
        """A step that changes nothing is skipped. The last is repeated only if a refusal has named something new."""
        for step in range(min(self._step + 1, LAST_STEP), LAST_STEP + 1):
            mends = mends_for_step(step, self._refusal_words)
            with contextlib.suppress(RecursionError, ValueError, Failure):
                if set(apply_mends(self._unmended_body(), mends)).difference(self.mends_made):
                    self._step, self._mends = step, mends
                    return True
        return False
