"""Makes each request to one upstream, and keeps what that upstream's refusals have changed in it."""

import contextlib
import re

from msgspec import Struct

from proxy.failure import Failure
from proxy.jsonio import dumps
from proxy.request.fit import TIMINGS, USAGE, fit
from proxy.request.further_try import Fault, constrained, tools_to_force, with_faults
from proxy.request.mends.table import LAST_STEP, REFUSED_FIELDS, Mend, mended, mends_for_step
from proxy.request.plan import Plan
from proxy.request.text_tools import with_tools_as_text
from proxy.wire.body import Body, FieldPath
from proxy.wire.dialects import CHAT
from proxy.wire.models import Traits
from proxy.wordings import means

_REFUSALS = (400, 422, 500)
_OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens")


class Ask(Struct):
    """One request to the upstream."""

    _body: Body | None
    mends: list[str]  # the names of those that changed it
    hides_timings: bool  # only the proxy asked for them
    hides_usage_chunk: bool  # likewise
    follows_cut: bool  # a thought was cut
    switch: bool | None  # thinking on, off or unsaid
    tools_are_text: bool
    tools_were_refused: bool
    is_constrained: bool  # the reply can only be one call, as JSON
    faults: tuple[Fault, ...]  # of the turns before, if this is a further try

    def encoded_body(self) -> bytes:
        assert self._body
        return self._body.encode()

    def take_body(self) -> bytes:
        """Only once, so that an edited body is freed while the reply streams."""
        data, self._body = self.encoded_body(), None
        return data


class Asker(Struct):
    _plan: Plan
    _traits: Traits
    _follows_cut: bool = False  # this and the next four are about the latest request
    _faults: tuple[Fault, ...] = ()
    _added_fields: list[FieldPath] = []
    _mends_made: list[str] = []
    _was_constrained: bool = False
    _refused_fields: list[FieldPath] = []
    _tools_were_refused: bool = False
    _schema_was_refused: bool = False
    _first_refusal: Failure | None = None  # of those that only a mend could answer
    _refusal_words: str = ""
    _lowered_limits: dict[str, int | None] = {}  # None leaves a limit out
    _step: int = 0
    _mends: list[Mend] = []

    def ask(self, *, follows_cut: bool, faults: tuple[Fault, ...]) -> Ask:
        self._follows_cut, self._faults = follows_cut, faults
        body, self._mends_made = mended(self._unmended_body(), self._mends)
        forced = tools_to_force(self._plan, faults, tools_are_text=self._tools_are_text)
        self._was_constrained = False
        if forced and not self._schema_was_refused:
            with contextlib.suppress(RecursionError):
                body = constrained(body, {name: self._plan.tools.schemas[name] for name in forced})
                self._was_constrained = True
        return Ask(
            body,
            mends=self._mends_made + ["output_limit"] * bool(self._lowered_limits),
            hides_timings=TIMINGS in self._added_fields,
            hides_usage_chunk=USAGE in self._added_fields,
            follows_cut=follows_cut,
            switch=self._switch,
            tools_are_text=self._tools_are_text,
            tools_were_refused=self._tools_were_refused,
            is_constrained=self._was_constrained,
            faults=faults,
        )

    def gives_in_to(self, refusal: Failure) -> bool:
        """Whether there is something else to try."""
        if not _may_be_answered(refusal):
            return False
        words = refusal.message + dumps(refusal.fields).decode()
        if refusal.output_room:
            return self._lowers_output_limit(refusal.output_room)
        if self._plan.may_send_tools_as_text and not self._tools_are_text and means(refusal.message, "no_tools"):
            self._tools_were_refused = True
        elif not self._gives_up_named_fields(words):
            if self._was_constrained:
                self._schema_was_refused = True
            else:
                return self._finds_more_mends(refusal, words)
        return True

    def refusal_for_client(self, last: Failure) -> Failure:
        is_one_more_of_a_kind = _may_be_answered(last) and not (last.output_room or self._follows_cut)
        return self._first_refusal if self._first_refusal and is_one_more_of_a_kind else last

    @property
    def _tools_are_text(self) -> bool:
        is_needed = self._plan.rules.tools_as_text == "always" or self._traits.hides_tools or self._tools_were_refused
        return is_needed and self._plan.may_send_tools_as_text

    @property
    def _switch(self) -> bool | None:
        return False if self._follows_cut or any(fault.only_thought for fault in self._faults) else self._plan.switch

    def _unmended_body(self) -> Body:
        body, self._added_fields = fit(self._plan, self._traits, self._switch, self._refused_fields)
        for field, limit in self._lowered_limits.items():
            body.replace(field, limit)
            if limit is None:
                body.remove(field)
        if self._tools_are_text:
            body = with_tools_as_text(body)
        return with_faults(body, self._faults, tools_are_text=self._tools_are_text) if self._faults else body

    def _gives_up_named_fields(self, words: str) -> bool:
        meant = {path[-1] for meaning, paths in REFUSED_FIELDS.items() if means(words, meaning) for path in paths}
        named = [
            path for path in self._added_fields if any(key in meant or re.search(rf"\b{key}\b", words) for key in path)
        ]
        self._refused_fields += [path for path in named if len(path) == 1] or named
        if ("stream",) in self._refused_fields:  # these are valid only in a stream
            self._refused_fields.append(USAGE)
        return bool(named)

    def _lowers_output_limit(self, counts: dict[str, int]) -> bool:
        """To what the prompt leaves. If that is not known, a chat goes without a limit, which comes to the same."""
        body, lowered = self._unmended_body(), dict[str, int | None]()
        for field in _OUTPUT_LIMITS if self._plan.rules.mend_requests else ():
            if type(limit := body.get(field)) is int and limit > 1:
                if "prompt" in counts:
                    lowered[field] = min(limit - 1, counts["context"] - counts["prompt"])
                else:  # a text completion without a limit gets only a few tokens
                    lowered[field] = None if self._plan.dialect is CHAT else min(limit, counts["context"]) // 2
        self._lowered_limits |= lowered
        return bool(lowered)

    def _finds_more_mends(self, refusal: Failure, words: str) -> bool:
        """A step that changes nothing is skipped. The last is repeated only if a refusal has named something new."""
        self._first_refusal = self._first_refusal or refusal
        self._refusal_words += words
        if (
            self._plan.dialect is not CHAT
            or not self._plan.rules.mend_requests
            or (self._follows_cut and not self._faults)
        ):
            return False
        for step in range(min(self._step + 1, LAST_STEP), LAST_STEP + 1):
            mends = mends_for_step(step, self._refusal_words)
            with contextlib.suppress(RecursionError, ValueError, Failure):
                if set(mended(self._unmended_body(), mends)[1]).difference(self._mends_made):
                    self._step, self._mends = step, mends
                    self._schema_was_refused = False  # this may have been the cause, and not the schema
                    return True
        return False


def _may_be_answered(refusal: Failure) -> bool:
    return refusal.status in _REFUSALS and not (refusal.is_full_context or refusal.is_about_output)
