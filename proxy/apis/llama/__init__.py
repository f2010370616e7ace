"""llama-server's own text routes. They borrow OpenAI's framing and error shape, as the server does."""

from proxy.apis.base import ClientApi, refusing
from proxy.apis.llama.writers import NativeStream, WholeNative
from proxy.apis.openai import untranslated
from proxy.apis.openai.errors import error_body
from proxy.wire.dialects import NATIVE

_NATIVE = untranslated(NATIVE, NativeStream, WholeNative)
API = ClientApi(
    name="llama",
    endpoints={
        "/completion": _NATIVE,
        "/completions": _NATIVE,
        "/infill": untranslated(NATIVE, NativeStream, WholeNative, fills_middle=True),
        "/v1/stream/*": refusing(404, "The proxy does not replay streams, since a replay would bypass its rules"),
    },
    error=error_body,
)
