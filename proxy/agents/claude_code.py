"""Claude Code's settings. Its own settings files beat the environment, and `--settings` beats those."""

import json
from functools import partial
from pathlib import Path

from proxy.agents.base import KEY_VARIABLE, Agent, Launch, Program, Served, Setup, output_limit, shell_lines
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
    variables = _variables(served) | {_TOKEN: served.environment[KEY_VARIABLE]}
    variables["CLAUDE_CODE_DISABLE_AGENT_VIEW"] = "1"  # its daemon would outlive the proxy
    users, arguments = _take_settings(arguments)
    labels = {one.name: f"{one.name} ({one.context:,} tokens)" if one.context else one.name for one in served.models}
    picker = [{"model": name, "label": label} for name, label in labels.items()]
    ours = {
        "env": variables,
        "apiKeyHelper": "",
        "permissions": {"disableAutoMode": "disable", "deny": ["WebSearch"]},  # both need Anthropic's servers
        "modelPicker": {"replaceBuiltInOptions": True, "options": picker},
    }
    file = folder / "claude-settings.json"
    undo = {_users_file(served): partial(_without_choice, list(labels))}
    return Launch(["--settings", str(file), *arguments], variables, {file: json.dumps(_merged(users, ours))}, undo)


def _without_choice(local_models: list[str], before: str, after: str) -> str:
    old, new = json.loads(before or "{}"), json.loads(after)
    if dig(new, "model") not in local_models:
        return after
    del new["model"]
    new |= {"model": old["model"]} if dig(old, "model") else {}
    return before if before and new == old else json.dumps(new, indent=2, ensure_ascii=False) + "\n"


def _take_settings(arguments: list[str]) -> tuple[Json, list[str]]:
    """The user's `--settings`, which would replace ours whole, and the other arguments."""
    settings, others, words = {}, [], iter(arguments)
    for word in words:
        flag, _, value = word.partition("=")
        if flag == "--settings":
            settings = _read_settings(value or next(words, ""))
        else:
            others += [word, *words] if word == "--" else [word]
    return settings, others


def _read_settings(file_or_json: str) -> Json:
    try:
        is_json = file_or_json.lstrip().startswith("{")
        settings = json.loads(file_or_json if is_json else Path(file_or_json).read_bytes())
    except (OSError, ValueError) as error:
        raise Failure(400, f"Claude Code's --settings cannot be read: {error}") from None
    if not isinstance(settings, dict):
        raise Failure(400, "Claude Code's --settings must be a JSON object")
    return settings


def _merged(users: Json, ours: Json) -> Json:
    """Ours win, but the user's list of what is denied is kept."""
    merged = users | ours
    for key, value in ours.items():
        if isinstance(value, dict) and isinstance(users.get(key), dict):
            merged[key] = _merged(users[key], value)
        elif key == "deny" and isinstance(users.get(key), list):
            merged[key] = users[key] + value
    return merged


CLAUDE_CODE = Agent(
    "claude-code", "Claude Code", 11_500, 65_536, _setup, Program("claude", "@anthropic-ai/claude-code", _launch)
)
