"""The config's rules in words, for `check` and the status page. No key is among them."""

import json
from collections.abc import Iterator

from proxy.config.routing import Profiles, Router
from proxy.config.schema import Rules
from proxy.jsonio import Json


def setting_lines(settings: Json) -> list[str]:
    return [f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]


def rule_lines(rules: Rules) -> list[str]:
    """Only those that are stated."""
    return setting_lines(rules.model_dump(exclude_unset=True) | ({} if rules.think else {"think": False})) or ["-"]


def profile_rows(router: Router) -> Iterator[tuple[str, list[str], list[str]]]:
    """Each one's name, what chooses it besides its URL, and its rules."""
    for name, profile in router.config.profiles.items():
        ways = [" and ".join(setting_lines(match.headers)) for match in profile.match]
        yield name, ["its key", *ways] if profile.api_keys else ways, rule_lines(router.rules(None, Profiles(name)))
