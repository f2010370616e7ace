"""Writes a reply as one of OpenAI's JSON documents."""

from proxy.apis.joined import JSON_TYPE, JoinedChoice, JoinedReply
from proxy.apis.openai.stream import call_entry, head_fields
from proxy.failure import Failure
from proxy.jsonio import Json, dumps, loads, new_id
from proxy.wire.delta import NO_EXTRAS
from proxy.wire.events import Event, Writer, WriterOptions


class WholeText(Writer):
    """Writes a text completion at the reply's end. If nothing was changed, it sends the upstream's own bytes."""

    content_type = JSON_TYPE
    _object = "text_completion"

    def __init__(self, options: WriterOptions) -> None:
        self._options = options
        self._reply = JoinedReply(options.reply_bytes)

    def write(self, event: Event) -> bytes:
        self._reply.add(event)
        return b""

    def end(self, failure: Failure | None) -> bytes:
        reply = self._reply
        usage = self._reply.usage
        document: Json = {}
        choices = []
        for index, choice in sorted(reply.choices.items()):
            token_data = choice.token_data or NO_EXTRAS
            document |= choice.extras.event | (token_data.event if index == 0 else {})
            own = {"index": index, "finish_reason": choice.finish.reason} | self._text_fields(choice)
            choices.append(choice.extras.choice | token_data.choice | own)
        document |= usage.event_extras | ({"usage": usage.tokens} if usage.tokens else {})
        document |= head_fields(reply.start, self._object) | {"choices": choices}
        if usage.whole_body and _is_same(usage.whole_body, document):
            return usage.whole_body
        return dumps(document | {"choices": list(map(self._with_required_fields, choices))})

    def _with_required_fields(self, choice: Json) -> Json:
        return {"logprobs": None} | choice

    def _text_fields(self, choice: JoinedChoice) -> Json:
        return {"text": choice.answer.text()}


class WholeChat(WholeText):
    """Writes a chat completion, whose choices have a message in place of a text."""

    _object = "chat.completion"

    def _with_required_fields(self, choice: Json) -> Json:
        return {"logprobs": None} | choice | {"message": {"refusal": None, "annotations": []} | choice["message"]}

    def _text_fields(self, choice: JoinedChoice) -> Json:
        message: Json = {"role": "assistant", "content": None} | choice.extras.message
        calls = choice.calls
        if choice.answer.size or not calls:
            message["content"] = choice.answer.text()
        if choice.reasoning.size:
            if self._options.reasoning_id:
                message["cot_id"] = new_id("cot_")
            message |= dict.fromkeys(self._options.reasoning_fields, choice.reasoning.text())
        if calls:
            message["tool_calls"] = list(map(call_entry, calls))
        return {"message": message}


def _is_same(upstreams: bytes, document: Json) -> bool:
    try:
        return bool(loads(upstreams) == document)
    except ValueError:
        return False
