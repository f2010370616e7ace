"""The one internal form that every API's events are read into and written from."""

import msgspec

from proxy.jsonio import Json


class Delta(msgspec.Struct, gc=False):
    """One choice's share of one event. The mappings hold the fields that the proxy does not know, by level."""

    index: int | None = 0  # None for an event without choices, such as the one with the usage
    role: bool = False  # it opens the choice
    reasoning: str = ""
    content: str = ""
    calls: list[Json] = []
    finish: str | None = None
    stop_string: str | None = None  # the one at which the proxy ended the choice
    top: Json = {}
    choice: Json = {}
    message: Json = {}
    aligned: Json = {}  # logprobs and token numbers, which are true only of the text as it came
