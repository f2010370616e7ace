"""A scripted llama-server, and an agent's conversation, for the tests of the prompt cache."""

import asyncio
import json

from aiohttp import web

from tests.support import DONE, READ_TOOL, STREAM, chunk, event, stream, until

QUIET = 0.05
CALL = {"id": "c1", "type": "function", "function": {"name": "read", "arguments": "{}"}}
LOOP = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Read a"},
    {"role": "assistant", "content": "", "reasoning_content": "first", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "text"},
]
ANSWER = {"role": "assistant", "content": "Done", "reasoning_content": "last"}
QUESTION = {"role": "user", "content": "And b?"}
TITLE = STREAM


def with_tools(*messages):
    return STREAM | {"tools": [READ_TOOL], "messages": list(messages)}


END_OF_LOOP = with_tools(*LOOP)
NEXT_TURN = with_tools(*LOOP, ANSWER, QUESTION)
OTHER_CONVERSATION = with_tools(LOOP[0], QUESTION)


class Llama:
    """Answers as llama-server does. A reading ends once `may_finish` is set."""

    def __init__(self, upstream):
        self.upstream = upstream
        self.may_finish = asyncio.Event()
        self.may_finish.set()
        self.reply = stream({"reasoning_content": "last"}, "Done")
        self.refusal = None
        self.open_at_request = []  # how many others were open when each of the clients' requests came
        upstream.script = self.script
        upstream.pages["/props"] = {"chat_template": "plain"}
        upstream.pages["/slots"] = [{"is_processing": False}]
        upstream.stream_headers["Server"] = "llama.cpp"

        async def models(request):
            return web.json_response({"data": [{"id": "m"}]}, headers={"Server": "llama.cpp"})

        upstream.pages["/v1/models"] = models

    def script(self, body):
        if body.get("max_tokens") != 1:
            self.open_at_request.append(self.upstream.open - 1)
            return self.reply
        timings = {"prompt_n": 700, "cache_n": 300, "predicted_n": 1}
        progress = event({"choices": [], "prompt_progress": {"cache": 300, "processed": 400}})
        return self.refusal or [progress, self.may_finish, chunk("x", "length", timings=timings), DONE]

    @property
    def readings(self):
        return [post for post in self.upstream.posts if post.headers.get("X-Think-Proxy-Read-Ahead") == "1"]

    async def reading(self, number=1):
        await until(lambda: len(self.readings) >= number)
        return json.loads(self.readings[number - 1].body)

    async def count_after_a_pause(self):
        await asyncio.sleep(QUIET * 5)
        return len(self.readings)
