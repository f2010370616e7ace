"""Changes a chat request that its template or server has refused (docs/mends.md). `table.py` lists every mend.

No mend loses or reorders text. None depends on what comes later in the conversation, so its beginning stays the same
from turn to turn, and with that in the server's prompt cache.
"""
