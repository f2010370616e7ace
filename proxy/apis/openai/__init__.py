"""OpenAI's chat completions, text completions and model list. Its error shape is also the proxy's default."""

from collections.abc import Callable

from proxy.apis.base import Answer, ClientApi, Endpoint, GenerationJob, Services
from proxy.apis.openai.errors import error_body
from proxy.apis.openai.stream import ChatStream, TextStream
from proxy.apis.openai.whole import WholeChat, WholeText
from proxy.wire.dialects import CHAT, CHAT_PATH, COMPLETIONS, Dialect
from proxy.wire.events import Writer, WriterOptions

NewWriter = Callable[[WriterOptions], Writer]


def untranslated(dialect: Dialect, streamed: NewWriter, whole: NewWriter) -> Endpoint:
    """For a client that speaks the upstream's own dialect."""

    def new_writer(options: WriterOptions) -> Writer:
        return streamed(options) if options.stream else whole(options)

    async def generate(services: Services) -> Answer:
        return GenerationJob(
            dialect, services.path + services.query, await services.body(), new_writer, is_translated=False
        )

    return Endpoint(generate, "POST")


async def _model_list(services: Services) -> Answer:
    if not services.merges_models:
        return None
    models = (await services.models()).values()
    data = [{"object": "model", "created": 0, "owned_by": m.upstream, **m.entry, "id": m.name} for m in models]
    return {"object": "list", "data": data}


_CHAT = untranslated(CHAT, ChatStream, WholeChat)
API = ClientApi(
    name="openai",
    endpoints={
        CHAT_PATH: _CHAT,
        "/chat/completions": _CHAT,
        "/v1/completions": untranslated(COMPLETIONS, TextStream, WholeText),
        "/v1/models": Endpoint(_model_list, "GET", label="discovery"),
    },
    error=error_body,
)
