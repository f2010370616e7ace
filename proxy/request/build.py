"""Builds one request to one upstream, from the plan, what that upstream has refused, and the retries so far."""

import contextlib

from msgspec import Struct

from proxy.request.adapt import adapted_body
from proxy.request.constraint import constrained
from proxy.request.mends.table import Mend, mended
from proxy.request.plan import Plan
from proxy.request.retry import Retry, with_retries
from proxy.request.text_tools import with_tools_as_text
from proxy.request.thinking import replace_effort
from proxy.wire.body import Body, FieldPath
from proxy.wire.models import Capabilities


class Workarounds(Struct, frozen=True):
    """What is changed in a request because the upstream has refused it. `refusals.py` gives the next."""

    refused_fields: tuple[FieldPath, ...] = ()  # of those that the proxy adds
    tools_as_text: bool = False
    no_schema: bool = False  # with which a reply is held to a call
    no_continuation: bool = False  # of a thought
    shortens_thought: bool = False  # that a retry carries
    efforts: tuple[str, ...] = ()  # those tried in place of the client's; the last one counts
    output_limits: dict[str, int | None] = {}  # None leaves a limit out
    mend_step: int = 0
    mends: list[Mend] = []
    refusal_words: str = ""  # of all that only a mend could answer


class UpstreamRequest(Struct):
    _body: Body | None
    retries: tuple[Retry, ...]  # those that led to it; none for the first try
    workarounds: Workarounds
    mends: list[str]  # the names of those that changed it
    added_fields: list[FieldPath]  # for the proxy's own ends
    thinking_enabled: bool | None  # thinking on, off or unsaid
    tools_are_text: bool
    is_constrained: bool  # the reply can only be one call, as JSON
    continues_thought: bool
    echoed_prefill: str  # the client's, if this server may repeat it
    must_split: bool  # the server is told to split the reasoning out, whatever the client or the config says

    @property
    def streams(self) -> bool:
        """Whether its answer goes to the client as it comes."""
        return not self.retries or self.retries[-1].streams

    @property
    def follows_empty_answer(self) -> bool:
        return any(retry.reason == "no_answer" for retry in self.retries)

    def encoded_body(self) -> bytes:
        assert self._body
        return self._body.encode()

    def take_body(self) -> bytes:
        """Only once, so that an edited body is freed while the reply streams."""
        data, self._body = self.encoded_body(), None
        return data


def build_request(
    plan: Plan, capabilities: Capabilities, workarounds: Workarounds, retries: tuple[Retry, ...]
) -> UpstreamRequest:
    may_continue = capabilities.is_llama_server and not workarounds.no_continuation
    with_notes = [retry for retry in retries if not (retry.continues_thought and may_continue)]
    thinking_enabled = False if any(retry.switches_thinking_off for retry in with_notes) else plan.thinking.enabled
    needs_text = plan.rules.tools_as_text == "always" or capabilities.hides_tools or workarounds.tools_as_text
    tools_are_text = needs_text and plan.tools.may_be_text

    # A stop string may be what ended the thought, so it is kept from the server, and applies only to the answer.
    hides_stops = any(retry.reason == "no_answer" for retry in retries)
    body, added_fields = adapted_body(
        plan, capabilities, thinking_enabled, workarounds.refused_fields, hides_stops=hides_stops
    )
    if workarounds.efforts:
        replace_effort(body, workarounds.efforts[-1])
    for field, limit in workarounds.output_limits.items():
        body.replace(field, limit)
        if limit is None:
            body.remove(field)
    if retries:
        shortens = workarounds.shortens_thought
        body = with_retries(
            body, retries, tools_are_text=tools_are_text, may_continue=may_continue, shortens_thought=shortens
        )
    if tools_are_text:
        body = with_tools_as_text(body)
    body, mends = mended(body, workarounds.mends)
    mends += ["output_limit"] if workarounds.output_limits else []
    mends += ["reasoning_effort"] if workarounds.efforts and "reasoning_effort" not in mends else []

    forced = retries[-1].force_tools if retries else plan.demanded_tools() if tools_are_text else []
    is_constrained = False
    if forced and not workarounds.no_schema:
        with contextlib.suppress(RecursionError):
            body, is_constrained = constrained(body, {name: plan.tools.declared.schemas[name] for name in forced}), True
    # If the reasoning is left in the content, llama-server cannot make a grammar for a template that opens the block.
    needs_grammar = capabilities.is_llama_server and (is_constrained or plan.text.json_answer)
    must_split = needs_grammar and not (plan.lets_server_split or plan.removes(("reasoning_format",)))
    if must_split:
        body.set("reasoning_format", "deepseek")
    # These two go on from a prefill without repeating it, so there an answer that begins like it means to.
    never_echoes = capabilities.is_ollama or (capabilities.is_llama_server and body.get("stream"))
    return UpstreamRequest(
        body,
        retries,
        workarounds,
        mends,
        added_fields,
        thinking_enabled,
        tools_are_text,
        is_constrained,
        continues_thought=bool(retries) and retries[-1].continues_thought and may_continue,
        echoed_prefill="" if never_echoes else plan.client.prefill,
        must_split=must_split,
    )
