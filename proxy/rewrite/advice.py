"""What to change in the config for a model whose chat template opens the think block."""

from glob import escape

from proxy.config.routing import Router
from proxy.jsonio import dumps
from proxy.wire.dialects import CHAT_PATH


def advice_for_opened_block(router: Router, model: str, upstream: str) -> tuple[list[str], str | None]:
    """Changes in words, and a new route to paste, if one is needed."""
    route, changes = router.route(model, CHAT_PATH), []
    if router.config.servers[upstream].splits_reasoning:
        changes.append(f"remove `splits_reasoning` from the upstream `{upstream}`")
    if (think := router.rules(route, None).think) and think.opened:
        return changes, None
    if route is not None:
        return [*changes, f"add `think: {{opened: true}}` to routes[{route}], which matches this model"], None
    match = f"match: {{model: {dumps(escape(model)).decode()}}}, " if model else ""
    return changes, f"{{{match}think: {{opened: true}}}}"
