"""Puts a note in place of each image, for a model that cannot see."""

from typing import Any

from proxy.jsonio import Json, dig
from proxy.rewrite.mends.content import as_content

_NOTE = "[An image was left out here, because this model cannot see images.]"


def images_as_notes(messages: list[Json]) -> list[Json]:
    return [
        message | {"content": _noted(message["content"])} if _has_image(message) else message for message in messages
    ]


def _is_image(part: Any) -> bool:
    return dig(part, "type") in ("image_url", "image", "input_image")


def _has_image(message: Json) -> bool:
    return isinstance(message.get("content"), list) and any(map(_is_image, message["content"]))


def _noted(parts: list[Any]) -> str | list[Any]:
    return as_content([{"type": "text", "text": _NOTE} if _is_image(part) else part for part in parts])
