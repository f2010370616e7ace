"""Builds one request to one upstream, from the plan, what that upstream has refused, and the retries so far."""

import contextlib
from typing import Any

from msgspec import Struct

from proxy.jsonio import Json, dig, dumps
from proxy.request.constraint import constrained
from proxy.request.history import copy_reasoning_to
from proxy.request.mends.messages import images_as_notes
from proxy.request.mends.table import IMAGES_AS_NOTES, Mend, mended
from proxy.request.own_api import in_own_api
from proxy.request.plan import USAGE, Plan
from proxy.request.retry import CLOSING_SENTENCE, Retry, with_retries
from proxy.request.text_tools import with_tools_as_text
from proxy.request.thinking import budget_fields, read_effort, remove_opposite, replace_effort, switch_fields
from proxy.wire.body import Body, FieldPath
from proxy.wire.dialects import CHAT, OLLAMA_SAMPLING
from proxy.wire.models import Capabilities, first_size
from proxy.wire.ollama_reader import OllamaReader
from proxy.wire.reader import Reader
from proxy.wire.sse import Framer

_FORMAT = ("reasoning_format",)
_EFFORT_FOR_THE_TEMPLATE = ("chat_template_kwargs", "reasoning_effort")  # many servers show their template no other
# What a translation from another API may write, and a chat does well without.
_OPTIONAL_IN_A_TRANSLATION = (
    *("thinking_budget_tokens", "stream_options", "parallel_tool_calls", "repetition_penalty"),
    *(key for key in OLLAMA_SAMPLING if key not in ("temperature", "top_p", "stop")),
)
_BUDGET_WORDS = ("reasoning_budget_message",)  # a model answers better after a closing sentence than after a bare cut
TIMINGS = ("timings_per_token",)  # llama-server's counts on every token, for usage where the proxy hangs up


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
    """One request, ready to be sent, and all that the reading of its response needs to know about it."""

    body: bytes
    retries: tuple[Retry, ...]  # those that led to it; none for the first try
    first_held_retry: Retry | None  # the one with which the proxy began to hold replies back, to judge them first
    workarounds: Workarounds
    mends: list[str]  # the names of those that changed it
    added_fields: list[FieldPath]  # for the proxy's own ends
    thinking_enabled: bool | None  # thinking on, off or unsaid
    tools_are_text: bool
    is_constrained: bool  # the reply can only be one call, as JSON
    follows_empty_answer: bool
    has_stops: bool  # the server gets stop strings, and may end a thought at one
    continues_thought: bool
    echoed_prefill: str  # the client's, if this server may repeat it
    must_split: bool  # the server is told to split the reasoning out, whatever the client or the config says
    optional_fields: list[FieldPath]  # of a translation; like the added ones, they are dropped if they are refused
    own_path: str | None  # in the server's own API, if it is asked in that
    context: int | None  # that the server is asked to load the model with

    @property
    def streams(self) -> bool:
        """Whether its answer goes to the client as it comes."""
        return self.first_held_retry is None

    def new_reader(self, plan: Plan) -> Reader:
        reader = OllamaReader if self.own_path else Reader
        framer = Framer(plan.limits.reply_bytes)
        hide_timings = TIMINGS in self.added_fields
        return reader(plan.dialect, framer, plan.choices, hide_timings, bool(plan.writing.selected_fields))

    def take_body(self) -> bytes:
        """Only once, so that an edited body is freed while the reply streams."""
        data, self.body = self.body, b""
        return data


def build_request(
    plan: Plan, capabilities: Capabilities, workarounds: Workarounds, retries: tuple[Retry, ...]
) -> UpstreamRequest:
    may_continue = capabilities.server.continues_thoughts and not workarounds.no_continuation
    thinking_enabled, follows_empty_answer, first_held_retry = plan.thinking.enabled, False, None
    for retry in retries:
        if retry.switches_thinking_off and not (retry.continues_thought and may_continue):
            thinking_enabled = False
        follows_empty_answer |= retry.reason == "no_answer"
        first_held_retry = first_held_retry or (None if retry.streams else retry)
    needs_text = plan.rules.tools_as_text == "always" or capabilities.hides_tools or workarounds.tools_as_text
    tools_are_text = needs_text and plan.tools.may_be_text

    # A stop string may be what ended the thought, so it is kept from the server, and applies only to the answer.
    body, added = _adapted_body(plan, capabilities, thinking_enabled, workarounds, hides_stops=follows_empty_answer)
    if workarounds.efforts:
        replace_effort(body, workarounds.efforts[-1])
    for field, limit in workarounds.output_limits.items():
        if limit is None:
            body.remove(field)
        else:
            body.replace(field, limit)
    if "max_completion_tokens" in body:
        added += _add_max_tokens(body, plan, capabilities, workarounds)
    if retries:
        body = with_retries(body, retries, tools_are_text, may_continue, shortens_thought=workarounds.shortens_thought)
    if tools_are_text:
        body = with_tools_as_text(body)
    body, mends = mended(body, [*_mends_without_a_refusal(plan, capabilities), *workarounds.mends])
    mends += ["output_limit"] if workarounds.output_limits else []
    mends += ["reasoning_effort"] if workarounds.efforts and "reasoning_effort" not in mends else []

    forced = retries[-1].force_tools if retries else plan.demanded_tools() if tools_are_text else []
    is_constrained = False
    if forced and not workarounds.no_schema:
        with contextlib.suppress(RecursionError):
            body, is_constrained = constrained(body, {name: plan.tools.declared.schemas[name] for name in forced}), True
    # If the reasoning is left in the content, llama-server cannot make a grammar for a template that opens the block.
    needs_grammar = capabilities.server.splits_on_request and (is_constrained or plan.text.json_answer)
    must_split = needs_grammar and not (plan.lets_server_split or plan.removes(("reasoning_format",)))
    if must_split:
        body.set("reasoning_format", "deepseek")
    # Where a server goes on from a prefill without repeating it, an answer that begins like the prefill means to.
    echoes = capabilities.server.echoes_prefill
    never_echoes = echoes == "never" or (echoes == "unless streamed" and body.get("stream"))
    optional_keys = _OPTIONAL_IN_A_TRANSLATION if plan.client.is_translated else ()
    optional_fields: list[FieldPath] = [(key,) for key in optional_keys if key in body]
    own_path, own_body = in_own_api(body, plan, capabilities, is_retry=bool(retries))
    return UpstreamRequest(
        dumps(own_body) if own_path else body.encode(),
        retries,
        first_held_retry,
        workarounds,
        mends,
        added,
        thinking_enabled,
        tools_are_text,
        is_constrained,
        follows_empty_answer,
        has_stops="stop" in body,
        continues_thought=bool(retries) and retries[-1].continues_thought and may_continue,
        echoed_prefill="" if never_echoes else plan.client.prefill,
        must_split=must_split,
        optional_fields=optional_fields,
        own_path=own_path,
        context=first_size(dig(own_body, "options", "num_ctx")) if own_path else None,
    )


def depends_on_capabilities(plan: Plan) -> bool:
    """Whether it matters what the model can do. If not, it is enough to know the kind of server."""
    if plan.tools.shown or plan.tools.may_be_text or plan.client.prefill or plan.client.has_images:
        return True
    return plan.has_fixed_temperature or plan.reports_stop_string


def _mends_without_a_refusal(plan: Plan, capabilities: Capabilities) -> list[Mend]:
    """The mends for what a server takes in silence, though it cannot use it."""
    loses_images = capabilities.server.ignores_unseen_images and capabilities.vision is False
    return [IMAGES_AS_NOTES] if loses_images and plan.dialect is CHAT and plan.rules.mend_requests else []


def _add_max_tokens(body: Body, plan: Plan, capabilities: Capabilities, workarounds: Workarounds) -> list[FieldPath]:
    """Repeats `max_completion_tokens` under its older name, since llama-cpp-python and others read only that."""
    path, limit = ("max_tokens",), body.get("max_completion_tokens")
    is_needed = limit is not None and body.at(path) is None and not capabilities.server.reads_max_completion_tokens
    if not is_needed or path in workarounds.refused_fields or plan.removes(path):
        return []
    body.set_at(path, limit)
    return [path]


def _adapted_body(
    plan: Plan,
    capabilities: Capabilities,
    thinking_enabled: bool | None,
    workarounds: Workarounds,
    *,
    hides_stops: bool,
) -> tuple[Body, list[FieldPath]]:
    """The plan's wishes, spelled as this upstream understands them. Also gives the fields that the proxy added."""
    body, stops, refused = plan.body.copy(), plan.text.stops, workarounds.refused_fields
    if capabilities.name != plan.model:
        body.set("model", capabilities.name)
    body.remove("start_strings")
    server = capabilities.server
    hides_stops |= plan.rules.stop_scope == "answer" or server.misses_stop_strings
    hides_stops |= plan.reports_stop_string and server.needs_stops_hidden_to_name_one
    if stops and not hides_stops:
        body.set("stop", list(stops))
    else:
        body.remove("stop")
    if plan.wants_raw_reasoning:
        body.set("reasoning_format", "none")
    elif body.get("reasoning_format") not in ("auto", "deepseek"):
        body.remove("reasoning_format")
    if plan.client.is_translated:
        _adapt_translation(body, plan, capabilities, refused)
    if plan.has_fixed_temperature and capabilities.thinks_now:
        _replace_temperature(body, plan)
    if capabilities.reasoning_field == "reasoning":
        copy_reasoning_to(body, "reasoning")
    wanted = _fields_for_hanging_up(body, plan, at_a_stop_string=bool(stops) and hides_stops)
    if server.splits_on_request and plan.lets_server_split and "reasoning_format" not in body:
        wanted[_FORMAT] = "deepseek"
    if plan.dialect is CHAT and thinking_enabled is not False and (effort := read_effort(body)) not in (None, "none"):
        wanted[_EFFORT_FOR_THE_TEMPLATE] = body.at(_EFFORT_FOR_THE_TEMPLATE) or effort
    if plan.thinking.budget and server.ends_a_budget_with_words and _BUDGET_WORDS[0] not in body:
        wanted[_BUDGET_WORDS] = CLOSING_SENTENCE
    if thinking_enabled is not None:
        remove_opposite(body, thinking_enabled)
        wanted |= switch_fields(thinking_enabled)
    allowed = [path for path in wanted if not (path in refused or plan.removes(path))]
    added = [path for path in allowed if dumps(body.at(path)) != dumps(wanted[path])]
    for path in added:
        body.set_at(path, wanted[path])
    return body, added


def _replace_temperature(body: Body, plan: Plan) -> None:
    """Gives the request the temperature that it would have had without the client's: the config's, or the server's."""
    if (default := plan.rules.request.default.get("temperature")) is None:
        body.remove("temperature")
    else:
        body.set("temperature", default)


def _adapt_translation(body: Body, plan: Plan, capabilities: Capabilities, refused: tuple[FieldPath, ...]) -> None:
    body.remove(*[path[0] for path in refused if path[0] in _OPTIONAL_IN_A_TRANSLATION])
    body.remove("n", "n_cmpl")  # no other API has room for several choices
    if plan.client.has_images and capabilities.vision is False:
        body.replace("messages", list(map(images_as_notes, body.get("messages"))))
    if capabilities.server.needs_own_format_fields:
        for key, value in _own_format_fields(plan).items():
            if not plan.removes((key,)) and (key != "json_schema" or key not in body):
                body.replace(key, value)


def _own_format_fields(plan: Plan) -> Json:
    """What a translated request asks for in a way that llama-server ignores or refuses. Usually nothing."""
    if not plan.client.is_translated:
        return {}
    body, fields = plan.body, Json()
    if name := body.at(("tool_choice", "function", "name")):
        named = [tool for tool in body.get("tools") or () if dig(tool, "function", "name") == name]
        fields |= {"tool_choice": "required", "tools": named}
    if body.at(("response_format", "type")) in ("json_object", "json_schema"):
        schema = body.at(("response_format", "json_schema", "schema"))
        if plan.dialect is not CHAT:
            fields["json_schema"] = schema or {"type": "object"}
        elif schema is None and not plan.removes(("response_format", "schema")):
            fields["response_format"] = {"type": "json_object", "schema": {"type": "object"}}
    return fields


def _fields_for_hanging_up(body: Body, plan: Plan, *, at_a_stop_string: bool) -> dict[FieldPath, Any]:
    """To end a reply at a stop string or a budget takes a stream, and usage that does not wait for the end."""
    fields = budget_fields(body, plan.thinking.budget) if plan.thinking.budget else {}
    needs_stream = not plan.writing.stream and (at_a_stop_string or plan.thinking.budget)
    if needs_stream and not (body.get("logprobs") and body.has_items("tools")):  # llama-server streams only one of them
        fields |= {("stream",): True, USAGE: True}
    needs_usage = ("stream",) in fields or (plan.writing.stream and plan.writing.include_usage)
    if at_a_stop_string and needs_usage and not body.get(TIMINGS[0]):
        fields[TIMINGS] = True
    return fields
