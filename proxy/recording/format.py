"""A recording's file. Every later release must read it, so a field may be added, with a default, but never changed."""

import json
from typing import Literal

import msgspec
from msgspec import Struct

from proxy.jsonio import Json, dig
from proxy.wire.models import Finding
from proxy.wire.servers import ServerName

VERSION = 1


class Request(Struct):
    """The client's request. It has only the headers that a rule reads, and no query, which may hold a key."""

    path: str  # as it was resolved
    client_path: str
    profile: str | None
    headers: dict[str, str]
    body: str
    model: str  # this and the next are what the translation came to; for Ollama's API, that took the model lists
    upstream_path: str
    key_profile: str | None = None  # it lay on top of `profile`


class Exchange(Struct):
    """One request to an upstream, and what came back."""

    request: str
    status: int | None = None  # None if no response came
    reply: str = ""  # raw
    end: Literal["complete", "broken_off", "unread"] = "unread"  # unread: the proxy stopped reading first
    error: str | None = None  # why no response came
    server_name: ServerName = "other"  # as the response's header says
    finding: Finding | Literal["likely"] | None = None  # how its reply was expected to begin. `likely` means `failed`
    late_finding: Finding | None = None  # what a probe found after its reply was cut before any tag
    was_crowded_out: bool = False  # its full context was shared with other requests


class Knowledge(Struct):
    """What earlier replies had shown of the model."""

    reasoning_field: str | None = None
    refuses_tools: bool = False


class Attempt(Struct):
    """All that went on at one upstream. After a failover, a recording has several."""

    upstream: str  # its name in the config
    capabilities: Json = msgspec.field(name="traits")  # what it had reported of the model
    knowledge: Knowledge
    exchanges: list[Exchange] = []


class Choice(Struct):
    """One of the reply's choices, joined into whole texts."""

    reasoning: str
    answer: str
    calls: list[tuple[str, str]]  # the name, and the arguments
    finish: str | None  # None if the client left first


class ClientOutput(Struct):
    """What the client got, whatever its API."""

    choices: list[Choice]
    error: str | None


class Recording(Struct, kw_only=True):
    """One file: the client's request, every exchange with an upstream, and what the client got."""

    version: int = VERSION
    written_by: str
    time: str
    request: Request
    attempts: list[Attempt]
    response: str  # the bytes that the client got, without pings
    got: ClientOutput
    why: list[str]
    record: Json  # the request's line in the log


class Unreadable(Exception):
    """A file cannot be replayed. The exception's text says why, as the end of a sentence."""


def as_text(data: bytes | bytearray) -> str:
    """Decodes bytes so that `as_bytes` can restore them: one that is not UTF-8 is kept as a lone surrogate."""
    return data.decode(errors="surrogateescape")


def as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def decode(data: bytes) -> Recording:
    """Reads a file of this or any earlier release. Raises Unreadable."""
    try:
        document = json.loads(data)
        version = dig(document, "version")
        if type(version) is not int:
            raise Unreadable("it is no recording, since it has no `version`")
        if version > VERSION:
            raise Unreadable(f"its format is version {version}, which takes a later think-proxy")
        return _with_server_names(_with_findings(msgspec.convert(document, Recording)), document)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise Unreadable(f"it is damaged: {error}") from None


def _with_findings(recording: Recording) -> Recording:
    """Fills in the findings. The first files of version 1 have only the `belief` of the first reply."""
    belief = recording.record.get("belief")
    finding: Finding = "failed"
    if belief == "opened":
        finding = "opened"
    elif belief == "plain":
        finding = "none"
    for attempt in recording.attempts:
        for exchange in attempt.exchanges:
            exchange.finding = exchange.finding or finding
    return recording


def _with_server_names(recording: Recording, document: Json) -> Recording:
    """Fills in the servers' names, where earlier files of version 1 have a flag for llama-server.

    Ollama was then asked as any other server is, so it needs no name.
    """
    for attempt, stored in zip(recording.attempts, document["attempts"], strict=True):
        if attempt.capabilities.get("is_llama_server"):
            attempt.capabilities["server_name"] = "llama-server"
        for exchange, stored_exchange in zip(attempt.exchanges, stored.get("exchanges", ()), strict=True):
            if stored_exchange.get("is_from_llama_server"):
                exchange.server_name = "llama-server"
    return recording
