"""What is changed in VS Code's two files. Text goes in, and text comes out."""

import json
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from proxy.agents.vscode import MODEL_SETTINGS, PROVIDER, VENDOR
from proxy.commands.vscode import jsonc
from proxy.jsonio import Json, dig, listed

_FROM_THE_SERVER = ("url", "maxInputTokens", "maxOutputTokens")  # in a model's entry. Any other key may be the user's
_HIDING = {"chat.disableAIFeatures": True, "chat.agent.enabled": False}  # values that hide the chat, or its agent


class Edited(NamedTuple):
    text: str
    changes: list[str]
    warnings: list[str]


class _Document:
    def __init__(self, text: str, empty: Json | list[Any]) -> None:
        """Raises ValueError."""
        if jsonc.is_blank(text):
            line_end = "\r\n" if "\r\n" in text else "\n"
            comments = text.rstrip() + line_end if text.strip() else ""
            text = comments + json.dumps(empty) + line_end
        self.text = text
        self.value = jsonc.read(text)
        if type(self.value) is not type(empty):
            raise ValueError(f"it must hold {'an object' if isinstance(empty, dict) else 'a list'}")
        self.changes: list[str] = []

    def set(self, path: Sequence[jsonc.Key], value: Any, change: str) -> None:
        self.text = jsonc.with_value(self.text, path, value)
        self.changes.append(change)


def ids_in_our_provider(text: str) -> list[str]:
    """Reads chatLanguageModels.json. Raises ValueError."""
    ours = [provider for provider in _Document(text, []).value if _is_ours(provider)]
    ids = [dig(entry, "id") for provider in ours[:1] for entry in listed(provider, "models")]
    return [entry_id for entry_id in ids if isinstance(entry_id, str)]


def model_settings(text: str) -> Json:
    """Reads the settings that name a model out of settings.json. Raises ValueError."""
    settings = _Document(text, {}).value
    return {key: _setting(settings, key) for key in MODEL_SETTINGS}


def _is_ours(provider: Any) -> bool:
    return (dig(provider, "name"), dig(provider, "vendor")) == (PROVIDER, VENDOR)


def _setting(settings: Json, key: str) -> Any:
    """VS Code also reads `chat.defaultModel` from `{"chat": {"defaultModel": ...}}`."""
    return settings[key] if key in settings else dig(settings, *key.split("."))


def with_provider(text: str, provider: Json) -> Edited:
    """Edits chatLanguageModels.json. Where it has our provider already, that keeps its key and its other models."""
    document = _Document(text, [])
    ids = [model["id"] for model in provider["models"]]
    place = next((place for place, other in enumerate(document.value) if _is_ours(other)), None)
    if place is None:
        document.set([len(document.value)], provider, f"added the provider {PROVIDER}, with {', '.join(ids)}")
    elif entries := listed(document.value[place], "models"):
        _update_models(document, [place, "models"], list(entries), provider["models"])
    else:
        document.set([place, "models"], provider["models"], "added the models")
    warnings = []
    if gone := [entry_id for entry_id in ids_in_our_provider(text) if entry_id not in ids]:
        warnings.append(f"These are not served now, but stay in the picker until you remove them: {json.dumps(gone)}")
    return Edited(document.text, document.changes, warnings)


def _update_models(document: _Document, path: list[jsonc.Key], entries: list[Any], models: list[Json]) -> None:
    ids = [dig(entry, "id") for entry in entries]
    for model in models:
        if model["id"] not in ids:
            document.set([*path, len(ids)], model, f"added {model['id']}")
            ids.append(model["id"])
            continue
        entry = entries[place := ids.index(model["id"])]
        for key, value in model.items():
            if key not in entry or (key in _FROM_THE_SERVER and entry[key] != value):
                document.set([*path, place, key], value, f"set {key} of {model['id']} to {json.dumps(value)}")


def with_settings(text: str, wanted: Json, local_models: Collection[str]) -> Edited:
    """Edits settings.json. A setting that the user has made stays, unless its value is one of `local_models`."""
    document = _Document(text, {})
    warnings = []
    for key, value in wanted.items():
        own = _setting(document.value, key)
        if own == value:
            continue
        if own in (None, "") or own in local_models:
            document.set([key], value, f"set {key} to {json.dumps(value)}")
        else:
            effect = "so the local model is not used there" if key in MODEL_SETTINGS else "which hides the local models"
            warnings.append(f"Your {key} stays {json.dumps(own)}, {effect}. Set it to {json.dumps(value)}.")
    for key, value in _HIDING.items():
        if _setting(document.value, key) is value:
            warnings.append(f"Your {key} stays {json.dumps(value)}, which hides the chat or its agent. Remove it.")
    return Edited(document.text, document.changes, warnings)
