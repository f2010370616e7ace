"""Gathers what the status page shows only to the proxy's owner. `status_owner.html` lays it out."""

import asyncio
from collections.abc import Collection
from functools import partial
from typing import NamedTuple
from urllib.parse import quote

from proxy import __version__
from proxy.config.describe import alias_rows, profile_rows, route_rows
from proxy.config.merged_rules import profiles_named
from proxy.failure import Failure
from proxy.observe.record import Record, WaitKind
from proxy.server.client_request import ClientRequest
from proxy.server.config_state import ConfigState
from proxy.server.pages import inspector
from proxy.upstream.health import health_of_upstreams
from proxy.upstream.preview import Preview, preview

_WAITS: dict[WaitKind, str] = {
    "queue": "waits in the queue",
    "loading": "waits for the model to load",
    "probe": "waits for the probe",
    "failover": "waits for another upstream",
    "read_ahead": "waits for a prompt that is read ahead",
}


class Question(NamedTuple):
    """What the form "What a client gets" was sent with, and the answer. The template shows both."""

    profiles: list[str]
    model: str
    preview: Preview | None = None  # None if nothing was asked, or if it is refused
    refusal: str | None = None


async def owners_values(
    request: ClientRequest, open_requests: Collection[Record], config_state: ConfigState, patience: float
) -> dict[str, object]:
    """Gives the template's values by name. `patience` is the seconds for which an upstream's health is awaited."""
    router = request.router
    (health, warnings), question = await asyncio.gather(
        health_of_upstreams(request.upstreams, router, request.credentials, patience), _answered_question(request)
    )
    aliases = list(alias_rows(router))
    listed_models = [name for upstream in health.values() for name in upstream.models]
    other_requests = [record for record in open_requests if record is not request.record]
    return {
        "version": __version__,
        "inspector_page": inspector.PAGE,
        "config": request.config,
        "config_state": config_state,
        "config_problems": config_state.problems(request.keys()),
        "open_requests": sorted(other_requests, key=lambda record: (record.waits_for is not None, record.began)),
        "waits": _WAITS,
        "upstreams": health,
        "queued": {name: request.upstreams.pool.queued(upstream) for name, upstream in request.config.servers.items()},
        "warnings": warnings,
        "question": question,
        "model_names": dict.fromkeys([*listed_models, *(alias.name for alias in aliases)]),
        "routes": list(route_rows(router)),
        "aliases": aliases,
        "profiles": list(profile_rows(router)),
        "path_segment": partial(quote, safe="", errors="replace"),
    }


async def _answered_question(request: ClientRequest) -> Question:
    """Reads the form "What a client gets" from the query, and answers it if it was sent."""
    query = request.http.query
    question = Question(profiles=query.getall("profile", []), model=query.get("model", ""))
    if "profile" not in query and "model" not in query:
        return question
    try:
        profiles = profiles_named(request.router, question.profiles)
        answer = await preview(request.upstreams, request.router, question.model, profiles, request.credentials)
    except Failure as failure:
        return question._replace(refusal=failure.message)
    return question._replace(preview=answer)
