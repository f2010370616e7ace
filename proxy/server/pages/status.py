"""The status page. It is made on the server and has no script. All foreign text goes through `escape`."""

import asyncio
import contextlib
import shlex
from collections.abc import Iterable, Iterator
from html import escape
from urllib.parse import parse_qs, quote, urlsplit

from aiohttp import web

from proxy import __version__
from proxy.agents import CLIENTS
from proxy.config.describe import profile_rows
from proxy.config.schema import Listen
from proxy.failure import Failure
from proxy.server.access import admit, begin_session, has_session, is_among
from proxy.server.client_request import ClientRequest
from proxy.server.pages import inspector
from proxy.server.pages.html import PRIVATE, code, lines, page, table
from proxy.upstream.health import Health, health_of_upstreams

_FORM_BYTES = 2**14
_PATIENCE = 1  # seconds for which the page waits for upstreams


async def answer(request: ClientRequest) -> web.Response:
    """Where there are keys, a stranger sees only what `/_proxy/ready` and `/api/tags` tell anyone."""
    http, config = request.http, request.config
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
    sections = [
        f"<h1>think-proxy <small>{__version__ if is_owner else ''}</small></h1>",
        f'<p>Give your client this URL:</p><p id="url">{code(f"{address}/v1")}</p>',
        f"<p>Claude Code and Ollama clients take it without the end: {code(address)}</p>",
        *(await _for_owner(request, address) if is_owner else await _for_stranger(request)),
        "<h2>Set up a client</h2><p>Each command prints the settings to paste, and warns of any of yours that would "
        f"beat them. {code('think-proxy launch AGENT')} needs no settings, and runs a proxy of its own.</p>",
        table(["Client", "Settings"], _client_rows(config.listen, address)),
    ]
    return page("think-proxy", '<main id="status">{}</main>'.format("\n".join(sections)))


async def _for_owner(request: ClientRequest, address: str) -> list[str]:
    health, warnings = await health_of_upstreams(request.upstreams, request.router, request.credentials, _PATIENCE)
    profiles = [
        [escape(name), code(f"{address}/p/{quote(name, safe='', errors='replace')}/v1"), lines(ways), lines(rules)]
        for name, ways, rules in profile_rows(request.router)
    ]
    how_to_start = "" if request.config.inspector else " It is off; start the proxy with <code>--inspector</code>."
    return [
        f'<p>The <a href="{inspector.PAGE}">inspector</a> shows what became of each request.{how_to_start}</p>',
        "<h2>Upstreams</h2>",
        table(["Upstream", "URL", "State", "Models"], _upstream_rows(request, health)),
        *(f"<p><b>Warning:</b> {escape(warning)}</p>" for warning in warnings),
        "<h2>Profiles</h2>",
        table(["Profile", "URL", "Also chosen by", "Rules"], profiles),
    ]


def _is_owner(request: ClientRequest) -> bool:
    """By a key in a header, or by the pages' cookie. A profile's key does not count."""
    http, config = request.http, request.config
    try:
        request.credentials, profiles_of_key = admit(http, config, needs_key=True)
        return not profiles_of_key or not config.auth.api_keys
    except Failure as failure:
        if failure.status != 401:
            raise
    request.credentials, _ = admit(http, config, needs_key=False)
    return has_session(http, config)


async def _for_stranger(request: ClientRequest) -> list[str]:
    models: Iterable[str] = ()
    with contextlib.suppress(Failure, TimeoutError):
        async with asyncio.timeout(_PATIENCE):
            models = await request.upstreams.catalog.models(request.router, None, request.credentials)
    problem = "That is not one of the keys in auth.api_keys." if request.http.method == "POST" else ""
    return [
        f"<h2>Models</h2><p>{', '.join(map(code, models)) or 'None is available right now.'}</p>",
        "<h2>More, with a key</h2><p>Clients need a key, and so does the rest of this page.</p>",
        '<form method="post" action="/_proxy/"><label>Key <input name="key" type="password" autocomplete="off" '
        'aria-describedby="problem"></label> <button>Open</button> '
        f'<span id="problem" class="failed">{problem}</span></form>',
    ]


def _upstream_rows(request: ClientRequest, health: dict[str, Health]) -> Iterator[list[str]]:
    for name, one in health.items():
        upstream, state = request.config.servers[name], "not in use" if one.is_unused else "up"
        if one.problem and not one.is_unused:
            state = f'<span class="failed">{"FAILED" if one.answers else "down"}: {escape(one.problem)}</span>'
        queued = request.upstreams.pool.queued(upstream)
        state += f"; {queued} in the queue" if queued else ""
        yield [escape(name), code(upstream.url), state, ", ".join(map(code, one.models))]


def _client_rows(listen: Listen, address: str) -> Iterator[list[str]]:
    for agent in CLIENTS:
        yield [agent.title, code(shlex.join(["think-proxy", "setup", agent.name, *_flags_to_reach(listen, address)]))]
    yield ["Ollama clients", f"The server is {code(address)}"]
    yield ["aider, Continue, Cline, OpenAI's SDKs", f"The base URL is {code(f'{address}/v1')}"]


def _flags_to_reach(listen: Listen, address: str) -> list[str]:
    """As the browser did. But `setup` speaks no TLS, so behind it they are for the proxy's own machine."""
    host, port, usual = listen.host, listen.port, Listen()
    with contextlib.suppress(ValueError):
        if (url := urlsplit(address)).scheme == "http":
            host, port = url.hostname or host, url.port or 80
    return ["--host", host] * (host != usual.host) + ["--port", str(port)] * (port != usual.port)
