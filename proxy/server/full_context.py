"""Completes the refusal of a server that loads a model as it is asked to: Ollama says only that the context is full."""

from msgspec.structs import replace

from proxy.agents.warnings import how_to_raise_context
from proxy.config.schema import Upstream
from proxy.failure import Failure
from proxy.jsonio import dumps
from proxy.observe.log import log
from proxy.request.build import UpstreamRequest
from proxy.server.client_request import ClientRequest


async def with_context_and_advice(
    refusal: Failure, request: ClientRequest, upstream: Upstream, model: str, refused: UpstreamRequest
) -> Failure:
    """Returns the same refusal with the context's size, by which agents compact, and with the way to raise it.

    The log and the status page are told too, unless only a retry was too long.
    """
    known = await request.upstreams.capabilities.for_request(upstream, model, request.credentials, anew=True)
    context = known.loaded_context or refused.context or known.context
    if refused.context and refused.context != known.context_to_ask_for:
        advice = "To raise it, raise `num_ctx` in the client."
    else:
        advice = how_to_raise_context(replace(known, context=context))
    if not refused.retries:
        request.upstreams.overflows.note(upstream, known.name, context, advice)
        event = "a prompt is too long for the context, so it is refused"
        log.warning(event, id=request.record.id, model=model[:200], context=context, advice=advice)
    counts = {}
    message = advice
    if context:  # all that is known of the prompt is that it is longer
        counts = {"n_prompt_tokens": context + 1, "n_ctx": context}
        message = f"The prompt may have many more, since the server does not say. {advice}"
    failure = Failure.reported(dumps({"message": message, "code": "context_length_exceeded", **counts}), 400)
    failure.upstream_words = refusal.upstream_words
    return failure
