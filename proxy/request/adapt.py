"""Spells a plan's wishes in the fields that one upstream understands. It is the first step of `build.py`.

The plan says what is wanted, and `wire/servers.py` what the server can do. Where the two meet, a field changes:

the plan has               | the server              | so the body
---------------------------+-------------------------+---------------------------------------------------------
thinking off               | any                     | gets `enable_thinking: false`, in every known spelling
think tags                 | splits_on_request       | gets `reasoning_format: "deepseek"`
stop strings               | misses_stop_strings     | loses `stop` and streams, so that the proxy can hang up
a translated `tool_choice` | needs_own_format_fields | gets `tool_choice: "required"`, and only the named tool

A field that the proxy adds for its own ends must never cost the client its reply. So those fields are listed for the
caller, and one that the upstream has refused, or that the config removes, is not added.
"""

from typing import Any

from proxy.jsonio import Json, dig, dumps
from proxy.request.history import copy_reasoning_to
from proxy.request.mends.messages import images_as_notes
from proxy.request.plan import USAGE, Plan
from proxy.request.retry import CLOSING_SENTENCE
from proxy.request.thinking import budget_fields, read_effort, remove_opposite, switch_fields
from proxy.wire.body import Body, FieldPath
from proxy.wire.dialects import CHAT, OLLAMA_SAMPLING
from proxy.wire.models import Capabilities
from proxy.wire.servers import Server

_FORMAT = ("reasoning_format",)
_EFFORT_FOR_THE_TEMPLATE = ("chat_template_kwargs", "reasoning_effort")  # many servers show their template no other
# What a translation from another API may write, and a chat does well without.
OPTIONAL_IN_A_TRANSLATION = (
    *("thinking_budget_tokens", "stream_options", "parallel_tool_calls", "repetition_penalty"),
    *(key for key in OLLAMA_SAMPLING if key not in ("temperature", "top_p", "stop")),
)
_BUDGET_WORDS = ("reasoning_budget_message",)  # a model answers better after a closing sentence than after a bare cut
TIMINGS = ("timings_per_token",)  # llama-server's counts on every token, for usage where the proxy hangs up


def adapted_body(
    plan: Plan,
    capabilities: Capabilities,
    thinking_enabled: bool | None,
    refused: tuple[FieldPath, ...],
    *,
    hides_stops: bool,
) -> tuple[Body, list[FieldPath]]:
    """Returns a copy of the plan's body for this upstream, and the fields that the proxy added to it.

    `refused` has the fields that the upstream has already refused. With `hides_stops`, it gets no stop strings.
    """
    body = plan.body.copy()
    server = capabilities.server
    if capabilities.name != plan.model:
        body.set("model", capabilities.name)
    body.remove("start_strings")  # the proxy applies these itself
    stops = plan.text.stops
    hides_stops = hides_stops or _must_hide_stops(plan, server)
    if stops and not hides_stops:
        body.set("stop", list(stops))
    else:
        body.remove("stop")
    if plan.wants_raw_reasoning:
        body.set("reasoning_format", "none")
    elif body.get("reasoning_format") not in ("auto", "deepseek"):
        body.remove("reasoning_format")  # any other format is the proxy's work
    if plan.client.is_translated:
        _adapt_translation(body, plan, capabilities, refused)
    if plan.has_fixed_temperature and capabilities.thinks_now:
        _replace_temperature(body, plan)
    if capabilities.reasoning_field == "reasoning":
        copy_reasoning_to(body, "reasoning")

    wanted = _fields_for_hanging_up(body, plan, at_a_stop_string=bool(stops) and hides_stops)
    wanted |= _fields_for_thoughts(body, plan, server, thinking_enabled)
    if thinking_enabled is not None:
        remove_opposite(body, thinking_enabled)
        wanted |= switch_fields(thinking_enabled)
    allowed = [path for path in wanted if not (path in refused or plan.removes(path))]
    added = [path for path in allowed if dumps(body.at(path)) != dumps(wanted[path])]
    for path in added:
        body.set_at(path, wanted[path])
    return body, added


def add_max_tokens(body: Body, plan: Plan, server: Server, refused: tuple[FieldPath, ...]) -> list[FieldPath]:
    """Repeats `max_completion_tokens` as `max_tokens`, and returns the fields that it added.

    llama-cpp-python and others read only the older name.
    """
    path = ("max_tokens",)
    limit = body.get("max_completion_tokens")
    is_needed = limit is not None and body.at(path) is None and not server.reads_max_completion_tokens
    if not is_needed or path in refused or plan.removes(path):
        return []
    body.set_at(path, limit)
    return [path]


def _must_hide_stops(plan: Plan, server: Server) -> bool:
    """Whether the stop strings are kept from the server, so that only the proxy looks for them."""
    if plan.rules.stop_scope == "answer":  # a server would stop inside the thought too
        return True
    return server.misses_stop_strings or (plan.reports_stop_string and server.needs_stops_hidden_to_name_one)


def _fields_for_thoughts(body: Body, plan: Plan, server: Server, thinking_enabled: bool | None) -> dict[FieldPath, Any]:
    """Returns the fields that have the server split a thought out, heed the effort, and end a budget in words."""
    fields: dict[FieldPath, Any] = {}
    if server.splits_on_request and plan.lets_server_split and "reasoning_format" not in body:
        fields[_FORMAT] = "deepseek"
    if plan.dialect is CHAT and thinking_enabled is not False:
        effort = read_effort(body)
        if effort not in (None, "none"):
            fields[_EFFORT_FOR_THE_TEMPLATE] = body.at(_EFFORT_FOR_THE_TEMPLATE) or effort
    if plan.thinking.budget and server.ends_a_budget_with_words and _BUDGET_WORDS[0] not in body:
        fields[_BUDGET_WORDS] = CLOSING_SENTENCE
    return fields


def _replace_temperature(body: Body, plan: Plan) -> None:
    """Gives the request the temperature that it would have had without the client's: the config's, or the server's."""
    if (default := plan.rules.request.default.get("temperature")) is None:
        body.remove("temperature")
    else:
        body.set("temperature", default)


def _adapt_translation(body: Body, plan: Plan, capabilities: Capabilities, refused: tuple[FieldPath, ...]) -> None:
    """Fits a body that was translated from another API, such as Anthropic's, to this upstream.

    Its client did not choose these fields, and could do nothing about an error that names one.
    """
    body.remove(*[path[0] for path in refused if path[0] in OPTIONAL_IN_A_TRANSLATION])
    body.remove("n", "n_cmpl")  # no other API has room for several choices
    if plan.client.has_images and capabilities.vision is False:
        body.replace("messages", list(map(images_as_notes, body.get("messages"))))
    if capabilities.server.needs_own_format_fields:
        for key, value in _own_format_fields(plan).items():
            has_own_schema = key == "json_schema" and key in body
            if not (plan.removes((key,)) or has_own_schema):
                body.replace(key, value)


def _own_format_fields(plan: Plan) -> Json:
    """Returns llama-server's own spelling of a translated request's named tool or JSON format. Usually it is empty.

    tool_choice: {"function": {"name": "read"}}  ->  tool_choice: "required", and `read` as the only tool
    response_format: {"type": "json_object"}     ->  the same, with the schema {"type": "object"}
    either JSON format, on a text route          ->  json_schema: the schema
    """
    if not plan.client.is_translated:
        return {}
    body = plan.body
    fields: Json = {}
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
    """Returns the fields with which a reply can be ended early, at a stop string or at the thinking budget.

    The server is told the budget. For the proxy to hang up itself takes a stream, even if the client wants none, and
    usage that does not wait for the end.
    """
    fields = budget_fields(body, plan.thinking.budget) if plan.thinking.budget else {}
    needs_stream = not plan.writing.stream and (at_a_stop_string or plan.thinking.budget)
    # llama-server streams logprobs or tools, but not both.
    if needs_stream and not (body.get("logprobs") and body.has_items("tools")):
        fields |= {("stream",): True, USAGE: True}
    needs_usage = ("stream",) in fields or (plan.writing.stream and plan.writing.include_usage)
    if at_a_stop_string and needs_usage and not body.get(TIMINGS[0]):
        fields[TIMINGS] = True
    return fields
