"""Looks for words in a request's instructions, which are its system messages and the user's last message."""

from typing import Literal

from proxy.jsonio import decoded, dumps
from proxy.wire.body import Body, is_system, role_of

NO_THINK = "/no_think"  # some templates, servers and models take it for a switch
Role = Literal["system", "user"]


def no_think_role(body: Body) -> Role | None:
    """Returns who writes `/no_think` in the instructions, or None."""
    return role_that_writes(body, NO_THINK)


def role_that_writes(body: Body, text: str) -> Role | None:
    """Returns whether `text` is in a system message or else in the user's last, or None if it is in neither.

    The messages are encoded anew for the search, since the client may have written any character as an escape.
    """
    messages = body.objects("messages")
    last_of_user = [message for message in messages if role_of(message) == "user"][-1:]
    spelled = dumps(text)[1:-1]
    for message in [*filter(is_system, messages), *last_of_user]:
        if spelled in dumps(decoded(message.get("content"))):
            return "system" if is_system(message) else "user"
    return None
