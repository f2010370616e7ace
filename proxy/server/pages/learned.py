"""The status page's table of what replies have shown about each model, and what to put in the config for it."""

from collections.abc import Iterator
from html import escape
from itertools import product
from pathlib import Path

from proxy.config.routing import Router
from proxy.observe.advice import advice_for_opened_block
from proxy.reply.beliefs import Beliefs, Learned
from proxy.server.pages.html import code, lines
from proxy.wire.dialects import CHAT_PATH

_SWITCHES = {"on": "with thinking on", "off": "with thinking off", "unsaid": "with no thinking switch"}
_BELIEFS = {
    "opened": "a reply is read as starting in a thought",
    "unsure": "a reply waits until it shows what it is",
    "plain": "a reply is now read as the answer",
}
_CHAT_PATHS = (
    CHAT_PATH,
    "/chat/completions",
    "/v1/messages",
    "/v1/responses",
    "/responses",
    "/api/chat",
    "/api/generate",
)


def learned_rows(router: Router, beliefs: Beliefs, config_file: Path | None) -> Iterator[list[str]]:
    names = {upstream.url: name for name, upstream in router.config.servers.items()}
    for (url, _), one in beliefs.models.items():
        if url in names:  # else it was learned by a request that began before a reload
            fix = _fix(router, names[url], one, config_file)
            yield [code(one.routed_name[:200]), escape(names[url]), _finding(one), fix]


def _finding(learned: Learned) -> str:
    if not (learned.splits_reasoning or learned.reasoning_field or learned.beliefs):
        return "Nothing yet. The server refuses tools, so they go as text"
    if learned.splits_reasoning or (learned.reasoning_field and not learned.opens_blocks):
        return "The server splits it out"
    beliefs = [
        f"After a {situation.last_role} message, {_SWITCHES[situation.switch]}: {_BELIEFS[belief]}"
        for situation, belief in learned.beliefs.items()
    ]
    return lines(["The template has opened the block" if learned.opens_blocks else "Replies differ", *beliefs])


def _fix(router: Router, upstream: str, learned: Learned, config_file: Path | None) -> str:
    """A profile or a path may reach the model by a route of its own, which then needs the change too."""
    if not learned.opens_blocks:
        return "Nothing to change"
    advice = [
        advice_for_opened_block(router, upstream, learned.routed_name, profile=profile, path=path)
        for profile, path in product((None, *router.config.profiles), _CHAT_PATHS)
    ]
    changes = list(dict.fromkeys(change for one in advice for change in one.changes))
    new_route = next((one.new_route for one in advice if one.new_route), None)
    if not (changes or new_route):
        return "Nothing to change"
    html = lines(["So that the first reply after a start is right too:", *changes])
    html += "<br>And add this route:" if changes and new_route else ""
    html += f"<pre>routes:\n  - {escape(new_route)}</pre>" if new_route else "<br>"
    if config_file is None:
        return f"{html}Save this as {code('config.yaml')}, and add {code('--config config.yaml')} to the proxy's flags."
    where = "If it has routes, add only the last line, after them. " if new_route else ""
    return f"{html}Save this in {code(str(config_file))}. {where}The proxy reloads it by itself."
