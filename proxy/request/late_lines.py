"""Moves the lines that differ between conversations behind all that does not, for the prompt cache."""

from itertools import takewhile
from typing import Any

from proxy.config.routing import matches
from proxy.jsonio import decoded, dig
from proxy.wire.body import Body


def move_late_lines(body: Body, globs: list[str]) -> None:
    messages, moved = list(body.objects("messages")), list[str]()
    roles = (decoded(message.get("role")) for message in messages)
    first_user = next((place for place, role in enumerate(roles) if role == "user"), None)
    if first_user is None or not isinstance(question := decoded(messages[first_user].get("content")), str | list):
        return

    def without_late_lines(content: Any) -> Any:
        if isinstance(content, list):
            return [
                part | {"text": without_late_lines(part["text"])} if dig(part, "text") else part for part in content
            ]
        if not isinstance(content, str):
            return content
        kept: list[str] = []
        for line in content.split("\n"):
            (moved if matches(globs, line.removesuffix("\r")) else kept).append(line)
        return "\n".join(kept)

    leading = takewhile(lambda message: decoded(message.get("role")) in ("system", "developer"), messages[:first_user])
    for place, message in enumerate(leading):
        messages[place] = message | {"content": without_late_lines(decoded(message.get("content")))}
    if moved:
        lines = "\n".join(moved)
        question = (
            f"{lines}\n\n{question}" if isinstance(question, str) else [{"type": "text", "text": lines}, *question]
        )
        messages[first_user] = messages[first_user] | {"content": question}
        body.replace("messages", messages)
