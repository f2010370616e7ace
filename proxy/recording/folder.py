"""Writes recordings into their folder, in a thread of its own, and keeps them within their limit."""

import heapq
import json
import os
import re
from collections import defaultdict, deque
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

import msgspec

from proxy.config.schema import Config
from proxy.observe.log import log
from proxy.recording.format import Recording
from proxy.recording.recorder import MOST_BYTES, RecordedReply
from proxy.upstream.masking import KeyMask, key_mask

_OWN_NAME = re.compile(r"think-proxy-\d{8}T\d{9}Z-[0-9a-f]{12}\.json")  # so that their order is their age
_STRING_FIELD = re.compile(r'"(\w++)"\s*:\s*"((?:[^"\\]++|\\.)*+)"')
_CHOICE = re.compile(r'"index"\s*:\s*(\d+)')
_MOST_WAITING_BYTES = 2 * MOST_BYTES


class RecordingWriter:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)  # it starts with the first recording
        self._waiting: deque[tuple[Future[None], int]] = deque()  # each with its size
        self._index: _Index | None = None  # only the thread uses it

    def keep(self, reply: RecordedReply, error_body: bytes | None, config: Config, keys: Collection[str]) -> None:
        """It returns at once."""
        folder = Path(os.path.expanduser(config.record or ""))  # pathlib's raises for a user who does not exist
        limit = config.limits.recorded_bytes  # for all recordings in the folder together
        while self._waiting and self._waiting[0][0].done():
            self._waiting.popleft()
        recording = reply.recording(error_body)
        if reply.size > MOST_BYTES:
            _warn(recording, f"it is larger than {MOST_BYTES} bytes")
        elif reply.size + sum(size for _, size in self._waiting) > _MOST_WAITING_BYTES:
            _warn(recording, "the disk does not keep up")
        else:
            self._index = self._index if self._index and self._index.folder == folder else _Index(folder)
            self._waiting.append((self._thread.submit(_write, recording, self._index, limit, keys), reply.size))

    def close(self) -> None:
        """Waits until all are written."""
        self._thread.shutdown()


def _write(recording: Recording, index: "_Index", limit: int, keys: Collection[str]) -> None:
    masks, folder = list(map(key_mask, keys)), index.folder
    exchanges = [exchange for attempt in recording.attempts for exchange in attempt.exchanges]
    if any(_spreads_key(exchange.reply, mask) for exchange, mask in product(exchanges, masks)):
        return _warn(recording, "the model wrote a key over several events, where it cannot be masked")
    for exchange, mask in product(exchanges, masks):
        exchange.reply = mask.in_error_events(exchange.reply)
    document = _masked(msgspec.to_builtins(recording), masks)
    data = json.dumps(document, indent=1).encode()
    if len(data) > limit:
        return _warn(recording, f"it is larger than {limit} bytes (limits.recorded_bytes)")
    time = re.sub(r"[-:.]", "", recording.time.partition("+")[0])
    file = folder / f"think-proxy-{time}Z-{recording.record['id']}.json"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        index.make_room(limit - len(data))
        _write_for_its_owner(file, data)
        index.add(file.name, len(data))
    except OSError as error:
        _warn(recording, f"{folder}: {error.strerror}")
    return None


def _masked(value: Any, masks: list[KeyMask]) -> Any:
    if isinstance(value, dict):
        return {name: _masked(member, masks) for name, member in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(item, masks) for item in value]
    for mask in masks if isinstance(value, str) else ():
        value = mask.in_any_text(value)
    return value


def _spreads_key(reply: str, mask: KeyMask) -> bool:
    """Whether the values of one field, joined as a client would join them, spell a key that no single one has."""
    by_field = defaultdict(list)
    for line in mask.in_any_text(reply).split("\n"):
        choice = _CHOICE.search(line)
        for field, text in _STRING_FIELD.findall(line):
            by_field[field, choice[1] if choice else ""].append(text)
            by_field[field, "all"].append(text)  # some servers count their tokens in the index
    return any(mask.in_any_text(text) != text for text in map("".join, by_field.values()))


class _Index:
    """The recordings in a folder. It is read again only if someone else has changed it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: list[tuple[str, int]] = []  # a heap of names and sizes, the oldest first
        self._bytes = 0
        self._changed_at: int | None = None

    def make_room(self, most_bytes: int) -> None:
        if self.folder.stat().st_mtime_ns != self._changed_at:
            with os.scandir(self.folder) as entries:
                own = [one for one in entries if _OWN_NAME.fullmatch(one.name) and one.is_file(follow_symlinks=False)]
                self._files = sorted((one.name, one.stat().st_size) for one in own)
            self._bytes = sum(size for _, size in self._files)
        while self._files and self._bytes > most_bytes:
            name, size = heapq.heappop(self._files)
            (self.folder / name).unlink(missing_ok=True)
            self._bytes -= size

    def add(self, name: str, size: int) -> None:
        heapq.heappush(self._files, (name, size))
        self._bytes, self._changed_at = self._bytes + size, self.folder.stat().st_mtime_ns


def _write_for_its_owner(file: Path, data: bytes) -> None:
    """It gets its name only once it is whole."""
    partial = file.with_suffix(".part")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as opened:
            opened.write(data)
        partial.rename(file)
    finally:
        partial.unlink(missing_ok=True)


def _warn(recording: Recording, problem: str) -> None:
    log.warning("a request was not recorded", id=recording.record["id"], problem=problem)
