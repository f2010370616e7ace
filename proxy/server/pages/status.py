"""The status page. It is made on the server and has no script. All foreign text goes through `escape`."""

import contextlib
from collections.abc import Iterable, Iterator
from html import escape
from urllib.parse import parse_qs, quote

from aiohttp import web

from proxy import __version__
from proxy.config.describe import profile_rows
from proxy.config.routing import Router
from proxy.config.schema import Listen
from proxy.failure import Failure
from proxy.observe.advice import advice_for_opened_block
from proxy.reply.beliefs import Beliefs, Learned
from proxy.server.access import admit, is_among
from proxy.server.client_request import ClientRequest
from proxy.server.pages import inspector
from proxy.server.pages.frame import page
from proxy.upstream.listing import Listing, offered
from proxy.wire.models import RAISE_OLLAMAS_CONTEXT

_FORM_BYTES = 2**14
_SWITCHES = {"on": "with thinking on", "off": "with thinking off", "unsaid": "with no thinking switch"}
_BELIEFS = {
    "opened": "a reply is read as starting in a thought",
    "unsure": "a reply waits until it shows what it is",
    "plain": "a reply is now read as the answer",
}
_CLIENTS = {
    "VS Code Copilot": "vscode",
    "Copilot CLI": "copilot-cli",
    "Claude Code": "claude-code",
    "Codex": "codex",
    "opencode": "opencode",
}


async def status_page(request: ClientRequest, beliefs: Beliefs, status: int = 200) -> web.Response:
    """Where there are keys, a stranger sees only what `/_proxy/ready` and `/api/tags` tell anyone."""
    is_owner = await _is_owner(request)
    scheme = "https" if request.http.headers.get("X-Forwarded-Proto") == "https" else "http"
    address = f"{scheme}://{request.http.host}"
    sections = [
        f"<h1>think-proxy <small>{__version__ if is_owner else ''}</small></h1>",
        f'<p>Give your client this URL:</p><p id="url">{_code(f"{address}/v1")}</p>',
        *(await _for_owner(request, beliefs, address) if is_owner else await _for_stranger(request)),
        "<h2>Set up a client</h2><p>On the proxy's machine, each command prints the settings to paste.</p>",
        _table(["Client", "Settings"], _client_rows(request.config.listen.port, address)),
    ]
    return page("think-proxy", "<main>{}</main>".format("\n".join(sections)), status=status)


async def _is_owner(request: ClientRequest) -> bool:
    """The key is in a header, or comes from the page's own form. A profile's key does not count."""
    keys = request.config.auth.api_keys
    try:
        request.credentials, profiles_of_key = admit(request.http, request.config, needs_key=True)
        return not profiles_of_key or not keys
    except Failure as failure:
        if failure.status != 401:
            raise
    request.credentials, _ = admit(request.http, request.config, needs_key=False)
    form = parse_qs((await request.body.read(_FORM_BYTES)).decode(errors="replace"))
    return is_among(form.get("key", [""])[0].strip(), keys)


async def _for_stranger(request: ClientRequest) -> list[str]:
    models: Iterable[str] = ()
    with contextlib.suppress(Failure):
        models = await request.upstreams.catalog.models(request.router, None, request.credentials)
    problem = "That is not one of the keys in auth.api_keys." if request.http.method == "POST" else ""
    return [
        f"<h2>Models</h2><p>{', '.join(map(_code, models)) or 'None is available right now.'}</p>",
        "<h2>More, with a key</h2><p>Clients need a key, and so does the rest of this page.</p>",
        '<form method="post" action="/_proxy/"><label>Key <input name="key" type="password" autocomplete="off" '
        'aria-describedby="problem"></label> <button>Open</button> '
        f'<span id="problem" class="failed">{problem}</span></form>',
    ]


async def _for_owner(request: ClientRequest, beliefs: Beliefs, address: str) -> list[str]:
    listings = await request.upstreams.catalog.listings(request.config, request.credentials)
    learned = list(_learned_rows(request.router, beliefs))
    profiles = [
        [escape(name), _code(f"{address}/p/{quote(name, safe='', errors='replace')}/v1"), _lines(ways), _lines(rules)]
        for name, ways, rules in profile_rows(request.router)
    ]
    how_to_start = "" if request.config.inspector else " It is off; start the proxy with <code>--inspector</code>."
    return [
        f'<p>The <a href="{inspector.PAGE}">inspector</a> shows what became of each request.{how_to_start}</p>',
        "<h2>Upstreams</h2>",
        _table(["Upstream", "URL", "State", "Models"], _upstream_rows(request, listings)),
        "<h2>What replies have shown about each model</h2>",
        _table(["Model", "Upstream", "Reasoning", "Config"], learned) if learned else "<p>Nothing yet.</p>",
        "<h2>Profiles</h2>",
        _table(["Profile", "URL", "Also chosen by", "Rules"], profiles),
    ]


def _upstream_rows(request: ClientRequest, listings: dict[str, Listing]) -> Iterator[list[str]]:
    one_default_port_answers = request.config.uses_default_ports and any(listing.up for listing in listings.values())
    for name, listing in listings.items():
        upstream = request.config.servers[name]
        if (failure := listing.problem(upstream)) is None:
            state = "up"
        elif one_default_port_answers and not listing.up:
            state = "not in use"
        else:
            state = f'<span class="failed">{"up, but" if listing.up else "down"}: {escape(failure.message)}</span>'
        queued = request.upstreams.pool.queued(upstream)
        state += f"; {queued} in the queue" if queued else ""
        if cut := request.upstreams.cut_prompts[upstream.url]:
            advice = f"Prompts that it has cut to fit its context: {cut}. To raise that, {RAISE_OLLAMAS_CONTEXT}."
            state += f'<br><span class="failed">{advice}</span>'
        yield [escape(name), _code(upstream.url), state, ", ".join(map(_code, offered(name, upstream, listing)))]


def _learned_rows(router: Router, beliefs: Beliefs) -> Iterator[list[str]]:
    names = {upstream.url: name for name, upstream in router.config.servers.items()}
    for (url, _), one in beliefs.models.items():
        if url not in names:  # learned by a request that began before a reload
            continue
        yield [_code(one.routed_name[:200]), escape(names[url]), _finding(one), _fix(router, names[url], one)]


def _finding(learned: Learned) -> str:
    if not (learned.splits_reasoning or learned.reasoning_field or learned.beliefs):
        return "Nothing yet. The server refuses tools, so they go as text"
    if learned.splits_reasoning or (learned.reasoning_field and not learned.opens_blocks):
        return "The server splits it out"
    beliefs = [
        f"After a {situation.last_role} message, {_SWITCHES[situation.switch]}: {_BELIEFS[belief]}"
        for situation, belief in learned.beliefs.items()
    ]
    return _lines(["The template has opened the block" if learned.opens_blocks else "Replies differ", *beliefs])


def _fix(router: Router, upstream: str, learned: Learned) -> str:
    """A profile may reach the model by a route of its own, which then needs the change too."""
    usual, *by_profile = (
        advice_for_opened_block(router, upstream, learned.routed_name, profile=profile)
        for profile in (None, *router.config.profiles)
    )
    changes = list(dict.fromkeys(change for advice in (usual, *by_profile) for change in advice.changes))
    if not (learned.opens_blocks and (changes or usual.new_route)):
        return "Nothing to change"
    html = _lines(["So that the first reply after a start is right too:", *changes])
    if usual.new_route:
        html += f"<pre>routes:\n  - {escape(usual.new_route)}</pre>If you have routes, add only the last line to them."
    return html


def _client_rows(port: int, address: str) -> Iterator[list[str]]:
    for title, name in _CLIENTS.items():
        yield [title, _code(f"think-proxy setup {name}" + (f" --port {port}" if port != Listen().port else ""))]
    yield ["Ollama clients", f"The server is {_code(address)}"]
    yield ["aider, Continue, Cline, OpenAI's SDKs", f"The base URL is {_code(f'{address}/v1')}"]


def _code(text: str) -> str:
    return f"<code>{escape(text)}</code>"


def _lines(texts: list[str]) -> str:
    return "<br>".join(map(escape, texts))


def _table(heads: list[str], rows: Iterable[list[str]]) -> str:
    """The cells are HTML already."""
    body = "".join(["<tr>" + "".join([f"<td>{cell}</td>" for cell in row]) + "</tr>" for row in rows])
    return (
        f"<table><thead><tr>{''.join([f'<th>{head}</th>' for head in heads])}</tr></thead><tbody>{body}</tbody></table>"
    )
