"""Anthropic's Messages API, which Claude Code speaks, translated to chat completions."""

import contextlib
from functools import partial

from proxy.apis.base import Answer, ClientApi, Endpoint, GenerationJob, Services
from proxy.apis.messages.request import translate
from proxy.apis.messages.writer import error_body, new_writer
from proxy.apis.token_counts import estimate_prompt_tokens
from proxy.failure import Failure
from proxy.jsonio import dig
from proxy.wire.body import Body
from proxy.wire.dialects import CHAT, CHAT_PATH

_COUNT_PATH = "/v1/messages/count_tokens"
_COUNT_PATIENCE_SECONDS = 5  # a server that works on one request at a time would make the client wait for a generation


async def _message(services: Services) -> GenerationJob:
    chat, needs = translate(await services.body())
    return GenerationJob(CHAT, CHAT_PATH, Body(dict(chat)), partial(new_writer, chat), needs)


async def _count_tokens(services: Services) -> Answer:
    """A server's own count is of the request as it came, so it is scaled by what the rules make of that."""
    job = await _message(services)
    sent, count = await services.count_prompt(job, _COUNT_PATIENCE_SECONDS)
    if count is None:
        count = estimate_prompt_tokens(sent)
        with contextlib.suppress(Failure):
            answer = await services.ask_about_chat(_COUNT_PATH, await services.body(), _COUNT_PATIENCE_SECONDS)
            if type(own_count := dig(answer, "input_tokens")) is int:
                count = own_count * count // estimate_prompt_tokens(job.body.without())
    return {"input_tokens": count}


API = ClientApi(
    name="messages",
    endpoints={
        "/v1/messages": Endpoint(_message, "POST", label="messages", upstream_may_have_it=True),
        _COUNT_PATH: Endpoint(_count_tokens, "POST", label="messages", upstream_may_have_it=True),
    },
    error=error_body,
    error_paths=("/v1/messages/",),
    full_context_status=400,
)
