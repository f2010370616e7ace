"""Builds one request to one upstream, from the plan, what that upstream has refused, and the retries so far.

Every request is built anew from the plan's body, and never from the request before it. The steps have a fixed order, so
that each also applies to what the earlier ones wrote:

1. adapt.py spells the plan's wishes in this server's fields.
2. An effort or an output limit that was refused is replaced.
3. retry.py appends each failed reply, with its note.
4. text_tools.py writes the tools and the calls into the messages, if the model would not see them otherwise.
5. mends/ reshapes what the template or the server has refused.
6. constraint.py holds the reply to a call, if one is forced.
7. own_api.py translates the result, for a server with an API of its own.

A body that neither the plan nor any step has changed is sent as the client's own bytes.
"""

import contextlib
from collections.abc import Sequence

from msgspec import Struct

from proxy.jsonio import dig, dumps
from proxy.request.adapt import OPTIONAL_IN_A_TRANSLATION, TIMINGS, adapted_body, add_max_tokens
from proxy.request.constraint import constrained
from proxy.request.mends.table import IMAGES_AS_NOTES, Mend, mended
from proxy.request.own_api import in_own_api
from proxy.request.plan import Plan
from proxy.request.retry import Retry, with_retries
from proxy.request.text_tools import with_tools_as_text
from proxy.request.thinking import replace_effort
from proxy.wire.body import Body, FieldPath
from proxy.wire.dialects import CHAT
from proxy.wire.models import Capabilities, first_size
from proxy.wire.ollama_reader import OllamaReader
from proxy.wire.reader import Reader
from proxy.wire.servers import Server
from proxy.wire.sse import Framer


class Workarounds(Struct, frozen=True):
    """All that is changed in a request because the upstream has refused an earlier one.

    A reply begins with none. After each refusal, `refusals.py` makes a copy with one more change.
    """

    refused_fields: tuple[FieldPath, ...] = ()  # added or optional fields that are now left out
    tools_as_text: bool = False  # the tools are written into the messages
    no_schema: bool = False  # the reply is not held to a call by a JSON schema
    no_continuation: bool = False  # the server is not asked to go on from a thought
    shortens_thought: bool = False  # a retry carries only the end of its thought, since the context was full
    efforts: tuple[str, ...] = ()  # those tried in place of the client's; the last one is sent
    output_limits: dict[str, int | None] = {}  # lower values for `max_tokens` and its like; None leaves one out
    mend_step: int = 0  # how drastic the mends have become (mends/table.py)
    mends: list[Mend] = []
    refusal_words: str = ""  # the text of all refusals that only a mend could answer


class UpstreamRequest(Struct):
    """One request, ready to be sent, and all that the reading of its response needs to know about it.

    `build_request` makes it, `server/` sends its body, and `reply/` reads the rest.
    """

    body: bytes
    retries: tuple[Retry, ...]  # those that led to it; none for the first try
    first_held_retry: Retry | None  # the one with which the proxy began to hold replies back, to judge them first
    workarounds: Workarounds
    mends: list[str]  # the names of the mends that changed it
    added_fields: list[FieldPath]  # those that the proxy added for its own ends
    thinking_enabled: bool | None  # thinking on, off or unsaid
    tools_are_text: bool
    is_constrained: bool  # the reply can only be one call, as JSON
    follows_empty_answer: bool  # an earlier try gave no answer
    has_stops: bool  # the server gets stop strings, and may end a thought at one
    continues_thought: bool  # its last message is a thought, from which the model goes on
    echoed_prefill: str  # the client's prefill, if this server may repeat it
    must_split: bool  # the server is told to split the reasoning out, whatever the client or the config says
    optional_fields: list[FieldPath]  # of a translation; like the added ones, they are dropped if they are refused
    own_path: str | None  # such as /api/chat, if the server is asked in an API of its own
    context: int | None  # the size with which the server is asked to load the model

    @property
    def streams(self) -> bool:
        """Whether its answer goes to the client as it comes."""
        return self.first_held_retry is None

    def new_reader(self, plan: Plan) -> Reader:
        """Makes a reader for the response, in the API in which this request asks."""
        reader = OllamaReader if self.own_path else Reader
        framer = Framer(plan.limits.reply_bytes)
        hide_timings = TIMINGS in self.added_fields
        return reader(plan.dialect, framer, plan.choices, hide_timings, bool(plan.writing.selected_fields))

    def take_body(self) -> bytes:
        """Hands the body over and forgets it, so that an edited body is freed while the reply streams. Call it once."""
        data = self.body
        self.body = b""
        return data


def build_request(
    plan: Plan, capabilities: Capabilities, workarounds: Workarounds, retries: tuple[Retry, ...]
) -> UpstreamRequest:
    """Builds the request for one try, by the steps at the top of this file. The first try has no `retries`."""
    server = capabilities.server
    may_continue = server.continues_thoughts and not workarounds.no_continuation
    thinking_enabled = plan.thinking.enabled
    follows_empty_answer = False
    first_held_retry = None
    for retry in retries:
        if retry.switches_thinking_off and not (retry.continues_thought and may_continue):
            thinking_enabled = False
        if retry.reason == "no_answer":
            follows_empty_answer = True
        if first_held_retry is None and not retry.streams:
            first_held_retry = retry
    needs_text = plan.rules.tools_as_text == "always" or capabilities.hides_tools or workarounds.tools_as_text
    tools_are_text = needs_text and plan.tools.may_be_text

    refused = workarounds.refused_fields
    # A stop string may be what ended the thought, so it is kept from the server, and applies only to the answer.
    body, added = adapted_body(plan, capabilities, thinking_enabled, refused, hides_stops=follows_empty_answer)
    _replace_refused_values(body, workarounds)
    if "max_completion_tokens" in body:
        added += add_max_tokens(body, plan, server, refused)
    if retries:
        body = with_retries(body, retries, tools_are_text, may_continue, shortens_thought=workarounds.shortens_thought)
    if tools_are_text:
        body = with_tools_as_text(body)
    body, mends = mended(body, [*_mends_without_a_refusal(plan, capabilities), *workarounds.mends])
    if workarounds.output_limits:
        mends.append("output_limit")
    if workarounds.efforts and "reasoning_effort" not in mends:
        mends.append("reasoning_effort")

    forced = _forced_tools(plan, retries, tools_are_text)
    is_constrained = False
    if forced and not workarounds.no_schema:
        with contextlib.suppress(RecursionError):  # with a schema that is nested too deeply, the reply stays free
            body = constrained(body, {name: plan.tools.declared.schemas[name] for name in forced})
            is_constrained = True
    must_split = _must_split(plan, server, is_constrained)
    if must_split:
        body.set("reasoning_format", "deepseek")

    optional_keys = OPTIONAL_IN_A_TRANSLATION if plan.client.is_translated else ()
    optional_fields: list[FieldPath] = [(key,) for key in optional_keys if key in body]
    own_path, own_body = in_own_api(body, plan, capabilities, is_retry=bool(retries))
    return UpstreamRequest(
        body=dumps(own_body) if own_path else body.encode(),
        retries=retries,
        first_held_retry=first_held_retry,
        workarounds=workarounds,
        mends=mends,
        added_fields=added,
        thinking_enabled=thinking_enabled,
        tools_are_text=tools_are_text,
        is_constrained=is_constrained,
        follows_empty_answer=follows_empty_answer,
        has_stops="stop" in body,
        continues_thought=bool(retries) and retries[-1].continues_thought and may_continue,
        echoed_prefill=_echoed_prefill(plan, server, body),
        must_split=must_split,
        optional_fields=optional_fields,
        own_path=own_path,
        context=first_size(dig(own_body, "options", "num_ctx")) if own_path else None,
    )


def depends_on_capabilities(plan: Plan) -> bool:
    """Whether the request depends on what the model can do. If not, it is enough to know the kind of server."""
    involves_tools = plan.tools.shown or plan.tools.may_be_text
    if involves_tools or plan.client.prefill or plan.client.has_images:
        return True
    return plan.has_fixed_temperature or plan.reports_stop_string


def _mends_without_a_refusal(plan: Plan, capabilities: Capabilities) -> list[Mend]:
    """Returns the mends for what a server takes in silence, though it cannot use it.

    Ollama ignores an image that the model cannot see, so no refusal would ever ask for that mend.
    """
    loses_images = capabilities.server.ignores_unseen_images and capabilities.vision is False
    may_mend = plan.dialect is CHAT and plan.rules.mend_requests
    return [IMAGES_AS_NOTES] if loses_images and may_mend else []


def _replace_refused_values(body: Body, workarounds: Workarounds) -> None:
    """Puts in the effort and the output limits that take the place of refused ones."""
    if workarounds.efforts:
        replace_effort(body, workarounds.efforts[-1])
    for field, limit in workarounds.output_limits.items():
        if limit is None:
            body.remove(field)
        else:
            body.replace(field, limit)


def _forced_tools(plan: Plan, retries: tuple[Retry, ...], tools_are_text: bool) -> Sequence[str]:
    """Returns the tools of which the reply must call one, where it is up to the proxy to enforce that."""
    if retries:
        return retries[-1].force_tools
    return plan.demanded_tools() if tools_are_text else []  # the server then gets no `tool_choice`


def _must_split(plan: Plan, server: Server, is_constrained: bool) -> bool:
    """Whether the server must be told to split the reasoning out, because the reply needs a grammar.

    If the reasoning is left in the content, llama-server cannot make a grammar for a template that opens the block.
    """
    needs_grammar = server.splits_on_request and (is_constrained or plan.text.json_answer)
    return needs_grammar and not (plan.lets_server_split or plan.removes(("reasoning_format",)))


def _echoed_prefill(plan: Plan, server: Server, body: Body) -> str:
    """Returns the client's prefill if the server may repeat it, and otherwise "".

    Where a server goes on from a prefill without repeating it, an answer that begins like the prefill means to.
    """
    echoes = server.echoes_prefill
    never_echoes = echoes == "never" or (echoes == "unless streamed" and body.get("stream"))
    return "" if never_echoes else plan.client.prefill
