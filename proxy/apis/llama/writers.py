"""Writes llama-server's own format: a result is one choice, and a choice's last has `stop: true`."""

from proxy.apis.openai.stream import TextStream
from proxy.apis.openai.whole import WholeText
from proxy.failure import Failure
from proxy.jsonio import Json, dumps
from proxy.wire.delta import Extras
from proxy.wire.events import Finish


def _result(model: str, index: int, text: str, extras: Extras, token_data: Extras | None) -> Json:
    result = {"index": index, "content": text, "stop": False, **extras.event}
    if "model" in result:
        result["model"] = model
    return result | token_data.event if token_data else result


def _ending(finish: Finish) -> Json:
    return {"stop": True} | ({"stop_type": "word", "stopping_word": finish.stop_string} if finish.stop_string else {})


class NativeStream(TextStream):
    """Streams one result for each event. No `[DONE]` follows the last."""

    _last_line = b""

    def _chunk(self, index: int, fields: Json, extras: Extras, token_data: Extras | None = None) -> Json:
        return _result(self._head["model"], index, fields["text"], extras, token_data)

    def _finish_chunk(self, finish: Finish) -> Json:
        return super()._finish_chunk(finish) | _ending(finish)


class WholeNative(WholeText):
    """Writes one result, or a list if there are several choices. It keeps to the client's `response_fields`."""

    def end(self, failure: Failure | None) -> bytes:
        reply = self._reply
        results = []
        for index, choice in sorted(reply.choices.items()):
            result = _result(reply.start.model, index, choice.answer.text(), choice.extras, choice.token_data)
            results.append(result | _ending(choice.finish))
        if selected := self._options.selected_fields:
            unasked = [key for key in ("index", "content", "stop", "stop_type", "stopping_word") if key not in selected]
            results = [{key: value for key, value in result.items() if key not in unasked} for result in results]
        if reply.usage.tokens:
            results[-1]["usage"] = reply.usage.tokens
        return dumps(results if len(results) > 1 else results[0])
