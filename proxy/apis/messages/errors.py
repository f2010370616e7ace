"""Anthropic's error shape."""

from proxy.failure import Failure
from proxy.jsonio import Json

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def error_body(failure: Failure) -> Json:
    is_the_requests_fault = failure.status < 500 or failure.is_full_context
    kind = _TYPES.get(failure.status, "invalid_request_error" if is_the_requests_fault else "api_error")
    return {"type": "error", "error": {"type": kind, "message": failure.message}}
