"""What to change in the config so that even the first reply of a model that opens its think block comes out right."""

from glob import escape
from typing import NamedTuple

from proxy.config.routing import Router
from proxy.jsonio import dumps
from proxy.wire.dialects import CHAT_PATH


class Advice(NamedTuple):
    changes: list[str]  # in words
    new_route: str | None  # to paste

    @property
    def one_line(self) -> str | None:
        return "; ".join(self.changes + ([f"routes: [{self.new_route}]"] if self.new_route else [])) or None


def advice_for_opened_block(
    router: Router,
    upstream: str,
    model: str,
    *,
    profile: str | None = None,
    alias_route: int | None = None,
    path: str = CHAT_PATH,
) -> Advice:
    """`model` is the one that is finally asked for. `alias_route` is the route that put it in place of another."""
    routes, changes, line = router.config.routes, [], "think: {opened: true}"
    if router.config.servers[upstream].splits_reasoning:
        changes.append(f"remove `splits_reasoning` from the upstream `{upstream}`")
    route = router.route(model, profile, path, CHAT_PATH)
    if (think := router.model_facts(route, alias_route).think) and think.opened in (True, "always"):
        return Advice(changes, None)
    if alias_route is not None and routes[alias_route].states_opened:
        return Advice([*changes, f"put `{line}` in place of the `think` of routes[{alias_route}], the alias"], None)
    match = f"match: {{model: {dumps(escape(model)).decode()}}}"
    if route is None:
        return Advice(changes, f"{{{match}, {line}}}" if model else f"{{{line}}}")
    change = f"add `{line}` to routes[{route}], which matches this model"
    if [name.lower() for name in routes[route].match.model] != [escape(model).lower()]:
        if others := routes[route].match.model_dump(exclude_defaults=True, exclude={"model"}):
            match = f"match: {dumps(others | {'model': escape(model)}).decode()}"
        change += f"; if other models use that route too, add it to a copy above it, with `{match}`"
    return Advice([*changes, change], None)
