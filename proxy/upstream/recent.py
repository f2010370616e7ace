"""A table that clients can add keys to, and that must not grow without end."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")
MOST_ENTRIES = 1024


class Recent(Generic[T]):
    """A mapping of limited size, in which the entry that was used least recently makes room for a new one."""

    def __init__(self, size: int | None = None) -> None:
        self._size = size
        self._entries: OrderedDict[Hashable, T] = OrderedDict()
        self.clear = self._entries.clear

    def get(self, key: Hashable) -> T | None:
        if (value := self._entries.get(key)) is not None:
            self._entries.move_to_end(key)
        return value

    def put(self, key: Hashable, value: T) -> None:
        self._entries[key] = value
        self._entries.move_to_end(key)
        if len(self._entries) > (self._size or MOST_ENTRIES):
            self._entries.popitem(last=False)

    def forget_upstream(self, url: str) -> None:
        """Drops the entries whose key is a tuple that begins with this URL."""
        for key in [key for key in self._entries if isinstance(key, tuple) and key[0] == url]:
            del self._entries[key]
