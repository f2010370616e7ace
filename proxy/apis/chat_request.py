"""The parts of a chat completion request, for the APIs that are translated to it."""

from proxy.failure import Failure
from proxy.jsonio import Json
from proxy.wire.dialects import MOVED_IMAGE_NOTE, tool_call

Part = str | Json  # text, or an `image_url` part


def named_tool_choice(name: str | None, tools: list[Json]) -> Json:
    if not any(tool["function"]["name"] == name for tool in tools):
        raise Failure.bad_field("tool_choice.name", "must name one of the declared tools")
    return {"type": "function", "function": {"name": name}}


def function_tool(name: str, description: str | None, parameters: Json | None) -> Json:
    schema = parameters or {"type": "object", "properties": {}}
    return {"type": "function", "function": {"name": name, "description": description or "", "parameters": schema}}


def schema_format(schema: Json, name: str | None = None) -> Json:
    return {"type": "json_schema", "json_schema": {"name": name or "reply", "schema": schema}}


def stream_fields(stream: bool) -> Json:
    return {"stream": True, "stream_options": {"include_usage": True}} if stream else {"stream": False}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def left_out(what: str) -> str:
    """A note that the model sees in place of what cannot be translated."""
    return f"[{what[:100]} was left out here, because this model cannot read it.]"


class Conversation:
    """Chat messages from another API's turns, in the order that chat templates accept.

    What has been added never changes later, so a conversation's next request begins with its previous one.
    """

    def __init__(self) -> None:
        self._messages: list[Json] = []
        self._instructions: list[str] = []
        self._reasoning: list[str] = []  # these three make up the assistant's turn so far
        self._answer: list[str] = []
        self._calls: list[Json] = []
        self._in_assistant_turn = False
        self._call_positions: dict[str, int] = {}  # by id, in the latest assistant's turn
        self._results: list[tuple[str, list[Part]]] = []
        self.images = 0

    def add_system(self, parts: list[Part]) -> None:
        """Many templates take a system message only first. So the leading ones are joined, and later ones are text."""
        is_leading = not (self._messages or self._in_assistant_turn or self._results)
        if is_leading and all(isinstance(part, str) for part in parts):
            self._instructions += [part for part in parts if part and isinstance(part, str)]
        else:
            self.add_user(parts)

    def add_user(self, parts: list[Part]) -> None:
        self._end_assistant_turn()
        self._append_user(self._end_results() + parts)

    def add_assistant(self, *, reasoning: str = "", answer: str = "") -> None:
        if self._results:
            self._end_tool_turn()
        self._in_assistant_turn = True
        _append_paragraph(self._reasoning, reasoning)
        _append_paragraph(self._answer, answer)

    def add_call(self, call_id: str, name: str, arguments: str) -> None:
        self.add_assistant()
        self._calls.append(tool_call(call_id, name, arguments))

    def add_result(self, call_id: str, parts: list[Part]) -> None:
        self._end_assistant_turn()
        self._results.append((call_id, parts))

    def messages(self) -> list[Json]:
        self._end_assistant_turn()
        self._end_tool_turn()
        system = [{"role": "system", "content": "\n\n".join(self._instructions)}] if self._instructions else []
        return system + self._messages

    def _append_user(self, parts: list[Part]) -> None:
        """A plain string where it can be, since some servers take nothing else."""
        texts = [part for part in parts if isinstance(part, str)]
        self.images += len(parts) - len(texts)
        typed = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
        self._messages.append({"role": "user", "content": "\n\n".join(texts) if len(texts) == len(parts) else typed})

    def _end_assistant_turn(self) -> None:
        if not self._in_assistant_turn:
            return
        message: Json = {"role": "assistant", "content": "".join(self._answer)}
        message |= {"reasoning_content": "".join(self._reasoning)} if self._reasoning else {}
        self._messages.append(message | ({"tool_calls": self._calls} if self._calls else {}))
        self._call_positions = {call["id"]: position for position, call in enumerate(self._calls)}
        self._reasoning, self._answer, self._calls, self._in_assistant_turn = [], [], [], False

    def _end_tool_turn(self) -> None:
        if images := self._end_results():
            self._append_user(images)

    def _end_results(self) -> list[Part]:
        """Results go in their calls' order, since most templates show no ids. Their images are for a user message."""
        results, self._results = self._results, []
        images: list[Part] = []
        positions = self._call_positions
        for call_id, parts in sorted(results, key=lambda result: positions.get(result[0], len(positions))):
            texts = [part if isinstance(part, str) else MOVED_IMAGE_NOTE for part in parts]
            self._messages.append({"role": "tool", "tool_call_id": call_id, "content": "\n\n".join(texts)})
            images += [part for part in parts if not isinstance(part, str)]
        return images


def _append_paragraph(texts: list[str], text: str) -> None:
    """Words from two blocks must not run together."""
    if texts and text and not (texts[-1][-1].isspace() or text[0].isspace()):
        texts.append("\n\n")
    texts += [text] if text else []
