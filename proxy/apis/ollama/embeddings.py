"""/api/embed and the older /api/embeddings, from the upstream's /v1/embeddings."""

from typing import Any

import msgspec

from proxy.apis.base import Answer, Services
from proxy.apis.ollama.discovery import known_name, required_model
from proxy.failure import Failure
from proxy.jsonio import Json, dig
from proxy.wire.body import Body

_PATH = "/v1/embeddings"


class _Request(msgspec.Struct):
    input: str | list[str] | None = None
    prompt: str | None = None  # the older call's
    dimensions: int | None = None


class _Entry(msgspec.Struct):
    embedding: list[float]
    index: int = 0


class _Result(msgspec.Struct):
    """The upstream's answer, in OpenAI's shape."""

    data: list[_Entry]
    usage: Any = None


async def embed(services: Services) -> Answer:
    """Answers /api/embed, which takes one text or several."""
    body = await services.body()
    request = body.read_as(_Request)
    texts = [request.input] if request.input and isinstance(request.input, str) else list(request.input or [])
    return await _embeddings(services, body, texts, request.dimensions)


async def embed_one(services: Services) -> Answer:
    """Answers the older /api/embeddings, which takes one text and gives one vector."""
    body = await services.body()
    prompt = body.read_as(_Request).prompt
    vectors = (await _embeddings(services, body, [prompt] if prompt else [], None))["embeddings"]
    return {"embedding": vectors[0] if vectors else []}


async def _embeddings(services: Services, body: Body, texts: list[str], dimensions: int | None) -> Json:
    model = await known_name(services, required_model(body.model), _PATH)
    if not texts:
        return {"model": model, "embeddings": []}
    request = {"model": model, "input": texts} | ({"dimensions": dimensions} if dimensions else {})
    try:
        result = msgspec.convert(await services.run_model(_PATH, Body(request)), _Result)
    except msgspec.ValidationError as error:
        raise Failure.unreadable(f"it is not a list of embeddings: {error}") from None
    if len(result.data) != len(texts):
        raise Failure.unreadable(f"it has {len(result.data)} embeddings for {len(texts)} inputs")
    vectors = [entry.embedding for entry in sorted(result.data, key=lambda entry: entry.index)]
    return {"model": model, "embeddings": vectors, "prompt_eval_count": dig(result.usage, "prompt_tokens") or 0}
