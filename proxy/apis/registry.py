"""Which API a request belongs to."""

from proxy.apis import llama, messages, ollama, openai, responses
from proxy.apis.base import ClientApi, Endpoint

_APIS = (openai.API, llama.API, messages.API, responses.API, ollama.API)

Found = tuple[ClientApi, Endpoint | None]
_BY_PATH = {path: (api, endpoint) for api in _APIS for path, endpoint in api.endpoints.items()}
_BY_BEGINNING: list[tuple[str, Found]] = [
    *((path.removesuffix("*"), found) for path, found in _BY_PATH.items() if path.endswith("/*")),
    *((path, (api, None)) for api in _APIS for path in api.error_paths),
]


def find(method: str, path: str) -> Found:
    """The API in whose shape errors are given, and the endpoint, unless the request is only relayed."""
    if path in _BY_PATH and _BY_PATH[path][1].method in (None, method):
        return _BY_PATH[path]
    return next((found for beginning, found in _BY_BEGINNING if f"{path}/".startswith(beginning)), (openai.API, None))
