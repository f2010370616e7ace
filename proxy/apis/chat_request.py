"""The parts of a chat completion request, for the APIs that are translated to it."""

from proxy.failure import Failure
from proxy.jsonio import Json
from proxy.wire.dialects import MOVED_IMAGE_NOTE, tool_call

Part = str | Json  # text, or an `image_url` part


def named_tool_choice(name: str | None, tools: list[Json]) -> Json:
    """Returns the `tool_choice` that demands this tool. Raises a 400 if it is not among `tools`."""
    if not any(tool["function"]["name"] == name for tool in tools):
        raise Failure.bad_field("tool_choice.name", "must name one of the declared tools")
    return {"type": "function", "function": {"name": name}}


def function_tool(name: str, description: str | None, parameters: Json | None) -> Json:
    schema = parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": name, "description": description or "", "parameters": schema}}


def schema_format(schema: Json, name: str | None = None) -> Json:
    return {"type": "json_schema", "json_schema": {"name": name or "reply", "schema": schema}}


def stream_fields(stream: bool) -> Json:
    """Returns the fields that ask for a stream, with its usage, or for a whole reply."""
    return {"stream": True, "stream_options": {"include_usage": True}} if stream else {"stream": False}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def left_out(what: str) -> str:
    """Returns a note that the model sees in place of what cannot be translated."""
    return f"[{what[:100]} was left out here, because this model cannot read it.]"


def text_only(parts: list[Part], separator: str) -> str:
    """Joins the parts for a message that can hold no image, with a note in the place of each."""
    texts = [part if isinstance(part, str) else left_out("An image") for part in parts]
    return separator.join(texts)


class Conversation:
    """Builds chat messages from another API's turns, in the order that chat templates accept.

    A translation adds what it meets, in the client's order, and asks for `messages` at the end. The assistant's blocks
    gather into one message, and the tools' results wait until all are there.

    What has been added never changes later, so a conversation's next request begins with its previous one.
    """

    def __init__(self) -> None:
        self._messages: list[Json] = []
        self._instructions: list[str] = []
        self._reasoning: list[str] = []  # these three make up the assistant's turn so far
        self._answer: list[str] = []
        self._calls: list[Json] = []
        self._in_assistant_turn = False
        self._latest_calls: list[Json] = []  # of the assistant's last finished turn
        self._results: list[tuple[str, list[Part]]] = []  # each with its call's id
        self.images = 0

    def add_system(self, parts: list[Part]) -> None:
        """Adds instructions. Many templates take them only first: leading ones are joined, later ones are a user's."""
        is_leading = not (self._messages or self._in_assistant_turn or self._results)
        if is_leading and all(isinstance(part, str) for part in parts):
            self._instructions += [part for part in parts if part and isinstance(part, str)]
        else:
            self.add_user(parts)

    def add_user(self, parts: list[Part]) -> None:
        self._end_assistant_turn()
        self._append_user(self._end_results() + parts)

    def add_assistant(self, *, reasoning: str = "", answer: str = "") -> None:
        """Adds to the assistant's turn, and begins one if none is open."""
        if self._results:
            self._end_tool_turn()
        self._in_assistant_turn = True
        if reasoning:
            _append_paragraph(self._reasoning, reasoning)
        if answer:
            _append_paragraph(self._answer, answer)

    def add_call(self, call_id: str, name: str, arguments: str) -> None:
        self.add_assistant()
        self._calls.append(tool_call(call_id, name, arguments))

    def add_result(self, call_id: str, parts: list[Part]) -> None:
        self._end_assistant_turn()
        self._results.append((call_id, parts))

    def messages(self) -> list[Json]:
        """Ends the open turn, and returns the whole chat."""
        self._end_assistant_turn()
        self._end_tool_turn()
        system = [{"role": "system", "content": "\n\n".join(self._instructions)}] if self._instructions else []
        return system + self._messages

    def _append_user(self, parts: list[Part]) -> None:
        """Writes a user's message. It is a plain string where it can be, since some servers take nothing else."""
        texts = [part for part in parts if isinstance(part, str)]
        if len(texts) == len(parts):
            self._messages.append({"role": "user", "content": "\n\n".join(texts)})
        else:
            self.images += len(parts) - len(texts)
            typed = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
            self._messages.append({"role": "user", "content": typed})

    def _end_assistant_turn(self) -> None:
        if not self._in_assistant_turn:
            return
        message: Json = {"role": "assistant", "content": "".join(self._answer)}
        if self._reasoning:
            message["reasoning_content"] = "".join(self._reasoning)
        if self._calls:
            message["tool_calls"] = self._calls
        self._messages.append(message)
        self._latest_calls = self._calls
        self._reasoning = []
        self._answer = []
        self._calls = []
        self._in_assistant_turn = False

    def _end_tool_turn(self) -> None:
        if images := self._end_results():
            self._append_user(images)

    def _end_results(self) -> list[Part]:
        """Writes the waiting results, and returns their images, which are for a user's message.

        They go in their calls' order, since most templates show no ids.
        """
        if len(self._results) > 1:
            positions = {call["id"]: position for position, call in enumerate(self._latest_calls)}
            self._results.sort(key=lambda result: positions.get(result[0], len(positions)))
        images: list[Part] = []
        for call_id, parts in self._results:
            texts = []
            for part in parts:
                if isinstance(part, str):
                    texts.append(part)
                else:
                    texts.append(MOVED_IMAGE_NOTE)
                    images.append(part)
            self._messages.append({"role": "tool", "tool_call_id": call_id, "content": "\n\n".join(texts)})
        self._results.clear()
        return images


def _append_paragraph(texts: list[str], text: str) -> None:
    """Appends a text that is not empty, after a blank line if the words of two blocks would run together."""
    if texts and not (texts[-1][-1].isspace() or text[0].isspace()):
        texts.append("\n\n")
    texts.append(text)
