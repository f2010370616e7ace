"""What a chat request would get, found without sending one: for `check --profile` and the status page alike."""

from typing import NamedTuple

from proxy.agents.vscode import model_behind
from proxy.config.merged_rules import MergedRule, merged_rules
from proxy.config.routing import Profiles, Router, Routing
from proxy.upstream.headers import OWN_CREDENTIALS, Credentials
from proxy.upstream.upstreams import Upstreams
from proxy.wire.dialects import CHAT_PATH


class Destination(NamedTuple):
    """An upstream that a request may go to. A `Preview` lists them."""

    upstream: str
    model: str  # as that upstream is asked for it
    origin: str  # why it is that upstream


class Preview(NamedTuple):
    """A request's route, upstreams and rules. `preview` makes it, and `check` and the status page show it."""

    route: str  # its place in the config, or words that say it has none
    destinations: list[Destination]  # in the order in which they are tried
    rules: list[MergedRule]


async def preview(
    upstreams: Upstreams, router: Router, model: str, profiles: Profiles, credentials: Credentials = OWN_CREDENTIALS
) -> Preview:
    """Routes a chat request as the server does. Raises Failure if that would refuse it."""
    model = model_behind(model, profiles)
    routing = router.resolve(model, profiles, CHAT_PATH)
    names = await upstreams.allowed_names_for(router, routing, profiles, credentials)
    servers = router.config.servers
    return Preview(
        route="none, so `defaults` apply" if routing.route is None else f"routes[{routing.route}]",
        destinations=[
            Destination(name, servers[name].name_for(routing.model), _why(name, upstreams, router, routing))
            for name in names
        ],
        rules=merged_rules(router, model, profiles, CHAT_PATH),
    )


def _why(name: str, upstreams: Upstreams, router: Router, routing: Routing) -> str:
    """Words why a request may go to this upstream. Its cases follow those of `Upstreams.names_for`."""
    servers = router.config.servers
    if router.upstreams(routing.route):
        return f"routes[{routing.route}]"
    if len(servers) == 1:
        return "it is the only upstream"
    if name in upstreams.catalog.listers(servers, routing.model):
        return "it has the model"
    fallback = "a default port" if router.config.uses_default_ports else "the first"
    return f"no upstream lists the model, and it is {fallback}"
