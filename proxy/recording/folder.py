"""Writes recordings into their folder, in a thread of its own, and keeps them within their limit."""

import heapq
import json
import os
import re
from collections import deque
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from proxy.config.schema import Config
from proxy.observe.log import log
from proxy.recording.format import Recording
from proxy.recording.recorder import MOST_BYTES, RecordedReply
from proxy.recording.redaction import without_keys

_OWN_NAME = re.compile(r"think-proxy-\d{8}T\d{9}Z-[0-9a-f]{12}\.json")  # so that their order is their age
_MOST_WAITING_BYTES = 2 * MOST_BYTES


class RecordingWriter:
    """Queues recordings for the disk. `server/app.py` calls `keep` when a recorded request has ended.

    Recording must never slow or fail a request, so one that cannot be kept only brings a warning in the log.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)  # it starts with the first recording
        self._waiting: deque[tuple[Future[None], int]] = deque()  # each with its size
        self._index: _Index | None = None  # only the thread uses it

    def keep(self, reply: RecordedReply, error_body: bytes | None, config: Config, keys: Collection[str]) -> None:
        """Hands a reply's recording to the thread, and returns at once. `keys` are masked in the file."""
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
            if not self._index or self._index.folder != folder:
                self._index = _Index(folder)
            self._waiting.append((self._thread.submit(_write, recording, self._index, limit, keys), reply.size))

    def close(self) -> None:
        """Waits until all are written."""
        self._thread.shutdown()


def _write(recording: Recording, index: "_Index", limit: int, keys: Collection[str]) -> None:
    """Runs in the thread: masks the keys, deletes the oldest recordings to make room, and writes the file."""
    folder = index.folder
    document = without_keys(recording, keys)
    if document is None:
        return _warn(recording, "the model wrote a key over several events, where it cannot be masked")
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


class _Index:
    """The names and sizes of the recordings in a folder, which is read again only if someone else has changed it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: list[tuple[str, int]] = []  # a heap of names and sizes, the oldest first
        self._bytes = 0
        self._changed_at: int | None = None

    def make_room(self, most_bytes: int) -> None:
        """Deletes the oldest recordings until the rest have at most this size. It touches no other file."""
        if self.folder.stat().st_mtime_ns != self._changed_at:
            with os.scandir(self.folder) as entries:
                named = [entry for entry in entries if _OWN_NAME.fullmatch(entry.name)]
                own = [entry for entry in named if entry.is_file(follow_symlinks=False)]
                self._files = sorted((entry.name, entry.stat().st_size) for entry in own)
            self._bytes = sum(size for _, size in self._files)
        while self._files and self._bytes > most_bytes:
            name, size = heapq.heappop(self._files)
            (self.folder / name).unlink(missing_ok=True)
            self._bytes -= size

    def add(self, name: str, size: int) -> None:
        """Notes a file that was just written, so that this change of the folder is not taken for another's."""
        heapq.heappush(self._files, (name, size))
        self._bytes += size
        self._changed_at = self.folder.stat().st_mtime_ns


def _write_for_its_owner(file: Path, data: bytes) -> None:
    """Writes a file that only its owner can read, and that gets its name only once it is whole."""
    partial = file.with_suffix(".part")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as opened:
            opened.write(data)
        partial.rename(file)
    finally:
        partial.unlink(missing_ok=True)


def _warn(recording: Recording, problem: str) -> None:
    log.warning("a request was not recorded", id=recording.record["id"], problem=problem)
