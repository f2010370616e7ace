"""Server-sent events with names, as the Messages and Responses APIs have them."""

from proxy.jsonio import Json, dumps


def named_event(name: str, fields: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), dumps({"type": name} | fields))
