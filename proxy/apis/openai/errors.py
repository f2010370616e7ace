"""OpenAI's error shape."""

from proxy.failure import Failure
from proxy.jsonio import Json

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 503: "unavailable_error"}


def error_body(failure: Failure) -> Json:
    kind = _TYPES.get(failure.status, "invalid_request_error" if failure.status < 500 else "server_error")
    return {"error": {"type": kind, "code": failure.status, **failure.fields, "message": failure.message}}
