"""OpenAI's chat completions, text completions and model list. Its error shape is also the proxy's default."""

from collections.abc import Callable

from proxy.apis.base import Answer, ClientApi, Endpoint, GenerationJob, Services
from proxy.apis.openai.errors import error_body
from proxy.apis.openai.stream import ChatStream, TextStream
from proxy.apis.openai.whole import WholeChat, WholeText
from proxy.jsonio import Json
from proxy.wire.dialects import CHAT, COMPLETIONS, UNTRANSLATED, Dialect
from proxy.wire.events import Writer, WriterOptions
from proxy.wire.models import Model, find_model

NewWriter = Callable[[WriterOptions], Writer]


def untranslated(dialect: Dialect, streamed: NewWriter, whole: NewWriter, *, fills_middle: bool = False) -> Endpoint:
    """Makes the endpoint for a client that speaks the upstream's own dialect."""
    needs = UNTRANSLATED._replace(fills_middle=fills_middle)

    def new_writer(options: WriterOptions) -> Writer:
        return streamed(options) if options.stream else whole(options)

    async def generate(services: Services) -> Answer:
        return GenerationJob(dialect, services.target, await services.body(), new_writer, needs)

    return Endpoint(generate, "POST")


async def _model_list(services: Services) -> Answer:
    if not services.merges_models:
        return None
    return {"object": "list", "data": list(map(_entry, (await services.models()).values()))}


async def _one_model(services: Services) -> Answer:
    if not services.merges_models:
        return None
    name = services.path[len("/v1/models/") :]
    if model := find_model(await services.models(), name):
        return _entry(model)
    services.refuse_if_limited(name)
    return None


async def _list_without_a_version(services: Services) -> Answer:
    """Answers llama-server's /models. A router's has more than ours, so it is relayed unless it must be filtered."""
    return await _model_list(services) if services.has_limited_key else None


def _entry(model: Model) -> Json:
    return {"object": "model", "created": 0, "owned_by": model.upstream, **model.entry, "id": model.name}


_CHAT = untranslated(CHAT, ChatStream, WholeChat)
_COMPLETIONS = untranslated(COMPLETIONS, TextStream, WholeText)
API = ClientApi(
    name="openai",
    endpoints={
        CHAT.path: _CHAT,
        COMPLETIONS.path: _COMPLETIONS,
        # Servers have these under further bases too, such as /v3 and /api/v0.
        "*/chat/completions": _CHAT,
        "*/v[0-9]/completions": _COMPLETIONS,
        "/v1/models": Endpoint(_model_list, "GET", label="discovery"),
        "/models": Endpoint(_list_without_a_version, "GET"),
        "/v1/models/*": Endpoint(_one_model, "GET", label="discovery"),
    },
    error=error_body,
)
