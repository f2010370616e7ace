"""What the model says in the benchmark: it thinks and reads a file, so many times, and then thinks and answers.

The replies depend only on the request, so a client's recorded requests fit them in every replay.
"""

import json
from pathlib import Path
from typing import NamedTuple

from aiohttp import web

from proxy.jsonio import Json

LLAMA_HEADERS = {"Server": "llama.cpp"}
_LINES_IN_A_FILE = 120
_THOUGHT = "The user wants to know what these files hold. I should look at each in turn before I say anything. " * 4
_ANSWER = "Each file lists the crates in one store, with their shelves.\n\nNothing in them looks wrong.\n"


class Script(NamedTuple):
    folder: str
    reads: int

    def write_files(self) -> None:
        for number in range(self.reads):
            lines = (f"Crate {line} of store {number} stands on the upper shelf.\n" for line in range(_LINES_IN_A_FILE))
            self._file(number).write_text("".join(lines))

    def reply(self, request: Json) -> web.Response:
        """As llama-server gives it, at /v1/chat/completions."""
        done = sum(message["role"] == "tool" for message in request["messages"])
        said: Json = {"content": _ANSWER}
        if done < self.reads and (call := self._reading(done, request.get("tools", []))):
            said = {"tool_calls": [call]}
        thought = {"role": "assistant", "reasoning_content": f"Step {done + 1}. {_THOUGHT.strip()}\n"}
        end = {"index": 0, "finish_reason": "tool_calls" if "tool_calls" in said else "stop"}
        common = {"id": f"chatcmpl-{done}", "model": request.get("model"), "created": 0}
        if not request.get("stream"):
            whole = common | {"object": "chat.completion", "choices": [end | {"message": thought | said}]}
            return web.json_response(whole, headers=LLAMA_HEADERS)
        choices = [{"index": 0, "delta": thought}, {"index": 0, "delta": said}, end | {"delta": {}}]
        events = [json.dumps(common | {"object": "chat.completion.chunk", "choices": [one]}) for one in choices]
        text = "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"])
        return web.Response(text=text, content_type="text/event-stream", headers=LLAMA_HEADERS)

    def _file(self, number: int) -> Path:
        return Path(self.folder, f"store-{number}.txt")

    def _reading(self, number: int, tools: list[Json]) -> Json | None:
        """None where no tool reads a file, as in the proxy's probe."""
        file = str(self._file(number))
        arguments = {
            "Read": {"file_path": file},
            "exec_command": {"cmd": f"cat {file}"},
            "view": {"path": file},
            "read": {"filePath": file},
        }
        if not (name := next((one["function"]["name"] for one in tools if one["function"]["name"] in arguments), None)):
            return None
        function = {"name": name, "arguments": json.dumps(arguments[name])}
        return {"index": 0, "id": f"read{number:05}", "type": "function", "function": function}
