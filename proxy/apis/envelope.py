"""Within a block, one event differs from the next only in its text. So a writer encodes the rest just once."""

import secrets

from proxy.jsonio import dumps

SLOT = secrets.token_hex(16)  # stands in for the text; no upstream or client can guess it
_ENCODED_SLOT = dumps(SLOT)


def split_at_slot(event: bytes) -> list[bytes]:
    """`dumps(text).join(parts)` then gives the event for that text."""
    return event.split(_ENCODED_SLOT)
