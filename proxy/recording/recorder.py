"""Collects one generation's recording in memory. Where recording is off, none of this runs."""

import sys
from collections.abc import Mapping
from datetime import UTC, datetime

import msgspec

from proxy import __version__
from proxy.apis.base import GenerationJob
from proxy.apis.joined import JoinedReply
from proxy.failure import Failure
from proxy.observe.explain import explain
from proxy.observe.record import CLIENT_LEFT, Record
from proxy.recording.format import Attempt, Choice, ClientOutput, Exchange, Knowledge, Recording, Request, as_text
from proxy.reply.reply import Reply
from proxy.reply.upstream_response import UpstreamResponse
from proxy.request.build import UpstreamRequest
from proxy.request.plan import Plan
from proxy.wire.events import Event, Finish, Writer
from proxy.wire.models import Capabilities, Finding

MOST_BYTES = 2**27  # of one recording
CLIENT_HAS_LEFT = "The client left before it had the whole reply."


class WatchedWriter:
    """Watches what goes to a client API's writer, so that two replies can be compared whatever their ids and chunks."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self.content_type = writer.content_type
        self._finishes: dict[int, str] = {}  # by choice
        self._joined: JoinedReply | None = JoinedReply(sys.maxsize)

    def write(self, event: Event) -> bytes:
        if isinstance(event, Finish):
            self._finishes[event.choice] = event.reason
        if self._joined:
            self._joined.add(event)
        return self._writer.write(event)

    def end(self, failure: Failure | None) -> bytes:
        return self._writer.end(failure)

    def ping(self) -> bytes:
        return self._writer.ping()

    def forget(self) -> None:
        """Drops the reply that it has joined so far, and joins no more."""
        self._joined = None

    def got(self, error: str | None) -> ClientOutput:
        """Gives what the client has got so far, with the error that it was told, if any."""
        joined = sorted(self._joined.choices.items()) if self._joined else []
        choices = []
        for number, choice in joined:
            calls = [(call.name, call.arguments) for call in choice.calls]
            choices.append(Choice(choice.reasoning.text(), choice.answer.text(), calls, self._finishes.get(number)))
        return ClientOutput(choices, error)


def recorded_request(record: Record, path: str, headers: Mapping[str, str], body: bytes, job: GenerationJob) -> Request:
    """Takes from a client's request what a replay needs. Of two headers, only their presence is kept."""
    kept = {"User-Agent": headers.get("User-Agent", "")}
    kept |= {name: "" for name in ("X-Codex-Turn-Metadata", "X-Initiator") if name in headers}
    return Request(
        path=path,
        client_path=record.path,
        profile=record.profiles.of_client,
        key_profile=record.profiles.of_key,
        headers=kept,
        body=as_text(body),
        model=job.body.model,
        upstream_path=job.target.partition("?")[0],
    )


class RecordedReply(Reply):
    """A `Reply` that keeps all that goes in and out of it. The server uses it where recording is on.

    Each override notes its step, and leaves the work to `Reply`. `replay.py` later takes the same steps.
    """

    def __init__(self, plan: Plan, writer: Writer, record: Record, request: Request) -> None:
        self._watched = WatchedWriter(writer)
        super().__init__(plan, self._watched, record.stats)
        self._record = record
        self._request = request
        self._time = datetime.now(UTC).isoformat(timespec="milliseconds")
        self._attempts: list[Attempt] = []
        self._exchanges: list[tuple[Exchange, bytearray]] = []
        self._sent_bytes = bytearray()
        self.size = len(request.body)  # past MOST_BYTES, nothing more is kept

    def begin_at(self, capabilities: Capabilities) -> None:
        knowledge = Knowledge(capabilities.reasoning_field, capabilities.refuses_tools)
        self._attempts.append(Attempt(self._record.upstream or "", msgspec.to_builtins(capabilities), knowledge))
        super().begin_at(capabilities)

    def begin_try(self, request: UpstreamRequest, finding: Finding) -> UpstreamResponse:
        exchange = Exchange(as_text(self._if_there_is_room(request.body)), finding=finding)
        self._attempts[-1].exchanges.append(exchange)
        self._exchanges.append((exchange, bytearray()))
        return super().begin_try(request, finding)

    def feed(self, response: UpstreamResponse, data: bytes) -> None:
        exchange, reply = self._exchanges[-1]
        exchange.status = 200
        exchange.server_name = response.server_name
        reply += self._if_there_is_room(data)
        super().feed(response, data)

    def end_body(self, response: UpstreamResponse, *, body_complete: bool) -> None:
        exchange, _ = self._exchanges[-1]
        exchange.status = 200
        exchange.end = "complete" if body_complete else "broken_off"
        super().end_body(response, body_complete=body_complete)

    def end_try(self, failure: Failure | None = None) -> None:
        exchange, reply = self._exchanges[-1]
        exchange.late_finding = self._response.late_finding if self._response else None
        exchange.was_crowded_out = bool(failure and failure.is_crowded_out)
        if failure and exchange.status is None:
            if failure.raw_report is None:
                exchange.error = failure.message
            else:
                exchange.status = failure.status
                exchange.end = "complete"
                reply += failure.raw_report
        super().end_try(failure)

    def take_output(self) -> bytes:
        output = super().take_output()
        self._sent_bytes += self._if_there_is_room(output)
        return output

    def recording(self, error_body: bytes | None) -> Recording:
        """Makes the recording once the request has ended.

        `error_body` is that of an HTTP error which took the reply's place.
        """
        for exchange, reply in self._exchanges:
            exchange.reply = as_text(reply)
        if error_body is not None:
            self._watched.forget()
        transcripts = self._record.stats.transcripts
        why = explain(self._record.stats)
        if self._record.status == CLIENT_LEFT:
            why.append(CLIENT_HAS_LEFT)
        return Recording(
            written_by=f"think-proxy {__version__}",
            time=self._time,
            request=self._request,
            attempts=self._attempts,
            response=as_text(error_body or self._sent_bytes),
            got=self._watched.got(transcripts.client_error if transcripts else None),
            why=why,
            record=self._record.summary(),
        )

    def _if_there_is_room(self, data: bytes) -> bytes:
        """Counts the data, and gives it back to be kept, or gives nothing once the recording is too large."""
        self.size += len(data)
        if self.size <= MOST_BYTES:
            return data
        self._watched.forget()
        return b""
