"""What is changed in VS Code's two files. Text goes in, and text comes out."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from proxy.agents.vscode import MODEL_SETTINGS, VENDOR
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


def with_provider(text: str, provider: Json) -> Edited:
    """Edits chatLanguageModels.json. Where it has our provider already, that keeps its key and its other models."""
    document = _Document(text, [])
    names = [(dig(other, "name"), dig(other, "vendor")) for other in document.value]
    if (provider["name"], VENDOR) not in names:
        ids = ", ".join(model["id"] for model in provider["models"])
        document.set([len(names)], provider, f"added the provider {provider['name']}, with {ids}")
        return Edited(document.text, document.changes, [])
    place = names.index((provider["name"], VENDOR))
    if entries := listed(document.value[place], "models"):
        _update_models(document, [place, "models"], list(entries), provider["models"])
    else:
        document.set([place, "models"], provider["models"], "added the models")
    return Edited(document.text, document.changes, [])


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


def with_settings(text: str, wanted: Json, replaceable: list[str]) -> Edited:
    """Edits settings.json. A setting that the user has made stays, unless its value is one of `replaceable`."""
    document, warnings = _Document(text, {}), []
    for key, value in wanted.items():
        own = document.value.get(key)
        if own == value:
            continue
        if own in (None, "") or own in replaceable:
            document.set([key], value, f"set {key} to {json.dumps(value)}")
        else:
            effect = "so the local model is not used there" if key in MODEL_SETTINGS else "which hides the local models"
            warnings.append(f"Your {key} stays {json.dumps(own)}, {effect}. Set it to {json.dumps(value)}.")
    for key, value in _HIDING.items():
        if document.value.get(key) is value:
            warnings.append(f"Your {key} stays {json.dumps(value)}, which hides the chat or its agent. Remove it.")
    return Edited(document.text, document.changes, warnings)
