"""The settings of GitHub Copilot in VS Code, and where the editor keeps them."""

import json
import sys
from collections.abc import Collection, Mapping
from pathlib import Path

from proxy.agents.base import Agent, Served, Setup, input_limit, output_limit, without_profile
from proxy.config.routing import Profiles
from proxy.config.schema import NO_THINKING_PROFILE
from proxy.jsonio import Json
from proxy.wire.models import Capabilities

USER_AGENT = "GitHubCopilotChat/"  # how it begins
VENDOR = "customendpoint"
PROVIDER = "think-proxy"
MODELS_FILE = "chatLanguageModels.json"
SETTINGS_FILE = "settings.json"
DEFAULT_SETTING = "chat.defaultModel"
TITLE_SETTINGS = ("chat.utilityModel", "chat.utilitySmallModel")
MODEL_SETTINGS = (DEFAULT_SETTING, *TITLE_SETTINGS)
# Nothing marks a request for a title, so titles get an entry of their own. VS Code sends its id as the model's name.
NO_THINKING_SUFFIX = "+no-thinking"


def model_behind(name: str, profiles: Profiles) -> str:
    """Gives the model that a request means. Under the profile `no-thinking`, its name may be an entry's for titles."""
    return name.removesuffix(NO_THINKING_SUFFIX) if NO_THINKING_PROFILE in profiles else name


def provider(served: Served, earlier_ids: Collection[str] = ()) -> Json:
    """Our entry in chatLanguageModels.json. It also renews the entries for titles that are among `earlier_ids`."""
    chosen = served.small or served.models[0]
    earlier = [model for model in served.models if model != chosen and model.name + NO_THINKING_SUFFIX in earlier_ids]
    entries = [_entry(served, model) for model in served.models]
    entries += [_entry_for_titles(served, model) for model in [*earlier, chosen]]
    return {"name": PROVIDER, "vendor": VENDOR, "apiType": "chat-completions", "models": entries}


def _entry_for_titles(served: Served, model: Capabilities) -> Json:
    return _entry(served, model) | {
        "id": model.name + NO_THINKING_SUFFIX,
        "name": f"{model.name} (no thinking)",
        "url": f"{without_profile(served.url.removesuffix('/v1'))}/p/{NO_THINKING_PROFILE}/v1/chat/completions",
        "thinking": False,
    }


def _entry(served: Served, model: Capabilities) -> Json:
    return {
        "id": model.name,
        "name": model.name,
        "url": f"{served.url}/chat/completions",
        "toolCalling": model.tools,
        "vision": bool(model.vision),
        "thinking": model.thinking,
        "maxInputTokens": input_limit(model),
        "maxOutputTokens": output_limit(model),
        "modelOptions": {"top_p": None},  # or VS Code sends 1, in place of the server's own
    }


def with_vendor(entry_id: str) -> str:
    """VS Code ignores a model for titles that is named without its vendor."""
    return f"{VENDOR}/{entry_id}"


def settings(served: Served) -> Json:
    """Our part of settings.json."""
    for_titles = with_vendor((served.small or served.models[0]).name + NO_THINKING_SUFFIX)
    models = {DEFAULT_SETTING: served.models[0].name} | dict.fromkeys(TITLE_SETTINGS, for_titles)
    return models | {"chat.defaultToCopilotHarness": False, "chat.editor.preferCopilotHarness": False}


def user_folder(environment: Mapping[str, str], platform: str = sys.platform) -> Path:
    """That of the default profile. It is Insiders' only where the stable editor has none."""
    if portable := environment.get("VSCODE_PORTABLE"):
        return Path(portable, "user-data/User")
    if moved := environment.get("VSCODE_APPDATA"):
        programs = Path(moved)
    elif platform == "win32":
        programs = Path(environment.get("APPDATA") or Path.home() / "AppData/Roaming")
    elif platform == "darwin":
        programs = Path.home() / "Library/Application Support"
    else:
        programs = Path(environment.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    stable = programs / "Code/User"
    insiders = programs / "Code - Insiders/User"
    return insiders if insiders.is_dir() and not stable.is_dir() else stable


def last_steps(served: Served) -> list[str]:
    command = '"Chat: Manage Language Models"'
    if served.needs_key:
        return [f"Reload VS Code's window. Then run {command}, and give the provider {PROVIDER} the proxy's key."]
    return [f"Reload VS Code's window. If this profile has never chatted, run {command} once."]


def _setup(served: Served) -> Setup:
    folder = user_folder(served.environment)
    notes = [
        "--write does all of this for you.",
        f"Add this provider to the list in {folder / MODELS_FILE}, beside any others.",
        f"Add these to {folder / SETTINGS_FILE}:",
        *(f"  {json.dumps(key)}: {json.dumps(value)}," for key, value in settings(served).items()),
    ]
    return Setup(json.dumps([provider(served)], indent=2), notes + last_steps(served))


VS_CODE = Agent("vscode", "Copilot in VS Code", 15_600, 32_768, _setup, setup_lists_all_models=True)
