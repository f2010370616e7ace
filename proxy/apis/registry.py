"""Which API a path belongs to."""

from proxy.apis import llama, ollama, openai
from proxy.apis.base import ClientApi, Endpoint

_APIS = (openai.API, llama.API, ollama.API)

_BY_PATH = {path: (api, endpoint) for api in _APIS for path, endpoint in api.endpoints.items()}
_BY_BEGINNING: list[tuple[str, tuple[ClientApi, Endpoint | None]]] = [
    *((path, found) for path, found in _BY_PATH.items() if path.endswith("/")),
    *((path, (api, None)) for api in _APIS for path in api.error_paths),
]


def find(path: str) -> tuple[ClientApi, Endpoint | None]:
    """The API in whose shape errors are given, and the endpoint, unless the path is only relayed."""
    if path in _BY_PATH:
        return _BY_PATH[path]
    return next((found for beginning, found in _BY_BEGINNING if f"{path}/".startswith(beginning)), (openai.API, None))
