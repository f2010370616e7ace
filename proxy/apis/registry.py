"""Which API a request belongs to."""

from fnmatch import fnmatchcase

from proxy.apis import llama, messages, ollama, openai, responses
from proxy.apis.base import ClientApi, Endpoint

_APIS = (openai.API, llama.API, messages.API, responses.API, ollama.API)

Found = tuple[ClientApi, Endpoint | None]
_BY_PATH = {path: (api, endpoint) for api in _APIS for path, endpoint in api.endpoints.items()}
_BY_GLOB: list[tuple[str, Found]] = [
    *((path, found) for path, found in _BY_PATH.items() if "*" in path),
    *((f"{path}*", (api, None)) for api in _APIS for path in api.error_paths),
]


def usual_spelling(path: str) -> str:
    """Returns an endpoint's path in lower case, since some servers ignore case. Any other path stays as it is."""
    return path.lower() if path.lower() in _BY_PATH else path


def find(method: str, path: str) -> Found:
    """Returns the API in whose shape errors are given, and the endpoint, or None if the request is only relayed."""
    if path in _BY_PATH and _BY_PATH[path][1].method in (None, method):
        return _BY_PATH[path]
    for glob, (api, endpoint) in _BY_GLOB:
        ending = "/" if glob.endswith("/*") else ""  # so that /a/* matches /a too
        is_match = fnmatchcase(path.lower() + ending, glob)
        if is_match and (endpoint is None or endpoint.method in (None, method)):
            return api, endpoint
    return openai.API, None
