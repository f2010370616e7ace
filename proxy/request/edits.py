"""What the config changes in a request, whichever upstream gets it."""

from itertools import takewhile
from typing import Any

from proxy.config.routing import matches
from proxy.config.schema import Rules
from proxy.jsonio import Json, decoded, dig, merged
from proxy.request.history import edit_history, fill_reasoning_content
from proxy.wire.body import Body, is_system, role_of


def edited_by_config(sent: Body, rules: Rules, *, is_chat: bool, clients_late_lines: tuple[str, ...] = ()) -> Body:
    """A known client's late lines are moved beside the config's, unless that says `late_lines: []`."""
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
    if rules.system_prompt and (messages := body.objects("messages")):  # malformed ones are left to be refused
        body.replace("messages", _with_system_prompt(messages, rules.system_prompt))
    if rules.late_lines or (clients_late_lines and "late_lines" not in rules.model_fields_set):
        _move_late_lines(body, rules.late_lines, list(clients_late_lines))
    return body


def _with_system_prompt(messages: list[Json], prompt: str) -> list[Json]:
    """It goes at the end of the first system message, or becomes that."""
    for place, message in enumerate(messages):
        if is_system(message):
            if isinstance(content := decoded(message.get("content")), list):
                content = [*content, {"type": "text", "text": prompt}]
            else:
                content = f"{content}\n\n{prompt}" if content else prompt
            return [*messages[:place], message | {"content": content}, *messages[place + 1 :]]
    return [{"role": "system", "content": prompt}, *messages]


def _move_late_lines(body: Body, configs_globs: list[str], clients_globs: list[str]) -> None:
    """Moves the lines that differ between conversations behind all that does not, for the prompt cache.

    Where a known client's line ends in a sentence with a colon, that sentence stays with what it introduces.
    """
    messages, moved = list(body.objects("messages")), list[str]()
    first_user = next((place for place, message in enumerate(messages) if role_of(message) == "user"), None)
    if first_user is None or not isinstance(question := decoded(messages[first_user].get("content")), str | list):
        return

    globs = list(dict.fromkeys([*configs_globs, *clients_globs]))

    def without_late_lines(content: Any) -> Any:
        if isinstance(content, list):
            return [one | {"text": without_late_lines(one["text"])} if dig(one, "text") else one for one in content]
        if not isinstance(content, str):
            return content
        kept: list[str] = []
        for line in content.split("\n"):
            if not matches(globs, bare := line.removesuffix("\r")):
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
