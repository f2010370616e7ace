"""Every mend, under the name that the log and the metrics give it, in the order in which they are made."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from proxy.jsonio import Json, dumps, loads
from proxy.rewrite.mends import images, messages, schemas, turns
from proxy.wire.body import Body

LAST_STEP = 2


class Mend(NamedTuple):
    name: str
    field: str
    change: Callable[[Any], Any]  # gives None to remove the field
    step: int = 1  # the second step is more drastic, and includes the first
    named_by: str = ""  # a pattern; the mend is made only after a refusal that has it


def _on_objects(change: Callable[[list[Json]], list[Json]]) -> Callable[[Any], Any]:
    return lambda items: change(items) if isinstance(items, list) and all(type(one) is dict for one in items) else items


def _without_effort(kwargs: Any) -> Any:
    return {key: kwargs[key] for key in kwargs if key != "reasoning_effort"} if isinstance(kwargs, dict) else kwargs


_EFFORT = r"reasoning[_ .]effort"
MENDS = (
    Mend("system_messages", "messages", _on_objects(messages.one_leading_system_message)),
    Mend("call_arguments", "messages", _on_objects(messages.object_arguments)),
    Mend("assistant_content", "messages", _on_objects(messages.plain_assistant_content)),
    Mend("tool_schemas", "tools", _on_objects(schemas.schemas_for_a_grammar)),
    Mend("reasoning_effort", "reasoning_effort", lambda effort: None, named_by=_EFFORT),
    Mend("reasoning_effort", "chat_template_kwargs", _without_effort, named_by=_EFFORT),
    Mend("images", "messages", _on_objects(images.images_as_notes), named_by=r"image|\bvision|multi-?modal|mmproj"),
    Mend("joined_turns", "messages", _on_objects(turns.joined_neighbours), step=2),
    Mend("alternating_turns", "messages", _on_objects(turns.alternating), step=2),
    Mend("blank_turns", "messages", _on_objects(turns.space_in_empty_turns), named_by="message must have"),  # Mistral's
)


def mends_for_step(step: int, refusals: str) -> list[Mend]:
    """`refusals`: the words of all of them so far."""
    return [mend for mend in MENDS if mend.step <= step and re.search(mend.named_by, refusals, re.IGNORECASE)]


def apply_mends(body: Body, mends: list[Mend]) -> list[str]:
    """Returns the names of those that changed something."""
    made = []
    values = {
        field: loads(dumps(body.get(field)), finite=True) for field in {mend.field for mend in mends}
    }  # decoded in depth
    for mend in mends:
        if (value := mend.change(values[mend.field])) != values[mend.field]:
            made.append(mend.name)
            values[mend.field] = value
            if value is None:
                body.remove(mend.field)
            else:
                body.replace(mend.field, value)
    return list(dict.fromkeys(made))
