"""Codex's settings, and the catalog without which it offers a model no `apply_patch` and lists only OpenAI's."""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote, unquote

from proxy.agents.base import KEY_VARIABLE, Agent, Launch, Program, SavedChoice, Served, Setup, context_in_words
from proxy.wire.models import Capabilities

TURN_HEADER = "X-Codex-Turn-Metadata"
_SMALL_MODEL_HEADER = "X-Proxy-Small-Model"
# A catalog replaces Codex's own instructions, so it must bring some.
_INSTRUCTIONS = """\
You are a coding agent in the user's terminal. Do the task with your tools, then say briefly what you did.

- Look before you change: read and search files with exec_command. Never guess a path or a file's content.
- Change only what the task needs, and keep the style of the code around it. Obey any AGENTS.md.
- If a command fails, read its error and try another way. If there are tests, run them after a change.
- Do not delete data, undo the user's changes, commit or push, unless you are asked to.

Edit files with apply_patch. Paths are relative. In a hunk, a line starts with a space to keep it, - to remove it, or \
+ to add it. Give a few unchanged lines around each change:

*** Begin Patch
*** Update File: src/greet.py
@@
 def greet():
-    return "Hi"
+    return "Hello"
*** Add File: notes.txt
+Each line of a new file starts with a plus.
*** Delete File: old.txt
*** End Patch
"""


def catalog(models: list[Capabilities]) -> str:
    entries = [
        {
            "slug": model.name,
            "display_name": model.name,
            "description": f"A local model, with {context_in_words(model)}",
            "priority": position,
            "context_window": model.context_or_assumed,
            "input_modalities": ["text", "image"] if model.vision else ["text"],
            "base_instructions": _INSTRUCTIONS,
            "apply_patch_tool_type": "freeform",
            "shell_type": "unified_exec",
            "truncation_policy": {"mode": "tokens", "limit": min(10_000, model.context_or_assumed // 4)},
            "visibility": "list",
            "supported_in_api": True,
            "support_verbosity": False,
            "supported_reasoning_levels": [],
            "experimental_supported_tools": [],
        }
        for position, model in enumerate(models)
    ]
    return json.dumps({"models": entries}, indent=2)


def _settings(served: Served) -> dict[str, str]:
    """As TOML values. Dotted keys suit both a file and `-c`."""
    model = served.models[0]
    provider = "model_providers.think-proxy"
    settings = {
        "model": _toml_string(model.name),
        "review_model": _toml_string(model.name),
        "model_provider": '"think-proxy"',
        "model_context_window": str(model.context_or_assumed),
        "web_search": '"disabled"',
        f"{provider}.name": '"think-proxy"',
        f"{provider}.base_url": _toml_string(served.url),
    }
    if served.needs_key:
        settings[f"{provider}.env_key"] = f'"{KEY_VARIABLE}"'
    if served.small:  # Codex has no setting for its titles' model, so it tells the proxy
        name = _toml_string(quote(served.small.name, errors="replace"))
        settings[f"{provider}.http_headers"] = f"{{ {_SMALL_MODEL_HEADER} = {name} }}"
    return settings


def model_for_a_title(headers: Mapping[str, str]) -> str | None:
    """The small one that the client names, if this is Codex's request for a title."""
    small = headers.get(_SMALL_MODEL_HEADER)
    return unquote(small) if small and '"thread_title"' in headers.get(TURN_HEADER, "") else None


def _toml_string(text: str) -> str:
    return '"{}"'.format("".join(c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08X}" for c in text))


def _setup(served: Served) -> Setup:
    lines = [f"{key} = {value}" for key, value in _settings(served).items()]
    notes = [
        "Save this as ~/.codex/local.config.toml, then run `codex -p local`.",
        "For apply_patch and a list of the local models, also save the output of this command with --catalog as "
        "~/.codex/local-models.json, and take the # off the last line.",
    ]
    return Setup("\n".join([*lines, '# model_catalog_json = "local-models.json"']), notes)


def _launch(served: Served, folder: Path, arguments: list[str]) -> Launch:
    file = folder / "codex-models.json"
    settings = _settings(served._replace(needs_key=True)) | {"model_catalog_json": _toml_string(str(file))}
    flags = [word for key, value in settings.items() for word in ("-c", f"{key}={value}")]
    profile = _profile(arguments)
    home = served.environment.get("CODEX_HOME") or Path.home() / ".codex"
    users_file = Path(home, f"{profile}.config.toml" if profile else "config.toml")
    saved_choice = SavedChoice(users_file, ["model", "model_reasoning_effort"])
    return Launch([*flags, *arguments], {}, {file: catalog(served.models)}, saved_choice)


def _profile(arguments: list[str]) -> str | None:
    """Gives the profile that the user's arguments name. Codex then saves its choices in that profile's file."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-p", "--profile", nargs="?")
    profile: str | None = parser.parse_known_args(arguments)[0].profile
    return profile


CODEX = Agent("codex", "Codex", 8_600, 18_432, _setup, Program("codex", "@openai/codex", _launch))
