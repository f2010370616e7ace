"""Makes the changes that the config asks for in a request, whichever upstream gets it. `plan.py` calls it."""

from itertools import takewhile
from typing import Any

from proxy.config.routing import matches
from proxy.config.schema import Rules
from proxy.jsonio import Json, decoded, dig, merged
from proxy.request.history import edit_history, fill_reasoning_content
from proxy.wire.body import Body, is_system, role_of


def edited_by_config(sent: Body, rules: Rules, *, is_chat: bool, clients_late_lines: tuple[str, ...] = ()) -> Body:
    """Returns a copy of the body with the config's edits.

    They are `request.remove`, `.default` and `.set`, in that order, and for a chat then `history_reasoning`,
    `system_prompt` and `late_lines`. A known client's late lines are moved beside the config's, unless that says
    `late_lines: []`.
    """
    body = sent.copy()
    for name in rules.request.remove:
        body.remove_at((name,) if name in body else tuple(name.split(".")))
    for key, value in rules.request.default.items():
        own = body.get(key)
        body.set(key, value if own is None else merged(value, own))
    for key, value in rules.request.set.items():
        body.set(key, merged(body.get(key), value))
    if not is_chat:
        return body
    if rules.history_reasoning == "keep":
        fill_reasoning_content(body)
    else:
        edit_history(body, rules.think.tags if rules.think else (), restore=rules.history_reasoning == "restore")
    if rules.system_prompt and body.objects("messages"):  # malformed ones are left to be refused
        body.replace("messages", _with_system_prompt(body.objects("messages"), rules.system_prompt))
    moves_clients_lines = clients_late_lines and "late_lines" not in rules.model_fields_set
    if rules.late_lines or moves_clients_lines:
        _move_late_lines(body, rules.late_lines, list(clients_late_lines))
    return body


def _with_system_prompt(messages: list[Json], prompt: str) -> list[Json]:
    """Returns the messages with the prompt at the end of the first system message, or as a new first message."""
    for place, message in enumerate(messages):
        if is_system(message):
            content = decoded(message.get("content"))
            if isinstance(content, list):
                content = [*content, {"type": "text", "text": prompt}]
            else:
                content = f"{content}\n\n{prompt}" if content else prompt
            return [*messages[:place], message | {"content": content}, *messages[place + 1 :]]
    return [{"role": "system", "content": prompt}, *messages]


def _move_late_lines(body: Body, configs_globs: list[str], clients_globs: list[str]) -> None:
    """Moves the lines that match a glob from the leading system messages to the start of the user's first.

    A prompt cache serves only up to the first difference. So a line that differs between conversations, such as
    OpenCode's "Working directory: /a/b", belongs behind all that does not.

    Where a known client's line ends in a sentence with a colon, that sentence stays with what it introduces.
    """
    messages = list(body.objects("messages"))
    first_user = next((place for place, message in enumerate(messages) if role_of(message) == "user"), None)
    if first_user is None:
        return
    question = decoded(messages[first_user].get("content"))
    if not isinstance(question, str | list):
        return

    moved: list[str] = []
    globs = list(dict.fromkeys([*configs_globs, *clients_globs]))

    def without_late_lines(content: Any) -> Any:
        if isinstance(content, list):
            return [
                part | {"text": without_late_lines(part["text"])} if dig(part, "text") else part for part in content
            ]
        if not isinstance(content, str):
            return content
        kept: list[str] = []
        for line in content.split("\n"):
            bare = line.removesuffix("\r")
            if not matches(globs, bare):
                kept.append(line)
            elif bare.endswith(":") and ". " in bare and not matches(configs_globs, bare):
                earlier, _, lead_in = line.rpartition(". ")
                moved.append(f"{earlier}.")
                kept.append(lead_in)
            else:
                moved.append(line)
        return "\n".join(kept)

    for place, message in enumerate(takewhile(is_system, messages[:first_user])):
        messages[place] = message | {"content": without_late_lines(decoded(message.get("content")))}
    if moved:
        lines = "\n".join(moved)
        both = f"{lines}\n\n{question}" if isinstance(question, str) else [{"type": "text", "text": lines}, *question]
        messages[first_user] = messages[first_user] | {"content": both}
        body.replace("messages", messages)
