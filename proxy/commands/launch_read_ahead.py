"""Has the server read an agent's instructions and tools while the user types, from a file that the last launch left."""

import asyncio
import contextlib
import os
import tempfile
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path

import msgspec

from proxy.config.routing import Profiles
from proxy.failure import Failure
from proxy.jsonio import Json, dumps
from proxy.request.build import Workarounds
from proxy.request.plan import Plan, make_plan
from proxy.request.read_ahead import READ_AHEAD_HEADER, first_turn, opening_of
from proxy.request.refusals import Mender
from proxy.server.app import Proxy
from proxy.server.caller import OwnCaller
from proxy.server.client_request import ClientRequest
from proxy.server.probing import Prober
from proxy.server.reading import Destination, PromptReading
from proxy.upstream.attempt import Attempt
from proxy.wire.body import Body
from proxy.wire.dialects import CHAT, CHAT_PATH, ClientNeeds


class _Kept(msgspec.Struct):
    """The beginning of an agent's first chat, before any rule, and what decides which rules it gets."""

    chat: Json
    path: str
    profile: str | None
    is_translated: bool
    thinking_enabled: bool | None
    late_lines: tuple[str, ...]


@contextlib.asynccontextmanager
async def reading_ahead(proxy: Proxy, file: Path, model: str) -> AsyncIterator[None]:
    """Has what is in the file read, and puts the beginning of this run's first chat with tools in its place."""

    def keep_the_first(request: ClientRequest, sent: Body, plan: Plan) -> None:
        if plan.tools.shown:
            proxy.on_generation = None
            offering.cancel()  # too late, if it has not been offered by now
            with contextlib.suppress(OSError):  # it costs only the wait
                if plan.rules.read_ahead:
                    _write(file, _kept_of(request, sent, plan.client))
                else:
                    file.unlink(missing_ok=True)

    offering = asyncio.create_task(_offer(proxy, file, model))
    proxy.on_generation = keep_the_first
    try:
        yield
    finally:
        offering.cancel()


def _kept_of(request: ClientRequest, sent: Body, needs: ClientNeeds) -> _Kept:
    chat = opening_of(sent)
    profile = request.profiles.of_client  # a launched proxy takes no profile's key
    return _Kept(chat, request.path, profile, needs.is_translated, needs.thinking_enabled, needs.late_lines)


def _write(file: Path, kept: _Kept) -> None:
    """In one step, since another launch may be reading it. Only the owner can read a temporary file."""
    with tempfile.NamedTemporaryFile(dir=file.parent, prefix=file.name, delete=False) as draft:
        draft.write(dumps(kept))
    os.replace(draft.name, file)


async def _offer(proxy: Proxy, file: Path, model: str) -> None:
    """A file that is missing or damaged costs only the wait."""
    with contextlib.suppress(
        OSError, msgspec.MsgspecError, Failure, LookupError, TypeError, ValueError, RecursionError
    ):
        await _offer_kept(proxy, msgspec.json.decode(file.read_bytes(), type=_Kept), model)


async def _offer_kept(proxy: Proxy, kept: _Kept, model: str) -> None:
    """It is built under today's config and for today's model, as the agent's own request will be."""
    router = proxy.router
    upstreams = proxy.upstreams
    config = proxy.router.config
    routing = router.resolve(model, Profiles(kept.profile), kept.path, CHAT_PATH)
    if not routing.rules.read_ahead:
        return
    needs = ClientNeeds(kept.is_translated, kept.thinking_enabled, late_lines=kept.late_lines)
    plan = make_plan(CHAT, first_turn(kept.chat, model), needs, routing.rules, config.limits)
    caller = OwnCaller(upstreams, config, kept.path)
    names = await upstreams.names_for(router, routing, caller.credentials)
    await upstreams.pool.serve(config, names[:1], caller.record, partial(_probe_and_offer, caller, plan))


async def _probe_and_offer(caller: OwnCaller, plan: Plan, attempt: Attempt) -> None:
    """The probes come first. Sent with the agent's request, they would take the place of what was read."""
    config = caller.config
    upstream = attempt.upstream
    cache = caller.upstreams.capabilities
    capabilities = await cache.for_request(upstream, plan.model, caller.credentials)
    if not capabilities.server.keeps_prompt_cache:
        return
    await attempt.begin(takes_slot=True)
    if capabilities.server.loads_as_asked:  # `launch` is loading it, perhaps anew with a larger context
        capabilities = await cache.after_loading(upstream, plan.model, caller.credentials, config.timeouts.idle)
    await Prober(caller, plan, CHAT_PATH, attempt, capabilities).finding_for(Mender(plan, capabilities).build())
    headers = caller.json_headers(upstream, is_translated=True, mark=READ_AHEAD_HEADER)
    destination = Destination(config, attempt.name, CHAT_PATH, headers, caller.credentials)
    attempt.follow_up = PromptReading(
        caller.upstreams, destination, plan, capabilities, Workarounds(), guessed_messages=1
    )
