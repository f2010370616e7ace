"""The body for one upstream: the plan's wishes, spelled as that upstream and its model understand them."""

from collections.abc import Container
from typing import Any

from proxy.jsonio import Json, dig
from proxy.request.history import copy_reasoning_to
from proxy.request.mends.messages import images_as_notes
from proxy.request.plan import Plan
from proxy.request.thinking import budget_fields, read_effort, remove_opposite, switch_fields
from proxy.wire.body import Body, FieldPath
from proxy.wire.dialects import CHAT
from proxy.wire.models import Capabilities

_FORMAT = ("reasoning_format",)
_EFFORT_FOR_THE_TEMPLATE = ("chat_template_kwargs", "reasoning_effort")  # older builds pass on no other
USAGE = ("stream_options", "include_usage")
TIMINGS = ("timings_per_token",)  # llama-server's counts on every token, for usage where the proxy hangs up


def depends_on_capabilities(plan: Plan) -> bool:
    """If not, the upstream need not be asked about itself."""
    if plan.tools.shown or plan.tools.may_be_text or plan.client.prefill or plan.client.has_images:
        return True
    return bool(plan.reports_stop_string or read_effort(plan.body) or _in_llama_spelling(plan))


def adapted_body(
    plan: Plan,
    capabilities: Capabilities,
    thinking_enabled: bool | None,
    refused: Container[FieldPath],
    *,
    hides_stops: bool,
) -> tuple[Body, list[FieldPath]]:
    """Also gives the fields that it added for the proxy's own ends. Those that are `refused` it leaves out."""
    body, stops = plan.body.copy(), plan.text.stops
    if capabilities.name != plan.model:
        body.set("model", capabilities.name)
    body.remove("start_strings")
    # On chat, llama-server does not say which stop string matched.
    hides_stops |= plan.rules.stop_scope == "answer" or (plan.reports_stop_string and capabilities.is_llama_server)
    if stops and not hides_stops:
        body.set("stop", list(stops))
    else:
        body.remove("stop")
    if plan.wants_raw_reasoning:
        body.set("reasoning_format", "none")
    elif body.get("reasoning_format") not in ("auto", "deepseek"):
        body.remove("reasoning_format")
    if plan.client.is_translated:
        _adapt_translation(body, plan, capabilities)
    if capabilities.reasoning_field == "reasoning" or (capabilities.is_ollama and capabilities.thinking):
        copy_reasoning_to(body, "reasoning")
    wanted = _fields_for_hanging_up(body, plan, at_a_stop_string=bool(stops) and hides_stops)
    if capabilities.is_llama_server and plan.lets_server_split and "reasoning_format" not in body:
        wanted[_FORMAT] = "deepseek"
    if capabilities.is_llama_server and thinking_enabled is not False and (effort := read_effort(body)):
        wanted[_EFFORT_FOR_THE_TEMPLATE] = body.at(_EFFORT_FOR_THE_TEMPLATE) or effort
    if capabilities.is_ollama and plan.tools.shown and plan.writing.stream:  # for the token counts in the log
        wanted[USAGE] = True
    if thinking_enabled is not None:
        remove_opposite(body, thinking_enabled)
        wanted |= switch_fields(thinking_enabled)
    added = [path for path in wanted if not (path in refused or plan.removes(path) or body.has_at(path, wanted[path]))]
    for path in added:
        body.set_at(path, wanted[path])
    return body, added


def _adapt_translation(body: Body, plan: Plan, capabilities: Capabilities) -> None:
    body.remove("n")  # no other API has room for several choices
    body.remove("n_cmpl")
    if plan.client.has_images and capabilities.vision is False:
        body.replace("messages", images_as_notes(body.get("messages")))
    for key, value in _in_llama_spelling(plan).items() if capabilities.is_llama_server else ():
        if not plan.removes((key,)) and (key != "json_schema" or key not in body):
            body.replace(key, value)


def _in_llama_spelling(plan: Plan) -> Json:
    """What a translated request asks for in a way that llama-server ignores or refuses. Usually nothing."""
    body, fields = plan.body, Json()
    if not plan.client.is_translated:
        return fields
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
