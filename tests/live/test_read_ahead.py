"""Reading ahead on real llama-server, by its own count of the tokens that the clients' requests made it read."""

import asyncio
import contextlib

import pytest

from proxy.upstream import read_ahead
from tests.live.llama import TEMPLATE, Llama
from tests.live.tap import Tap
from tests.support import READ_TOOL, STREAM, call, chat, until

BATCH = 128
SLOTS = {"one slot": ["--parallel", 1], "four slots": ["--parallel", 4, "--kv-unified"]}
LAST_QUESTION = """
{%- set last = namespace(question=0) %}
{%- for message in messages %}
  {%- if message.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}
{%- endfor %}
"""
DROPS_EARLIER_THOUGHTS = LAST_QUESTION + TEMPLATE.replace("OPENING", "").replace(
    "if message.reasoning_content", "if message.reasoning_content and loop.index0 > last.question"
)


def text(word, size):
    """A token of the model is one letter."""
    return "".join(f"{word}{number}," for number in range(size))[:size]


class Scene:
    """A server with an empty cache, and a proxy before it. Time passes only where a test says that the user pauses."""

    def __init__(self, tap, client, monkeypatch):
        self.tap, self._client, self._monkeypatch = tap, client, monkeypatch
        self._proxy = client.proxy
        self._read_ahead = self._proxy.upstreams.pool.read_ahead(self._proxy.router.config.servers["main"])

    async def ask(self, body, reply, *, then_pause=False):
        """A pause lasts until the reading has ended, or until the tap has frozen it."""
        self._monkeypatch.setattr(read_ahead, "QUIET_SECONDS", 0 if then_pause else 600)
        self.tap.reply = reply
        asking = asyncio.create_task(chat(self._client, STREAM | {"model": "tiny"} | body))
        if self.tap.is_frozen:
            await until(lambda: self._proxy.open_requests)
            await asyncio.sleep(0.05)  # in which a request that does not wait would reach the server
            self.tap.thaw()
        assert (await asking).error is None
        await until(lambda: not self._proxy.open_requests)
        if then_pause:
            await asyncio.sleep(0.01)
            await until(lambda: self.tap.is_frozen or not self._read_ahead.is_at_work, seconds=120)


class Agent:
    """One conversation. Agents of one kind have the same instructions."""

    def __init__(self, scene, kind="main"):
        self._scene = scene
        self.messages = [{"role": "system", "content": text(kind, 600)}]

    async def turn(self, question, *, files=0, file_size=200, then_pause=False):
        """The model reads so many files, one at a time, and then answers."""
        self.question(question)
        for _ in range(files):
            await self.call_a_tool(text(question, file_size))
        await self.answer(then_pause=then_pause)

    def question(self, words):
        self.messages.append({"role": "user", "content": words})
        return self

    async def call_a_tool(self, result):
        calling = call(arguments=f'{{"path":"{len(self.messages)}"}}', type="function")
        await self._step(calling, calling)
        self.messages.append({"role": "tool", "tool_call_id": "c1", "content": result})

    async def answer(self, *, then_pause=False):
        await self._step("Done", {"content": "Done"}, then_pause)

    def take_back_last_turn(self):
        """Gives its question."""
        while (message := self.messages.pop())["role"] != "user":
            pass
        return message["content"]

    async def _step(self, delta, fields, then_pause=False):
        thought = {"reasoning_content": text("hm", 60)}
        body = {"messages": self.messages, "tools": [READ_TOOL]}
        await self._scene.ask(body, [thought, delta], then_pause=then_pause)
        self.messages.append({"role": "assistant", "content": ""} | thought | fields)


@pytest.fixture(params=SLOTS)
def new_scene(request, models, tmp_path, serve, monkeypatch):
    (template := tmp_path / "template.jinja").write_text(DROPS_EARLIER_THOUGHTS)
    flags = [*SLOTS[request.param], "--chat-template-file", template, "--batch-size", BATCH]

    @contextlib.asynccontextmanager
    async def start(**rules):
        with Llama(models, *flags, "--flash-attn", "off", context=16384) as llama:
            async with Tap(llama) as tap:
                yield Scene(tap, await serve(upstreams={"main": tap.url}, defaults=rules), monkeypatch)

    return start


async def after_a_tool_loop(scene, moment, kind="main"):
    """An agent whose second turn was a tool loop. `moment` is how far the reading after it has come.

    The loop is under half of the prompt. Otherwise the server would save a copy before it reads ahead, which would
    hide the cost of a request that is given another slot.
    """
    agent = Agent(scene, kind)
    await agent.turn(text("hello", 800))
    scene.tap.freezes_next_reading = moment == "running"
    await agent.turn("Read", files=2, file_size=400, then_pause=moment != "waiting")
    assert scene.tap.is_frozen == (moment == "running")
    return agent


async def the_user_answers(scene, moment):
    agent = await after_a_tool_loop(scene, moment)
    await agent.turn("Next")


async def a_second_client(scene, moment):
    await (other := Agent(scene, "other")).turn("Hi")
    agent = await after_a_tool_loop(scene, moment)
    await other.turn("Look", files=1, then_pause=True)
    await agent.turn("Next")


async def a_title(scene, moment):
    agent = await after_a_tool_loop(scene, moment)
    await scene.ask({"messages": [{"role": "user", "content": text("title", 200)}]}, ["A title"], then_pause=True)
    await agent.turn("Next")


async def subagents(scene, moment):
    """The first has instructions of its own. The second has its parent's, and so is given its parent's slot."""
    await (parent := Agent(scene)).question("Delegate").call_a_tool("Started")
    await after_a_tool_loop(scene, moment, "sub")
    await parent.call_a_tool("Found")
    await after_a_tool_loop(scene, moment)
    await parent.answer()


async def a_regenerated_answer(scene, moment):
    agent = await after_a_tool_loop(scene, moment)
    await agent.turn(agent.take_back_last_turn(), files=1)


async def an_edited_message(scene, moment):
    agent = await after_a_tool_loop(scene, moment)
    await agent.turn(f"{agent.take_back_last_turn()} another", files=1)


@pytest.mark.parametrize(
    "story", [the_user_answers, a_second_client, a_title, subagents, a_regenerated_answer, an_edited_message]
)
async def test_it_never_hurts(new_scene, story):
    async def tokens_read(moment, **rules):
        async with new_scene(**rules) as scene:
            await story(scene, moment)
            return sum(scene.tap.tokens_read)

    without = await tokens_read("waiting", read_ahead=False)
    more = {moment: await tokens_read(moment) - without for moment in ("waiting", "running", "ended")}
    print(f"{without} tokens without reading ahead, and with it {more}")
    assert max(more.values()) <= BATCH


@pytest.mark.parametrize(
    ("story", "moment"),
    [(the_user_answers, "ended"), (the_user_answers, "running"), (a_title, "running"), (a_title, "waiting")],
)
async def test_the_turn_after_a_pause_reads_at_most_two_percent(new_scene, story, moment):
    async with new_scene() as scene:
        await story(scene, moment)
    assert scene.tap.tokens_read[-1] <= 0.02 * scene.tap.tokens_in_prompt[-1]


async def test_without_it_the_whole_loop_is_read_again(new_scene):
    async with new_scene(read_ahead=False) as scene:
        await the_user_answers(scene, "ended")
    assert scene.tap.tokens_read[-1] > 0.3 * scene.tap.tokens_in_prompt[-1]
