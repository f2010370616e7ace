"""Whether a prompt fits a server that would cut it in silence, as Ollama does (rule F4)."""

from proxy.failure import Failure
from proxy.jsonio import decoded, dig, dumps
from proxy.request.mends.content import parts_of
from proxy.text.runaway import BYTES_PER_TOKEN
from proxy.wire.body import Body
from proxy.wire.models import RAISE_OLLAMAS_CONTEXT


def least_tokens(body: Body) -> int:
    """Few prompts have fewer. Images and earlier reasoning are left out, since a template may not show them."""
    size = len(dumps(body.get("tools")))
    for message in body.objects("messages"):
        texts = [dig(part, "text") for part in parts_of(decoded(message.get("content")))]
        texts += [dig(call, "function", "arguments") for call in parts_of(decoded(message.get("tool_calls")))]
        size += sum(len(text.encode(errors="replace")) for text in texts if isinstance(text, str))
    return size // BYTES_PER_TOKEN


def would_be_cut(tokens: int, context: int) -> Failure:
    """It is worded as a server's own refusal, so that clients compact."""
    message = f"That is a low estimate. Ollama would cut it; to raise its context, {RAISE_OLLAMAS_CONTEXT}."
    counts = {"n_prompt_tokens": tokens, "n_ctx": context}
    failure = Failure.reported({"message": message, "code": "context_length_exceeded", **counts}, 400)
    failure.upstream_words = None
    return failure


def was_cut(prompt_tokens: int, least: int, context: int) -> bool:
    """Ollama fills the context with the end of a long message, or leaves out whole messages."""
    return prompt_tokens >= context or 0 < prompt_tokens < least // 2
