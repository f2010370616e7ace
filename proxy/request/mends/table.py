"""Lists every mend, under the name that the log and the metrics give it, in the order in which they are made.

A template's refusal seldom says what would help, so mends are tried in steps, from mild to drastic:

1. The shapes that strict templates want, such as one system message, at the start.
2. Notes in place of images.
3. Turns are joined, or get an empty one between them.

A mend with `named_by` is no guess: it is made only once a refusal's words have asked for it.

To add a mend, write a function from a body to a body, give it a row in `MENDS`, and list it in docs/mends.md. `_of` and
`_of_each_message` make such a function of a simpler one.
"""

from collections.abc import Callable
from typing import NamedTuple

from proxy import error_patterns as errors
from proxy.jsonio import Json
from proxy.request.mends import messages, schemas, turns
from proxy.request.thinking import BUDGETS, EFFORTS, SWITCHES
from proxy.wire.body import Body, FieldPath

LAST_STEP = 3
_ANY_OBJECT = {"name": "object", "schema": {"type": "object"}}


class Mend(NamedTuple):
    """One change to a refused request, and when it is made. `refusals.py` picks mends, and `build.py` makes them."""

    name: str
    change: Callable[[Body], Body]  # it gives the very same body if there is nothing to mend
    step: int = 1  # a later step is more drastic, and includes the earlier ones
    named_by: errors.Meaning | None = None  # the mend is made only after a refusal that means this


def _of(field: str, change: Callable[[list[Json]], list[Json]]) -> Callable[[Body], Body]:
    """Makes a mend of a change to a field that is a list of objects. If it is not, it is left to be refused."""

    def mend(body: Body) -> Body:
        items = body.fully_decoded(field)
        is_well_formed = isinstance(items, list) and all(type(item) is dict for item in items)
        if not is_well_formed:
            return body
        changed = change(items)
        return body if changed == items else body.with_field(field, changed)

    return mend


def _of_each_message(change: Callable[[Json], Json]) -> Callable[[Body], Body]:
    """Makes a mend of a change to one message."""
    return _of("messages", lambda all_messages: list(map(change, all_messages)))


def _without(*paths: FieldPath) -> Callable[[Body], Body]:
    """Makes a mend that removes these fields."""

    def mend(body: Body) -> Body:
        for path in paths:
            if body.at(path) is not None:
                body = body.copy()
                body.remove_at(path)
        return body

    return mend


def _any_object_as_a_schema(body: Body) -> Body:
    """Asks for any JSON object by a schema, since LM Studio refuses the format `json_object`."""
    if body.at(("response_format", "type")) != "json_object":
        return body
    return body.with_field("response_format", {"type": "json_schema", "json_schema": _ANY_OBJECT})


# The fields that a refusal of each meaning is about.
REFUSED_FIELDS: dict[errors.Meaning, tuple[FieldPath, ...]] = {
    errors.NO_EFFORT: EFFORTS,
    errors.NO_THINKING: (*EFFORTS, *SWITCHES),
    errors.NO_BUDGET: BUDGETS,
    errors.NO_KWARGS: (("chat_template_kwargs",),),
}
IMAGES_AS_NOTES = Mend("images", _of_each_message(messages.images_as_notes), step=2, named_by=errors.NO_IMAGES)
MENDS = (
    Mend("system_messages", _of("messages", turns.one_leading_system_message)),
    Mend("call_arguments", _of_each_message(messages.object_arguments)),
    Mend("assistant_content", _of_each_message(messages.plain_assistant_content)),
    Mend("tool_images", _of("messages", turns.tool_images_as_user_turns)),
    Mend("tool_schemas", _of("tools", schemas.schemas_for_a_grammar)),
    Mend("schema_limits", _of("tools", schemas.schemas_without_limits), named_by=errors.NO_GRAMMAR_FOR_SCHEMAS),
    Mend("text_parts", _of_each_message(messages.text_parts_as_strings)),
    Mend("reasoning_effort", _without(*REFUSED_FIELDS[errors.NO_EFFORT]), named_by=errors.NO_EFFORT),
    Mend("thinking_switch", _without(*REFUSED_FIELDS[errors.NO_THINKING]), named_by=errors.NO_THINKING),
    Mend("thinking_budget", _without(*REFUSED_FIELDS[errors.NO_BUDGET]), named_by=errors.NO_BUDGET),
    Mend("template_kwargs", _without(*REFUSED_FIELDS[errors.NO_KWARGS]), named_by=errors.NO_KWARGS),
    Mend("json_object", _any_object_as_a_schema, named_by=errors.NO_JSON_OBJECT),
    Mend(
        "text_beside_calls", _of_each_message(messages.text_beside_calls_as_thought), named_by=errors.TEXT_AND_THOUGHT
    ),
    Mend("call_ids", _of_each_message(messages.nine_character_ids), named_by=errors.BAD_CALL_ID),
    IMAGES_AS_NOTES,
    Mend("joined_turns", _of("messages", turns.joined_neighbours), step=3),
    Mend("alternating_turns", _of("messages", turns.alternating), step=3),
    Mend("blank_turns", _of_each_message(messages.space_if_blank), named_by=errors.BLANK_TURN),
)


def mends_for_step(step: int, refusals: str) -> list[Mend]:
    """Returns the mends up to this step that need no naming, or are named in `refusals`, the words of all so far."""
    return [mend for mend in MENDS if mend.step <= step and (not mend.named_by or mend.named_by.is_in(refusals))]


def mended(body: Body, mends: list[Mend]) -> tuple[Body, list[str]]:
    """Makes the mends in turn. Returns the body, and the names of those that changed something."""
    made = []
    for mend in mends:
        changed = mend.change(body)
        if changed is not body:
            made.append(mend.name)
        body = changed
    return body, made
