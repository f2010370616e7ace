"""OpenAI's Responses API, which Codex speaks, translated to chat completions."""

from functools import partial

from proxy.apis.base import Answer, ClientApi, Endpoint, GenerationJob, Services
from proxy.apis.responses.request import translate
from proxy.apis.responses.writer import ResponseWriter, error_body
from proxy.wire.body import Body
from proxy.wire.dialects import CHAT, CHAT_PATH, ClientNeeds


async def _response(services: Services) -> Answer:
    translation = translate(await services.body())
    user_agent = "codex" if "X-Codex-Turn-Metadata" in services.headers else services.headers.get("User-Agent", "")
    writer = partial(ResponseWriter, translation, user_agent)
    needs = ClientNeeds(has_images=translation.has_images)
    return GenerationJob(CHAT, CHAT_PATH, Body(dict(translation.chat)), writer, needs)


_ENDPOINT = Endpoint(_response, "POST", label="responses", upstream_may_have_it=True)
API = ClientApi(
    name="responses",
    endpoints={"/v1/responses": _ENDPOINT, "/responses": _ENDPOINT},
    error=error_body,
    full_context_status=400,
)
