"""Which config is in force, since when, and why a later edit was refused."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime

from proxy.config.load import Source

# A problem that names an unknown or duplicate setting in a section where keys stand.
_STRAY_NAME = re.compile(
    r"(?P<section>: (?:auth|(?:upstreams|profiles)\.[^.]*)\.)(?P<name>.*)(?P<fault>: (?:unknown|duplicate) key.*)", re.S
)
# YAML takes an unquoted key that begins with `*`, `&` or `!` for one of these, and its error quotes it.
_QUOTED_BY_YAML = re.compile(r"(alias|anchor|tag handle) (['\"]).*\2")


def _now() -> datetime:
    return datetime.now().astimezone()


@dataclass
class ConfigState:
    """What became of the latest attempts to load the config. `reloading.py` writes it; the status page reads it."""

    source: Source | None = None  # None under a command such as `launch`, which never reloads
    since: datetime = field(default_factory=_now)
    awaits_restart: bool = False  # since `listen` has changed
    refused_at: datetime | None = None  # None unless the latest edit was refused
    _problems: list[str] = field(default_factory=list)

    def note_reload(self, *, awaits_restart: bool) -> None:
        self.since = _now()
        self.awaits_restart = awaits_restart
        self.refused_at = None
        self._problems = []

    def note_refusal(self, problems: list[str]) -> None:
        self.refused_at = _now()
        self._problems = problems

    def problems(self, known_keys: Iterable[str]) -> list[str]:
        """Says why the edit was refused, without the known keys or anything that may be a new one.

        While the edit that adds the first key is refused, anyone may read the page.
        """
        problems = [_without_new_keys(problem) for problem in self._problems]
        for key in sorted(known_keys, key=len, reverse=True):
            problems = [re.sub(rf"(?<!\w){re.escape(key)}(?!\w)", "…", problem) for problem in problems]
        return problems


def _without_new_keys(problem: str) -> str:
    """Leaves out the names that a problem quotes where keys stand, since after a typo YAML may read a key as one."""
    if stray := _STRAY_NAME.search(problem):
        is_misspelled_setting = "did you mean" in stray["fault"] and re.fullmatch(r"[a-z_.]+", stray["name"])
        if not is_misspelled_setting:
            return f"{problem[: stray.end('section')]}…{stray['fault']}"
    return _QUOTED_BY_YAML.sub(r"\1 …", problem)
