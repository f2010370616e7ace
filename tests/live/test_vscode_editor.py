"""Real VS Code, from a new profile, on the real command and llama-server. The model's words are scripted.

SCREENSHOT=docs/vscode.png renews the README's picture.
"""

import asyncio
import contextlib
import itertools
import json
import os
import string
import tempfile
from pathlib import Path
from typing import NamedTuple

import gguf
import pytest
from aiohttp import web
from playwright.async_api import expect

from benchmarks.random_model import finish_with_a_random_layer
from tests.live.editor import PATIENCE, Editor, Window
from tests.live.llama import CONTEXT, TEMPLATE, Llama
from tests.live.recital import END
from tests.live.tap import Tap
from tests.support import stream, think_proxy, until

MODEL = "tiny"
TOOLS = 36  # of the agent, in the version that .ci/editor installs
TITLE = "Mending the greeting"
TASK = "Make the tests pass."
THOUGHT = "The tests say what is expected, so I read them first."
MENDED = "The greeting had a typo. It now says Hello."
GREETING = "Are you there?"
ANSWERS = {GREETING: "I am here.", "Thank you.": "You are welcome.", "A new matter.": "Tell me about it."}
SOURCE = 'def greet(name):\n    return f"Helo, {name}!"\n'
# So long that a second turn misses its figure unless the loop is read ahead.
TESTS = "".join(f'def test_guest_{n}():\n    assert greet("{n}") == "Hello, {n}!"\n' for n in range(100))


class Chat(NamedTuple):
    body: dict
    share_read: float  # of its prompt, by llama-server's own count


class PromptSize(NamedTuple):
    tools: int
    system_characters: int


class ScriptedModel(Tap):
    """Writes its thoughts and calls as tags in its text, so that the proxy has to take them out."""

    def __init__(self, llama, project):
        super().__init__(llama)
        self._project = project
        self.agent_chats, self.side_chats = [], []
        self.greeting_sizes = []

    async def _read_and_reply(self, body):
        if body.get("tools") and GREETING in str(body["messages"][-1]):
            self.greeting_sizes.append(PromptSize(len(body["tools"]), len(body["messages"][0]["content"])))
            return web.Response(body=b"".join(stream(ANSWERS[GREETING])), content_type="text/event-stream")
        self.reply = [{"content": self._agents_text(body["messages"]) if body.get("tools") else TITLE}]
        response = await super()._read_and_reply(body)
        chats = self.agent_chats if body.get("tools") else self.side_chats
        chats.append(Chat(body, self.tokens_read[-1] / self.tokens_in_prompt[-1]))
        return response

    def _agents_text(self, messages):
        question = next(str(message["content"]) for message in reversed(messages) if message["role"] == "user")
        if TASK not in question:
            return "<think>That needs no tool.</think>" + next(ANSWERS[key] for key in ANSWERS if key in question)
        source, tests = str(self._project / "greet.py"), str(self._project / "test_greet.py")
        steps = [
            f"<think>{THOUGHT}</think>" + call_as_text("read_file", filePath=tests, startLine=1, endLine=200),
            call_as_text("read_file", filePath=source, startLine=1, endLine=2),
            "<think>A letter is missing.</think>"
            + call_as_text("replace_string_in_file", filePath=source, oldString="Helo", newString="Hello"),
            MENDED,
        ]
        return steps[sum(message["role"] == "tool" for message in messages)]


def call_as_text(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def write_model_of_syllables(path):
    """A token is up to three letters. At one letter each, VS Code's prompt would fill the context."""
    kind = gguf.TokenType
    signs, letters = ["▁", *map(chr, range(33, 127))], "▁" + string.ascii_lowercase
    pieces = map("".join, [*signs, *itertools.product(signs, repeat=2), *itertools.product(letters, repeat=3)])
    tokens = {"<unk>": kind.UNKNOWN, "<s>": kind.CONTROL, "</s>": kind.CONTROL}
    tokens |= {f"<0x{byte:02X}>": kind.BYTE for byte in range(256)} | dict.fromkeys(pieces, kind.NORMAL)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_token_scores([0.0] * len(tokens))
    finish_with_a_random_layer(writer, len(tokens), 64, CONTEXT)


@pytest.fixture
def llama(tmp_path):
    """It has the README's flags. Its template writes each tool in full, as a real model's does."""
    write_model_of_syllables(tmp_path / "tiny.gguf")
    template = tmp_path / "whole_tools.jinja"
    template.write_text(TEMPLATE.replace("OPENING", "").replace("tool.function.name", "(tool | tojson)"))
    flags = ["--chat-template-file", template, "--slot-prompt-similarity", 0, "--flash-attn", "off"]
    says_nothing = ["--logit-bias", f"{END}+100"]  # a random byte may not be UTF-8, which fails a reading
    with Llama(tmp_path, *flags, *says_nothing) as server:
        yield server


@pytest.fixture
def short_home():
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


@pytest.fixture
def editor(short_home):
    return Editor(short_home)


@pytest.fixture
def project(short_home):
    (folder := short_home / "greeter").mkdir()
    (folder / "greet.py").write_text(SOURCE)
    (folder / "test_greet.py").write_text(TESTS)
    return folder


@pytest.mark.timeout(1800)
async def test_from_a_new_profile_to_an_edit(editor, project, llama, command, page):
    """It is one story, since the editor takes long to start."""
    await page.set_viewport_size({"width": 1200, "height": 800})
    window = Window(page)
    async with contextlib.AsyncExitStack() as model_server:
        model = await model_server.enter_async_context(ScriptedModel(llama, project))
        proxy = command("--upstream", model.url)
        setup = await think_proxy("setup", "vscode", "--write", "--user-data-dir", editor.data, "--port", proxy.port)
        assert setup.returncode == 0, setup.stderr
        with editor:
            await window.open(editor, project)
            await window.manage_models(MODEL)
            await chat_until_the_prompt_is_whole(window, model)

            await window.new_chat(MODEL)
            await an_agent_edits_a_file(window, project)
            await expect(window.title).to_contain_text(TITLE, timeout=PATIENCE * 1000)
            if path := os.environ.get("SCREENSHOT"):
                await take_the_picture(window, path)

            await until(lambda: has_read_the_loop_ahead(proxy), PATIENCE)
            await small_talk(window, "Thank you.")
            second_turn = model.agent_chats[-1].share_read
            await window.new_chat(MODEL)
            await small_talk(window, "A new matter.")
            new_chat = model.agent_chats[-1].share_read
            print(f"A second turn read {second_turn:.1%} of its prompt, and a new chat {new_chat:.1%}")
            assert second_turn <= 0.05 and new_chat <= 0.05

            assert {chat.body.get("enable_thinking") for chat in model.side_chats} == {False}
            assert {chat.body.get("enable_thinking") for chat in model.agent_chats} == {None}

            await model_server.aclose()
            assert '{"error"' not in await window.ask(GREETING, "Is it running, and at that address?")


async def chat_until_the_prompt_is_whole(window, model):
    """Extensions add tools and instructions as they load, which would spoil a figure. No server reads these chats."""
    sizes = model.greeting_sizes
    async with asyncio.timeout(PATIENCE):
        while len(sizes) < 2 or sizes[-1] != sizes[-2] or sizes[-1].tools < TOOLS:
            await window.new_chat(MODEL)
            await small_talk(window, GREETING)
            print(sizes[-1])


async def small_talk(window, question):
    await window.ask(question, ANSWERS[question])


async def an_agent_edits_a_file(window, project):
    await window.ask(TASK, MENDED)
    await until(lambda: (project / "greet.py").read_text() == SOURCE.replace("Helo", "Hello"), PATIENCE)
    await window.unfold_first_thought(THOUGHT)
    shown = await window.chat.text_content()
    assert not [tag for tag in ("<think", "think>", "tool_call", '"arguments"') if tag in shown]


def has_read_the_loop_ahead(proxy):
    """The loop's last request is the last with the profile `copilot`. Its reading has its id."""
    last = [line for line in proxy.log() if line.get("profile") == "copilot"][-1]
    return any(line["id"] == last["id"] and line["result"] == "read" for line in proxy.log("read ahead"))


async def take_the_picture(window, path):
    page = window.page
    await page.locator(".explorer-folders-view").get_by_text("greet.py", exact=True).click()
    await page.locator(".part.editor .view-lines").get_by_text("Hello").first.wait_for()
    await window.run_command("View: Toggle Primary Side Bar Visibility")
    await page.set_viewport_size({"width": 960, "height": 680})
    await page.wait_for_timeout(2000)  # for the layout
    edge = await window.chat.bounding_box()
    await page.mouse.move(edge["x"] - 1, 300)
    await page.mouse.down()
    await page.mouse.move(470, 300, steps=5)
    await page.mouse.up()
    await page.mouse.move(200, 400)
    await page.wait_for_timeout(2000)  # for animations
    await page.screenshot(path=path)
