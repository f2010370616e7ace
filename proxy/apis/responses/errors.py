"""OpenAI's error shape, with the codes that Codex acts on."""

from proxy.apis.openai import errors
from proxy.failure import Failure
from proxy.jsonio import Json


def error_code(failure: Failure) -> str:
    """In a stream, Codex asks again after every code but the first two."""
    if failure.is_full_context:
        return "context_length_exceeded"
    if failure.status in (400, 413, 422):
        return "invalid_prompt"
    return "rate_limit_exceeded" if failure.status == 429 else "server_error"


def error_body(failure: Failure) -> Json:
    error = errors.error_body(failure)["error"]
    own_code = error["code"] if isinstance(error["code"], str) else None
    return {"error": {"param": None} | error | {"code": error_code(failure) if failure.is_full_context else own_code}}
