"""The status page, and who sees how much of it. It is made on the server and has no script."""

import shlex
from collections.abc import Collection
from urllib.parse import parse_qs

from aiohttp import web

from proxy.agents import CLIENTS
from proxy.config.schema import Listen
from proxy.failure import Failure
from proxy.observe.record import Record
from proxy.server.access import admit, is_among
from proxy.server.client_request import ClientRequest
from proxy.server.config_state import ConfigState
from proxy.server.listening import client_address
from proxy.server.pages.html import PRIVATE, page
from proxy.server.pages.session import begin_session, has_session
from proxy.server.pages.status_owner import owners_values
from proxy.server.pages.templates import render

_FORM_BYTES = 2**14
_PATIENCE = 1  # seconds for which the page waits for upstreams


async def answer(request: ClientRequest, open_requests: Collection[Record], config_state: ConfigState) -> web.Response:
    """Makes the page. Where there are keys, a stranger sees only what `/_proxy/ready` and `/api/tags` tell anyone."""
    http = request.http
    config = request.config
    is_owner = _is_owner(request)
    form = await request.body.read(_FORM_BYTES) if http.method == "POST" else b""
    typed_key = parse_qs(form.decode(errors="replace")).get("key", [""])[0].strip()
    if is_among(typed_key, config.auth.api_keys):
        if "Origin" in http.headers:  # a browser, whose Back must not send the form again
            response = web.Response(status=303, headers=PRIVATE | {"Location": "/_proxy/"})
            begin_session(response, typed_key, config)
            return response
        is_owner = True
    scheme = "https" if http.headers.get("X-Forwarded-Proto") == "https" else "http"
    address = f"{scheme}://{http.host}"
    if is_owner:
        template = "status_owner.html"
        values = await owners_values(request, open_requests, config_state, _PATIENCE)
    else:
        template = "status_stranger.html"
        values = {"models": await _models_for_a_stranger(request), "key_was_wrong": http.method == "POST"}
    setup_commands = _setup_commands(address)
    return page("think-proxy", render(template, address=address, setup_commands=setup_commands, **values))


def _is_owner(request: ClientRequest) -> bool:
    """Returns whether the owner is asking, and sets the request's credentials.

    The owner shows by a key in a header, or by the pages' cookie. A profile's key does not count. With no
    `auth.api_keys`, everyone who is admitted does.
    """
    http = request.http
    config = request.config
    try:
        request.credentials, profiles_of_key = admit(http, config, needs_key=True)
        return not profiles_of_key or not config.auth.api_keys
    except Failure as failure:
        if failure.status != 401:
            raise
    request.credentials, _ = admit(http, config, needs_key=False)
    return has_session(http, config)


async def _models_for_a_stranger(request: ClientRequest) -> list[str]:
    """Lists the models that the upstreams name in time. A profile's key is shown that profile's."""
    _, profiles_of_key = admit(request.http, request.config, needs_key=False)
    profiles = request.router.profiles(None, profiles_of_key, request.http.headers)
    try:
        return list(await request.upstreams.models(request.router, profiles, request.credentials, _PATIENCE))
    except Failure:
        return []


def _setup_commands(address: str) -> dict[str, str]:
    """Gives each client's command, by its title. It reaches the proxy at the address that the browser used."""
    flags = [] if address == client_address(Listen()) else ["--proxy", address]
    return {agent.title: shlex.join(["think-proxy", "setup", agent.name, *flags]) for agent in CLIENTS}
