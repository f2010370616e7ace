"""A message's content, which is a string, a list of parts, or missing."""

from typing import Any

from proxy.jsonio import dig


def parts_of(content: Any) -> list[Any]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content}] if isinstance(content, str) else [] if content is None else [content]


def as_content(parts: list[Any]) -> str | list[Any]:
    """A plain string where there is only text, since some servers take nothing else."""
    texts = [dig(part, "text") for part in parts]
    return "\n\n".join(filter(None, texts)) if all(isinstance(text, str) for text in texts) else parts


def joined_content(contents: list[Any]) -> str | list[Any]:
    return as_content([part for content in contents if content for part in parts_of(content)])
