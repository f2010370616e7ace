"""Keeps Ollama from cutting a conversation in silence.

Where one does not fit the context, Ollama leaves out its oldest messages, the user's task first, and answers as usual.
So it is first asked to show the prompt that it would make, with a short marker as the oldest message. If the marker
is there, so is all the rest.
"""

import secrets

from proxy.agents.warnings import how_to_raise_context
from proxy.config.schema import Upstream
from proxy.failure import Failure
from proxy.jsonio import Json, decoded, dig
from proxy.observe.log import log
from proxy.request.build import UpstreamRequest
from proxy.request.plan import Plan
from proxy.request.prompt_size import least_tokens
from proxy.server.client_request import ClientRequest
from proxy.wire.body import Body
from proxy.wire.dialects import CHAT, CHAT_PATH

_SMALLEST_CONTEXT = 2048  # tokens, for a model whose own is not known yet
_MOST_TOKENS_FOR_A_BYTE = 2  # with what the template adds


async def check_fit(request: ClientRequest, upstream: Upstream, plan: Plan, about_to_send: UpstreamRequest) -> None:
    """Raises the error for a full context, so that an agent compacts. A plain chat is only counted: it cannot."""
    cache = request.upstreams.traits
    if plan.dialect is not CHAT or not (traits := cache.latest(upstream, plan.model)) or not traits.is_ollama:
        return
    if about_to_send.retries and not plan.may_have_tool_results:
        return
    data, context = about_to_send.encoded_body(), traits.context if traits.is_loaded else None
    if len(data) * _MOST_TOKENS_FOR_A_BYTE < (context or _SMALLEST_CONTEXT):
        return
    fits = await _fits(request, upstream, Body(data))
    if fits:
        return
    traits = await cache.for_request(upstream, plan.model, request.credentials, anew=True)  # it is loaded by now
    tokens = least_tokens(plan.body)
    if fits is None and not (traits.is_ollama and traits.context and tokens > traits.context):
        return
    advice = how_to_raise_context(traits)
    if not about_to_send.retries:
        request.upstreams.note_overflow(upstream, traits)
        event = "Ollama would cut a prompt, so it is refused" if plan.may_have_tool_results else "Ollama cut a prompt"
        log.warning(event, id=request.record.id, model=plan.model[:200], context=traits.context, advice=advice)
    if plan.may_have_tool_results:
        counts = {"n_prompt_tokens": max(tokens, traits.context + 1), "n_ctx": traits.context} if traits.context else {}
        message = f"That count is a low estimate. Ollama would cut the conversation to fit its context. {advice}"
        failure = Failure.reported({"message": message, "code": "context_length_exceeded", **counts}, 400)
        failure.upstream_words = None
        raise failure


async def _fits(request: ClientRequest, upstream: Upstream, body: Body) -> bool | None:
    """None if Ollama does not show it."""
    marker, messages = {"role": "user", "content": secrets.token_hex(5)}, body.objects("messages")
    oldest = next((n for n, one in enumerate(messages) if decoded(one.get("role")) != "system"), len(messages))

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
    # Some templates show no earlier message, however short the conversation.
    short = {"model": body.model, "messages": [marker, {"role": "user", "content": "Hi"}]}
    return False if await shows_marker(short) else None
