"""Sends a *reading*: a request for one token, whose only purpose is to get a prompt into the server's cache.

`prompt_cache.py` makes one after a reply that ends a tool loop, and `launch` makes one for an agent's instructions and
tools. An upstream holds at most one, and `upstream/read_ahead.py` starts and stops it.

The table there says when it hangs up, and when it starts again. It sends nothing if the model is no longer loaded,
since it must not make the server load one.

To hang up is to cancel `run`. A request that has caused that first waits in `wait_until_stopped`, since a server whose
slot is still busy would give it another slot, which has none of the prompt.

Each run writes one line, "read ahead", in the log. Its result is `read`, `not_loaded`, `hung_up` or `failed`.
"""

import asyncio
import time
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple
from urllib.parse import quote

from msgspec.structs import replace

from proxy.config.schema import Config, Upstream
from proxy.failure import Failure
from proxy.jsonio import decoded, dig
from proxy.observe.log import log, type_and_place
from proxy.observe.record import milliseconds
from proxy.request.build import UpstreamRequest, Workarounds
from proxy.request.plan import Plan
from proxy.request.read_ahead import one_token_request
from proxy.upstream.headers import Credentials
from proxy.upstream.transport import refusal
from proxy.upstream.upstream_stream import UpstreamStream
from proxy.upstream.upstreams import Upstreams
from proxy.wire.delta import Delta
from proxy.wire.events import ReportedTokens, reported_tokens
from proxy.wire.models import Capabilities
from proxy.wire.outline import Outline, outline_of

_POLL_SECONDS = 0.05
NOTICE_SECONDS = 1.5  # llama-server notices a hang-up within a second, and then ends that task before it takes another


class Destination(NamedTuple):
    """Where a reading is sent, and on whose behalf."""

    config: Config
    name: str  # the upstream's
    target: str
    headers: Mapping[str, str]
    credentials: Credentials

    @property
    def upstream(self) -> Upstream:
        return self.config.servers[self.name]


class PromptReading:
    """Holds a prompt until the server has read it. The upstream's `ReadAhead` calls it, as its `Reading`.

    The prompt's last `guessed_messages` may differ from the real request's. So `outline` leaves them out, and a request
    that begins with the rest counts as the predicted one.
    """

    def __init__(
        self,
        upstreams: Upstreams,
        destination: Destination,
        plan: Plan,
        capabilities: Capabilities,
        workarounds: Workarounds,
        *,
        guessed_messages: int,
        after_request: str | None = None,
        conversation: int | None = None,
    ) -> None:
        self._upstreams = upstreams
        self._destination = destination
        self._plan = plan
        self._capabilities = capabilities
        self._workarounds = workarounds
        self._guessed_messages = guessed_messages
        self._after_request = after_request  # its id in the log
        self._conversation = conversation  # None if none has begun
        self._tokens = ReportedTokens()
        self._was_sent = False

    @cached_property
    def outline(self) -> Outline:
        """Hashes the part of the prompt that is certain to come again."""
        whole = outline_of(self._plan.body)
        return replace(whole, messages=whole.messages[: -self._guessed_messages])

    @cached_property
    def _request(self) -> UpstreamRequest:
        """Builds the request. Like `outline`, that waits until the reading runs, so the client's reply does not."""
        return one_token_request(self._plan, self._capabilities, self._workarounds)

    async def run(self) -> None:
        """Has the server read the prompt, and logs the result.

        A failure is only logged, since no client is there to be told. After a hang-up it may be called again.
        """
        began = time.monotonic()
        result = "hung_up"  # it stays so only if this is cancelled
        error = None
        self._tokens = ReportedTokens()
        self._was_sent = False
        try:
            if await self._model_is_loaded():
                self._was_sent = True
                await self._send()
                self._remember_prompt()
                result = "read"
            else:
                result = "not_loaded"
        except Failure as failure:
            result = "failed"
            error = failure.cause
        except TimeoutError:
            result = "failed"
            error = "The upstream was silent for too long (timeouts.idle)"
        except Exception as fault:
            result = "failed"
            error = f"A fault in the proxy: {type_and_place(fault)}"
        finally:
            self._report(result, error, time.monotonic() - began)

    async def wait_until_stopped(self) -> None:
        """Returns once no slot is at work after a hang-up, or the server must have noticed it.

        Only llama-server is waited for. The limit is a time, not a number of questions: the server answers only between
        two batches, which may be those of a client that does not use the proxy.
        """
        if not (self._was_sent and self._capabilities.server.shows_progress):
            return
        noticed_by = time.monotonic() + NOTICE_SECONDS
        while time.monotonic() < noticed_by:
            slots = await self._slots()
            if slots is None:
                await asyncio.sleep(noticed_by - time.monotonic())
            elif any(dig(slot, "is_processing") for slot in slots):
                await asyncio.sleep(_POLL_SECONDS)
            else:
                return

    async def _slots(self) -> list[object] | None:
        """Returns llama-server's slots, or None if it does not show them, as under `--no-slots`."""
        config = self._destination.config
        upstream = self._destination.upstream
        model = quote(self._capabilities.name, safe="", errors="replace")
        target = f"/slots?model={model}&autoload=false"
        headers = self._destination.credentials.headers_for(upstream)
        try:
            slots = await self._upstreams.inquirer.get(upstream, target, headers, patience=config.timeouts.idle)
        except Failure:
            return None
        return slots if isinstance(slots, list) else None

    async def _model_is_loaded(self) -> bool:
        """Asks the server anew, since a side request may have made it put another model in this one's place."""
        upstream = self._destination.upstream
        credentials = self._destination.credentials
        now = await self._upstreams.capabilities.for_request(upstream, self._plan.model, credentials, anew=True)
        return now.is_loaded

    async def _send(self) -> None:
        """Sends the request and reads its response to the end. Raises Failure or TimeoutError.

        It keeps the counts of tokens as they come, so that the log can say how far it got even after a hang-up.
        """
        destination = self._destination
        request = self._request
        timeouts = destination.config.timeouts
        reader = request.new_reader(self._plan)

        def take(data: bytes) -> bool:
            if not limit.expired():
                limit.reschedule(asyncio.get_running_loop().time() + timeouts.idle)
            for delta in reader.feed(data):
                if isinstance(delta, Delta) and (progress := delta.extras.event.get("prompt_progress")):
                    self._tokens = _tokens_so_far(decoded(progress))
            return not reader.done

        target = request.own_path or destination.target
        send = self._upstreams.transport.send
        async with (
            asyncio.timeout(timeouts.idle) as limit,
            await send(
                destination.upstream, "POST", target, destination.headers, request.body, timeouts.connect
            ) as http,
        ):
            if http.status != 200:
                raise await refusal(http)
            body = UpstreamStream(http)
            await body.deliver(take)
        if body.broke_off and not reader.done:
            raise Failure.broken_off()
        list(reader.end(body_complete=True))  # only so that the reader takes in the rest, which may hold the usage
        reported = reported_tokens(reader.usage, decoded(reader.timings))
        if reported.prompt:
            self._tokens = reported

    def _remember_prompt(self) -> None:
        """Notes that the server has this prompt now, so that a later cache miss is explained against it."""
        prompt, cached, _ = self._tokens
        if prompt and cached is not None and self._conversation is not None:
            url = self._destination.upstream.url
            server = self._capabilities.server
            self._upstreams.read_prompts.note(
                url, server, self._conversation, self._plan.body, self.outline, prompt, cached
            )

    def _report(self, result: str, error: str | None, seconds: float) -> None:
        """Counts the tokens that were newly read, and writes the line in the log."""
        name = self._destination.name
        prompt, cached, _ = self._tokens
        self._upstreams.metrics.read_ahead_tokens.labels(name).inc(max(0, (prompt or 0) - (cached or 0)))
        fields = {"id": self._after_request, "upstream": name, "model": self._plan.model[:200], "result": result}
        counts = {"prompt_tokens": prompt, "cached_tokens": cached, "duration_ms": milliseconds(seconds)}
        log.put("info", "read ahead", fields | counts | {"error": error})


def _tokens_so_far(progress: object) -> ReportedTokens:
    """Returns the counts in llama-server's `prompt_progress`, such as `{"processed": 2048, "cache": 512}`."""
    return reported_tokens({"prompt_tokens": dig(progress, "processed")}, {"cache_n": dig(progress, "cache")})
