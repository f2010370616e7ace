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
from proxy.wire.dialects import CHAT, CHAT_PATH, ClientNeeds

_COUNT_PATH = "/v1/messages/count_tokens"
_COUNT_PATIENCE_SECONDS = 5  # a server that works on one request at a time would make the client wait for a generation


async def _message(services: Services) -> Answer:
    chat, switch, has_images = translate(await services.body())
    needs = ClientNeeds(switch=switch, has_images=has_images, reports_stop_string=True)
    return GenerationJob(CHAT, CHAT_PATH, Body(dict(chat)), partial(new_writer, chat), needs)


async def _count_tokens(services: Services) -> Answer:
    body = await services.body()
    chat = translate(body).chat
    with contextlib.suppress(Failure):
        count = dig(await services.ask_about_chat(_COUNT_PATH, body, _COUNT_PATIENCE_SECONDS), "input_tokens")
        if type(count) is int:
            return {"input_tokens": count}
    return {"input_tokens": estimate_prompt_tokens(chat)}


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
