"""Claude Code's settings. Its own settings files beat the environment, and `--settings` beats those."""

import contextlib
import json
from pathlib import Path

from proxy.agents.base import (
    KEY_VARIABLE,
    Agent,
    Launch,
    Program,
    SavedChoice,
    Served,
    Setup,
    merged,
    output_limit,
    shell_lines,
)
from proxy.agents.claude_code_paths import with_absolute_paths
from proxy.failure import Failure
from proxy.jsonio import Json, dig

_CLOUDS = ("BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "ANTHROPIC_AWS", "ANTHROPIC_GOOGLE_CLOUD", "GATEWAY")
# Each of these would send the prompt elsewhere, or a secret of the user's to the model server.
_EMPTIED = (
    *(f"ANTHROPIC_{name}" for name in ("API_KEY", "CUSTOM_HEADERS", "UNIX_SOCKET", "PROFILE")),
    *(f"CLAUDE_CODE_USE_{cloud}" for cloud in _CLOUDS),
)
_TOKEN = "ANTHROPIC_AUTH_TOKEN"


def _variables(served: Served) -> dict[str, str]:
    model = served.models[0]
    tiers = [f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("SONNET", "OPUS", "FABLE")]
    return {
        "ANTHROPIC_BASE_URL": served.url.removesuffix("/v1"),
        _TOKEN: "unused",  # without one, it asks for a login
        **dict.fromkeys(["ANTHROPIC_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL", *tiers], model.name),
        **dict.fromkeys(["ANTHROPIC_DEFAULT_HAIKU_MODEL", "ANTHROPIC_SMALL_FAST_MODEL"], (served.small or model).name),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(model.context_or_assumed),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(output_limit(model)),
        "CLAUDE_CODE_SUBAGENT_MODEL_FORCE": "1",  # even for one that names its own
        "CLAUDE_CODE_DISABLE_1M_CONTEXT": "1",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        **dict.fromkeys(_EMPTIED, ""),
        **served.no_proxy,
    }


def _users_file(served: Served) -> Path:
    return Path(served.environment.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude", "settings.json")


def _setup(served: Served) -> Setup:
    variables = _variables(served)
    notes = ["Paste this into your shell, then run `claude --permission-mode default --disallowed-tools WebSearch`."]
    for file in (_users_file(served), Path(".claude/settings.json"), Path(".claude/settings.local.json")):
        try:
            settings = _read_settings(str(file))
        except Failure:  # Claude Code cannot use it either
            continue
        stronger = [name for name in variables if dig(settings, "env", name) not in (None, variables[name])]
        if stronger := stronger + ["apiKeyHelper"] * bool(settings.get("apiKeyHelper")):
            notes.append(
                f"Warning: {file} sets {', '.join(stronger)}, and beats these lines. Your prompts or your key may go "
                "to the wrong server. Take that out, or use `think-proxy launch claude`."
            )
    return Setup(shell_lines(variables, _TOKEN if served.needs_key else None), notes)


def _launch(served: Served, folder: Path, arguments: list[str]) -> Launch:
    users, arguments = _take_settings(arguments)
    variables = _variables(served) | _no_proxy(served, users) | {_TOKEN: served.environment[KEY_VARIABLE]}
    variables["CLAUDE_CODE_DISABLE_AGENT_VIEW"] = "1"  # its daemon would outlive the proxy
    picker = [
        {"model": model.name, "label": f"{model.name} ({model.context:,} tokens)" if model.context else model.name}
        for model in served.models
    ]
    denied = dig(users, "permissions", "deny")
    if not isinstance(denied, list):
        denied = []
    ours = {
        "env": variables,
        "apiKeyHelper": "",
        "permissions": {"disableAutoMode": "disable", "deny": [*denied, "WebSearch"]},  # both need Anthropic's servers
        "modelPicker": {"replaceBuiltInOptions": True, "options": picker},
    }
    file = folder / "claude-settings.json"
    saved_choice = SavedChoice(_users_file(served), ["model"])
    return Launch(
        ["--settings", str(file), *arguments], variables, {file: json.dumps(merged(users, ours))}, saved_choice
    )


def _no_proxy(served: Served, flag_settings: Json) -> dict[str, str]:
    """Gives NO_PROXY with the hosts from the user's settings too, since ours beats theirs.

    A project's settings are left out: the user may not have trusted them yet.
    """
    sources = [dict(served.environment), flag_settings.get("env")]
    with contextlib.suppress(Failure):  # Claude Code cannot use the file either
        sources.append(_read_settings(str(_users_file(served))).get("env"))
    lists = [dig(source, name) for source in sources for name in ("NO_PROXY", "no_proxy")]
    hosts = ",".join(listed for listed in lists if isinstance(listed, str))
    return served._replace(environment={"NO_PROXY": hosts}).no_proxy


def _take_settings(arguments: list[str]) -> tuple[Json, list[str]]:
    """The user's `--settings`, which would replace ours whole, and the other arguments."""
    settings = {}
    others = []
    words = iter(arguments)
    for word in words:
        flag, _, value = word.partition("=")
        if flag == "--settings":
            file_or_json = value or next(words, "")
            settings = _read_settings(file_or_json)
            if not _is_json(file_or_json):
                settings = with_absolute_paths(settings, Path(file_or_json).resolve().parent)
        else:
            others += [word, *words] if word == "--" else [word]
    return settings, others


def _is_json(file_or_json: str) -> bool:
    return file_or_json.lstrip().startswith("{")


def _read_settings(file_or_json: str) -> Json:
    try:
        settings = json.loads(file_or_json if _is_json(file_or_json) else Path(file_or_json).read_bytes())
    except (OSError, ValueError) as error:
        raise Failure(400, f"Claude Code's --settings cannot be read: {error}") from None
    if not isinstance(settings, dict):
        raise Failure(400, "Claude Code's --settings must be a JSON object")
    return settings


CLAUDE_CODE = Agent(
    "claude-code", "Claude Code", 11_500, 65_536, _setup, Program("claude", "@anthropic-ai/claude-code", _launch)
)
