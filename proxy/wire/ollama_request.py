"""Translates a finished request from OpenAI's API into Ollama's own.

Ollama has OpenAI's API too. But there it cuts a long conversation in silence, takes no context size, and ends a reply
whose call it cannot parse as if nothing were wrong.
"""

from typing import Any

from proxy.failure import Failure
from proxy.jsonio import Json, decoded, dig, dumps, exact_object, merged
from proxy.wire.body import Body, role_of
from proxy.wire.dialects import OLLAMA_SAMPLING, OllamaSettings
from proxy.wire.models import Capabilities

OLLAMA_CHAT_PATH = "/api/chat"
OLLAMA_GENERATE_PATH = "/api/generate"
_OUTPUT_LIMITS = ("n_predict", "max_tokens", "max_completion_tokens")  # the last that is there counts
_PASSED_ON = ("model", "tools", "logprobs", "top_logprobs", "keep_alive", "options")


def loading_fields(settings: OllamaSettings, capabilities: Capabilities) -> Json:
    """Returns the fields that say how the model is loaded. If they differ in a request, Ollama loads it again.

    `shift` is switched off unless the client expects a cut, since Ollama then drops the prompt's beginning when the
    context is full.
    """
    fields: Json = {"options": {"num_ctx": capabilities.context_to_ask_for}} if capabilities.context_to_ask_for else {}
    with_the_clients: Json = merged(fields, settings.fields)
    return with_the_clients | ({} if settings.may_be_cut else {"shift": False})


def ollama_chat(body: Body, settings: OllamaSettings, capabilities: Capabilities, *, is_retry: bool) -> Json:
    """Returns the body for /api/chat, but for `think`.

    With `truncate: false`, Ollama refuses a chat that is too long, and does not drop its oldest messages. A retry is
    never cut: its own note could push the question out.
    """
    request = _common_fields(body, settings, capabilities) | {"messages": _messages(body.objects("messages"))}
    return request if settings.may_be_cut and not is_retry else request | {"truncate": False}


def ollama_generate(body: Body, settings: OllamaSettings, capabilities: Capabilities) -> Json:
    """Returns the body for /api/generate, but for `think`, for a text completion with one prompt."""
    request = _common_fields(body, settings, capabilities) | {"prompt": body.get("prompt")}
    if suffix := body.get("suffix"):
        request["suffix"] = suffix
    return request if settings.may_be_cut else request | {"truncate": False}


def _common_fields(body: Body, settings: OllamaSettings, capabilities: Capabilities) -> Json:
    """Returns the fields that both routes take. Sampling fields and the output limit move into `options`."""
    undecoded = body.without()
    request = {key: undecoded[key] for key in _PASSED_ON if key in undecoded}
    logprobs = body.get("logprobs")
    if type(logprobs) is int:  # as text completions ask for them
        request |= {"logprobs": logprobs > 0, "top_logprobs": logprobs}
    sampling = {key: body.get(key) for key in OLLAMA_SAMPLING}
    options = {key: value for key, value in sampling.items() if value is not None}
    for key in _OUTPUT_LIMITS:
        if (limit := body.get(key)) is not None:
            options["num_predict"] = limit
    # A client's own `options` beat the config's context, and those of a client of Ollama's API beat all.
    own_options = merged(body.get("options") or {}, settings.fields.get("options") or {})
    loading = loading_fields(settings._replace(fields=settings.fields | {"options": own_options}), capabilities)
    request |= merged(loading, {"options": options}) | {"stream": bool(body.get("stream"))}
    return request | _format(body.get("response_format"))


def _format(response_format: Any) -> Json:
    """Returns Ollama's `format` for a `response_format`: its schema, or "json" if it has none."""
    if dig(response_format, "type") not in ("json_object", "json_schema"):
        return {}
    return {"format": dig(response_format, "json_schema", "schema") or "json"}


def _messages(messages: list[Json]) -> list[Json]:
    """Translates the messages. A thought goes into `thinking`, and a tool's result gets its tool's name."""
    if not messages:  # Ollama would only load the model
        raise Failure.bad_field("messages", "must be a list of at least one message")
    translated = []
    tools_by_id: dict[str, Any] = {}
    for message in messages:
        role = role_of(message)
        own: Json = {"role": "system" if role == "developer" else role} | _content(message.get("content"))
        if thought := decoded(message.get("reasoning_content")) or decoded(message.get("reasoning")):
            own["thinking"] = thought
        calls = decoded(message.get("tool_calls"))
        if isinstance(calls, list):
            own["tool_calls"] = list(map(_call, calls))
            tools_by_id |= {str(dig(call, "id")): dig(call, "function", "name") for call in calls}
        if role == "tool":
            call_id = decoded(message.get("tool_call_id"))
            own |= {"tool_call_id": call_id, "tool_name": tools_by_id.get(str(call_id)) or message.get("name")}
        translated.append(own)
    return translated


def _content(undecoded: Any) -> Json:
    """Returns a message's `content`, as one string, and its `images`. Ollama takes audio as an image too."""
    content = decoded(undecoded)
    if not isinstance(content, list):
        return {"content": content or ""}
    texts = []
    images = []
    for part in content:
        text = dig(part, "text")
        if isinstance(text, str):
            texts.append(text)
        elif dig(part, "type") == "image_url":
            images.append(_base64_of(dig(part, "image_url", "url") or dig(part, "image_url")))
        elif dig(part, "type") == "input_audio":
            images.append(dig(part, "input_audio", "data"))
        else:
            kind = str(dig(part, "type"))[:100]
            raise Failure.bad_field("messages", f"has a part of type `{kind}`, which Ollama does not take")
    return {"content": "\n\n".join(texts)} | ({"images": images} if images else {})


def _base64_of(url: Any) -> str:
    """Returns the data of a URL like "data:image/png;base64,DATA". Raises Failure for any other URL."""
    kind, is_base64, data = str(url).partition(";base64,")
    if not (kind.startswith("data:") and is_base64):
        raise Failure.bad_field("messages", "has an image that is no `data:` URL in base64, and Ollama fetches none")
    return data


def _call(call: Any) -> Json:
    """Translates an earlier call. Ollama takes its arguments only as an object, so broken ones become `{}`."""
    arguments = dig(call, "function", "arguments")
    as_object = exact_object(arguments if isinstance(arguments, str) else dumps(arguments).decode())
    return {"id": dig(call, "id"), "function": {"name": dig(call, "function", "name"), "arguments": as_object or {}}}
