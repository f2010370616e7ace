"""Runs a recording through a config's rules. Its replies stand in for the upstream, so there is no I/O.

The client's request is translated and planned anew, and a `Reply` is driven as the server would drive it. Other rules
may ask the upstream other things, which the recording cannot answer for certain:

    The rules now make                      It is answered by           With a caveat
    --------------------------------------  --------------------------  -------------
    A request that was recorded             That exchange               No
    Another request                         The next unused exchange    Yes
    A request when no exchange is left      A failure                   Yes
"""

from collections.abc import Mapping
from typing import NamedTuple, cast

import msgspec

from proxy.agents.habits import with_habits
from proxy.apis import registry
from proxy.apis.base import GenerationJob, Services
from proxy.config.routing import Profiles, Router
from proxy.config.schema import Config
from proxy.failure import Failure
from proxy.jsonio import json_object
from proxy.observe.explain import explain
from proxy.observe.record import CLIENT_LEFT
from proxy.recording.format import Attempt, ClientOutput, Exchange, Recording, Request, Unreadable, as_bytes, as_text
from proxy.recording.recorder import CLIENT_HAS_LEFT, WatchedWriter
from proxy.reply.reply import Reply
from proxy.reply.start import stated_finding
from proxy.reply.stats import Stats
from proxy.reply.transcripts import Transcripts
from proxy.reply.upstream_response import UpstreamResponse
from proxy.request.build import UpstreamRequest
from proxy.request.plan import Plan, make_plan
from proxy.wire.body import Body
from proxy.wire.models import Capabilities, Finding


class _ClientLeft(Exception):
    """The recording ends here because its client left, which is no failure."""


class _RecordedServices:
    """Answers an endpoint from the recording, with as much of `Services` as a generation uses."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self.path = self.target = request.path
        self.headers: Mapping[str, str] = request.headers

    async def body(self, limit: int | None = None) -> Body:
        return Body(as_bytes(self._request.body))

    async def known_name(self, spellings: list[str], upstream_path: str) -> str:
        return self._request.model

    async def has_infill(self, model: str) -> bool:
        return self._request.upstream_path == "/infill"


class Replayed(NamedTuple):
    """What a client would get under the given config, and why."""

    got: ClientOutput
    why: list[str]
    caveats: list[str]  # where the recording cannot show what an upstream would do now


async def replay(recording: Recording, config: Config) -> Replayed:
    """Replays a recording under a config. Raises Unreadable if it is damaged, or is no generation."""
    player = _Player(recording, config)
    try:
        got = await player.play()
    except Failure as failure:
        got = ClientOutput([], failure.message)
    except (UnicodeError, msgspec.ValidationError, RecursionError) as error:
        raise Unreadable(f"it is damaged: {error}") from None
    why = explain(player.stats)
    if player.client_left:
        why.append(CLIENT_HAS_LEFT)
    return Replayed(got, why, player.caveats)


class _Player:
    """Plays one recording once, and gathers the stats and the caveats on the way."""

    def __init__(self, recording: Recording, config: Config) -> None:
        self._recording = recording
        self._config = config
        self.stats = Stats(transcripts=Transcripts())
        self.caveats: list[str] = []
        self.client_left = recording.record.get("status") == CLIENT_LEFT
        self._requests_made = 0

    async def play(self) -> ClientOutput:
        """Gives what the client would get. Raises Failure for what it would get as an HTTP error."""
        request = self._recording.request
        job = await self._job()
        profiles = Profiles(self._if_in_config(request.profile), self._if_in_config(request.key_profile))
        paths = request.client_path, request.path, request.upstream_path, job.dialect.path or request.path
        rules = Router(self._config).resolve(job.body.model, profiles, *paths).rules
        plan = make_plan(job.dialect, job.body, with_habits(job.needs, request.headers), rules, self._config.limits)
        writer = WatchedWriter(job.new_writer(plan.writing))
        reply = Reply(plan, writer, self.stats)
        try:
            self._play_attempts(reply, plan)
        except _ClientLeft:
            pass
        except Failure as failure:
            if remaining := reply.fall_back(failure):
                if not (plan.writing.stream and reply.started):
                    raise remaining from None
                reply.fail(remaining)
                return writer.got(remaining.message)
        return writer.got(None)

    def _if_in_config(self, profile: str | None) -> str | None:
        if profile is None or profile in self._config.profiles:
            return profile
        self.caveats.append(f"The request had the profile `{profile}`, which this config lacks.")
        return None

    async def _job(self) -> GenerationJob:
        """Has the request's endpoint translate it again."""
        request = self._recording.request
        _, endpoint = registry.find("POST", request.path)
        try:
            job = endpoint and await endpoint.answer(cast(Services, _RecordedServices(request)))
        except AttributeError:  # that endpoint needs a server
            job = None
        if not isinstance(job, GenerationJob):
            raise Unreadable("its request is no generation")
        return job

    def _play_attempts(self, reply: Reply, plan: Plan) -> None:
        """Plays the attempts until one gives a reply or the reply has started. Raises the failure of the last."""
        last_failure: Failure | _ClientLeft = self._end_of_recording()
        for attempt in self._recording.attempts:
            try:
                return self._play_attempt(attempt, reply, plan)
            except Failure as failure:
                last_failure = failure
            if reply.started:
                break
        raise last_failure

    def _play_attempt(self, attempt: Attempt, reply: Reply, plan: Plan) -> None:
        """Plays the tries at one upstream. If this config lacks that upstream, its first stands in."""
        upstream = self._config.servers.get(attempt.upstream) or next(iter(self._config.servers.values()))
        capabilities = msgspec.convert(attempt.capabilities, Capabilities)
        unused = list(attempt.exchanges)
        known = msgspec.structs.asdict(attempt.knowledge)
        capabilities = msgspec.structs.replace(capabilities, name=upstream.name_for(plan.model), **known)
        reply.begin_at(capabilities)
        while request := reply.next_request():
            exchange = self._exchange_for(request, unused)
            finding = _finding(stated_finding(plan, request, upstream), exchange)
            try:
                response = reply.begin_try(request, finding)
                self._play_exchange(exchange, response, reply)
                if response.needs_late_probe:
                    response.settle(exchange.late_finding or "failed")
            except Failure as failure:
                reply.end_try(failure.as_crowded_out() if exchange.was_crowded_out else failure)
            else:
                reply.end_try()
        reply.complete()

    def _exchange_for(self, request: UpstreamRequest, unused: list[Exchange]) -> Exchange:
        """Takes the exchange with the same request from `unused`, or else the next, and drops all before it."""
        self._requests_made += 1
        about = f"Request {self._requests_made} to the upstream"
        if not unused:
            self.caveats.append(f"{about} was not made then, so its reply is not known.")
            return Exchange("", error="The recording has no reply to this request")
        body = json_object(as_text(request.take_body())) or {}
        recorded = [json_object(exchange.request) or {} for exchange in unused]
        place = recorded.index(body) if body in recorded else 0
        if changed := sorted(key for key in body | recorded[place] if body.get(key) != recorded[place].get(key)):
            self.caveats.append(f"{about} would differ in {', '.join(changed)}, so a model might reply otherwise.")
        exchange = unused[place]
        del unused[: place + 1]
        return exchange

    def _play_exchange(self, exchange: Exchange, response: UpstreamResponse, reply: Reply) -> None:
        """Feeds the recorded response to the reply, or raises the failure that it was."""
        if exchange.status is None:
            raise Failure(502, exchange.error) if exchange.error else self._end_of_recording()
        if exchange.status != 200:
            raise Failure.reported(as_bytes(exchange.reply), exchange.status)
        response.server_name = exchange.server_name
        reply.feed(response, as_bytes(exchange.reply))
        if response.is_over:
            return
        if exchange.end == "unread" and not response.choices_ended:
            self.caveats.append("The recorded reply ends early, so what more the model would write is not known.")
            raise self._end_of_recording()
        reply.end_body(response, body_complete=exchange.end == "complete")

    def _end_of_recording(self) -> Failure | _ClientLeft:
        """Gives the exception for the point at which the recording has no more."""
        error = self._recording.got.error or "The recording ends here"
        return _ClientLeft() if self.client_left else Failure(502, error)


def _finding(stated: Finding | None, exchange: Exchange) -> Finding:
    """Chooses how a reply is expected to begin. What the config states beats what was recorded, so it can be tried.

    But `opened` gives way to a server that was known to split.
    """
    recorded = "failed" if exchange.finding == "likely" else exchange.finding or "none"
    return recorded if stated is None or (stated, recorded) == ("opened", "split") else stated
