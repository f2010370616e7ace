"""What `check` says of a config that is valid, but probably not what was meant."""

from collections.abc import Iterator
from itertools import product

from proxy.config.routing import Router, matches
from proxy.config.schema import ClientRules


def config_warnings(router: Router, listed_models: set[str]) -> Iterator[str]:
    config = router.config
    sections: dict[str, ClientRules] = {"defaults": config.defaults}
    sections |= {f"routes[{position}]": route for position, route in enumerate(config.routes)}
    sections |= {f"profiles.{name}": profile for name, profile in config.profiles.items()}
    for place, rules in sections.items():
        if "messages" in rules.request.set:
            yield f"Warning: {place}.request.set.messages replaces the conversation. To add to it, use `system_prompt`."
    for position in range(len(config.routes)):
        yield from _about_route(router, position)
    for alias, model in router.aliases(None).items():
        if listed_models and model not in listed_models:
            yield f"Note: no upstream lists `{model}`, for which `{alias}` stands. A lone llama-server takes any name."


def _about_route(router: Router, position: int) -> Iterator[str]:
    match, place = router.config.routes[position].match, f"routes[{position}]"
    if any(path.startswith("/p/") for path in match.path):
        yield f"Warning: {place}.match.path never matches /p/…, which is taken off first. Use `match.profile`."
    profiles = [name for name in router.config.profiles if matches(match.profile, name)]
    if match.profile and not profiles:
        yield f"Warning: {place}.match.profile matches no profile. Declare it under `profiles`."
        return
    # Each glob is tried as if it were a name.
    requests = product(match.model or ["*"], profiles or [""], match.path or ["*"])
    earlier = {router.route(model, profile or None, path) for model, profile, path in requests}
    if all(other is not None and other < position for other in earlier):
        yield f"Note: {place} is never reached, because an earlier route matches first."
