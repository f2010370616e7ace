"""Keeps Ollama from cutting a conversation in silence.

Where one does not fit the context, Ollama leaves out its oldest messages, the user's task first, and answers as usual.
So it is first asked to show the prompt that it would make, with a short marker as the oldest message. If the marker
is there, so is all the rest.
"""

import secrets

from proxy.agents.warnings import how_to_raise_context
from proxy.config.schema import Upstream
from proxy.failure import Failure
from proxy.jsonio import Json, decoded, dig, dumps
from proxy.observe.log import log
from proxy.request.build import UpstreamRequest
from proxy.request.mends.messages import parts_of
from proxy.request.plan import Plan
from proxy.server.client_request import ClientRequest
from proxy.text.runaway import BYTES_PER_TOKEN
from proxy.wire.body import Body, role_of
from proxy.wire.dialects import CHAT, CHAT_PATH

_SMALLEST_CONTEXT = 1024  # tokens; a shorter request is never checked
_MOST_TOKENS_FOR_A_BYTE = 2  # with what the template adds


async def check_fit(request: ClientRequest, upstream: Upstream, plan: Plan, about_to_send: UpstreamRequest) -> None:
    """Raises the error for a full context, so that an agent compacts. A plain chat is only counted: it cannot."""
    cache, data = request.upstreams.capabilities, about_to_send.body
    most_tokens = len(data) * _MOST_TOKENS_FOR_A_BYTE
    if plan.dialect is not CHAT or most_tokens < _SMALLEST_CONTEXT or (about_to_send.retries and not plan.tools.in_use):
        return
    model = cache.latest(upstream, plan.model) or await cache.for_request(upstream, plan.model, request.credentials)
    if not model.server.cuts_in_silence or (model.is_loaded and most_tokens < (model.context or 0)):
        return
    fits = await _fits(request, upstream, Body(data))
    if fits:
        return
    model = await cache.for_request(upstream, plan.model, request.credentials, anew=True)  # it is loaded by now
    tokens = _least_tokens(plan.body)
    if fits is None and not (model.server.cuts_in_silence and model.context and tokens > model.context):
        return
    advice = how_to_raise_context(model)
    if not about_to_send.retries:
        request.upstreams.note_overflow(upstream, model)
        event = "Ollama would cut a prompt, so it is refused" if plan.tools.in_use else "Ollama cut a prompt"
        log.warning(event, id=request.record.id, model=plan.model[:200], context=model.context, advice=advice)
    if plan.tools.in_use:
        counts = {"n_prompt_tokens": max(tokens, model.context + 1), "n_ctx": model.context} if model.context else {}
        message = f"That count is a low estimate. Ollama would cut the conversation to fit its context. {advice}"
        failure = Failure.reported({"message": message, "code": "context_length_exceeded", **counts}, 400)
        failure.upstream_words = None
        raise failure


async def _fits(request: ClientRequest, upstream: Upstream, body: Body) -> bool | None:
    """None if Ollama does not show it."""
    marker, messages = {"role": "user", "content": secrets.token_hex(5)}, body.objects("messages")
    oldest = next((n for n, one in enumerate(messages) if role_of(one) != "system"), len(messages))

    async def shows_marker(fields: Json) -> bool | None:
        fields |= {"_debug_render_only": True, "stream": False, "max_tokens": 1}
        try:
            answer = await request.json_answer(upstream, CHAT_PATH, Body(fields))
        except Failure:  # the request itself will meet the same error
            return None
        prompt = dig(answer, "_debug_info", "rendered_template")
        return marker["content"] in prompt if isinstance(prompt, str) else None

    marked = body.without("stream_options") | {"messages": [*messages[:oldest], marker, *messages[oldest:]]}
    if (fits := await shows_marker(marked)) is not False:
        return fits
    # Some templates leave out an earlier message however short the conversation, so a short one is tried too.
    short = [{"role": role_of(m), "content": "Hi" if decoded(m.get("content")) else ""} for m in messages[oldest:][:3]]
    return False if await shows_marker({"model": body.model, "messages": [marker, *short]}) else None


def _least_tokens(body: Body) -> int:
    """Few prompts have fewer. Images and earlier reasoning are left out, since a template may not show them."""
    size = len(dumps(body.get("tools")))
    for message in body.objects("messages"):
        texts = [dig(part, "text") for part in parts_of(decoded(message.get("content")))]
        texts += [dig(call, "function", "arguments") for call in parts_of(decoded(message.get("tool_calls")))]
        size += sum(len(text.encode(errors="replace")) for text in texts if isinstance(text, str))
    return size // BYTES_PER_TOKEN
