"""Encodes events. In a block, each differs from the next only in its text, so a writer encodes the rest just once."""

import secrets

from proxy.jsonio import Json, dumps

SLOT = secrets.token_hex(16)  # stands in for the text; no upstream or client can guess it
_ENCODED_SLOT = dumps(SLOT)


def split_at_slot(event: bytes) -> list[bytes]:
    """Splits an encoded event whose text is `SLOT`. `dumps(text).join(parts)` then gives the event for any text."""
    return event.split(_ENCODED_SLOT)


def named_event(name: str, fields: Json) -> bytes:
    """Encodes a server-sent event as the Messages and Responses APIs have it."""
    return b"event: %b\ndata: %b\n\n" % (name.encode(), dumps({"type": name} | fields))
