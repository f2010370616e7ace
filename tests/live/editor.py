"""Real VS Code, as code-server, and its chat in a browser.

The editor ignores keys and clicks while it loads, and does not say when it has done so. So a step is repeated until its
effect is seen.
"""

import contextlib
import json
import os
import signal
import subprocess
import time

import pytest
from playwright.async_api import TimeoutError as WaitedInVain
from playwright.async_api import expect

from tests.support import ROOT, free_port, require_isolation, wait_for_port

INSTALLED = ROOT / ".tools/editor"
PATIENCE = 400  # seconds. It only ends a test that has failed
_SETTINGS = {
    "telemetry.telemetryLevel": "off",
    "update.mode": "none",
    "extensions.autoCheckUpdates": False,
    "workbench.enableExperiments": False,
    "workbench.startupEditor": "none",
}


class Editor:
    """The editor's server, with a new profile in `home`. That path must be short, since it holds sockets."""

    def __init__(self, home):
        require_isolation()
        if not (INSTALLED / "installed").exists():
            pytest.skip("run .ci/editor")
        self._home = home
        self.data = home / "data"
        (self.data / "User").mkdir(parents=True)
        (self.data / "User/settings.json").write_text(json.dumps(_SETTINGS))

    def __enter__(self):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        arguments = [INSTALLED / "node/bin/node", INSTALLED / "package/out/node/entry.js", "--auth", "none"]
        arguments += ["--bind-addr", f"127.0.0.1:{port}", "--user-data-dir", self.data]
        arguments += ["--disable-telemetry", "--disable-update-check", "--disable-workspace-trust"]
        variables = {"PATH": os.environ["PATH"], "HOME": str(self._home), "TMPDIR": str(self._home)}
        self._process = subprocess.Popen(arguments, env=variables, stdin=subprocess.DEVNULL, start_new_session=True)
        try:
            wait_for_port(port, self._process)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


class Window:
    def __init__(self, page):
        self.page = page
        page.set_default_timeout(10_000)  # for one try of a step
        self.chat = page.locator(".part.auxiliarybar")
        self._input = self.chat.locator(".interactive-input-editor .monaco-editor").last
        self._typed = self._input.locator(".view-lines")
        self.title = self.chat.locator(".chat-view-title-label")
        self._stop_button = self.chat.locator('.interactive-input-part .action-label[aria-label^="Cancel"]:visible')

    async def open(self, editor, folder):
        await self.page.emulate_media(reduced_motion="reduce")  # a spinner takes the CPU from the model
        await self.page.goto(f"{editor.url}/?folder={folder}", timeout=PATIENCE * 1000)
        await self._input.wait_for(timeout=PATIENCE * 1000)

    async def run_command(self, name):
        await self.page.keyboard.press("Escape")
        await self.page.keyboard.press("F1")
        palette = self.page.locator(".quick-input-widget")
        await palette.locator("input").fill(f">{name}")
        await palette.get_by_text(name, exact=True).first.click()

    async def manage_models(self, model):
        """Opens the list of models, and closes it once it has this one. That switches chat on in a new profile."""
        dialog = self.page.locator(".monaco-modal-editor-block")

        async def show():
            if not await dialog.count():
                await self.run_command("Chat: Manage Language Models")
            await dialog.locator(".models-table-container").get_by_text(model, exact=True).first.wait_for()

        async def close():
            if await dialog.count():
                await dialog.locator('.action-label[aria-label^="Close Modal"]').click()
            await dialog.wait_for(state="detached")

        await _repeat(show)
        await _repeat(close)

    async def new_chat(self, model):
        """It waits until the chat has chosen this model by itself."""

        async def start():
            await self.chat.locator('.action-label[aria-label^="New Chat"]').first.click()
            await expect(self.chat.locator(".interactive-request, .interactive-response")).to_have_count(0)
            await self.chat.locator(f'[aria-label="Models, {model}"]').first.wait_for(state="attached")

        await _repeat(start)

    async def ask(self, question, words):
        """Waits for an answer with these words to end, and gives its text. A question that got lost is asked again."""
        answer = self.chat.locator(".chat-most-recent-response").last.filter(has_text=words)

        async def get_the_answer():
            if not (await self._stop_button.count() or await answer.count()):
                await self._input.click()
                await self.page.keyboard.press("Control+A")
                await self.page.keyboard.insert_text(question)
                await expect(self._typed).to_have_text(question)
                await self.page.keyboard.press("Enter")
            await answer.wait_for(timeout=20_000)
            await self._stop_button.wait_for(state="detached")
            return await answer.text_content()

        return await _repeat(get_the_answer)

    async def unfold_first_thought(self, words):
        """Shows the last answer's steps, and the first thought among them, which has these words."""

        async def unfold():
            if await self.chat.locator(".completed-response-disclosure:not([open])").count():
                await self.chat.locator(".completed-response-summary").click()
            thought = self.chat.locator(".chat-persistent-reasoning").first
            if "chat-used-context-collapsed" in await thought.get_attribute("class"):
                await thought.locator(".chat-used-context-label").first.click()
            await expect(thought).not_to_contain_class("chat-used-context-collapsed")
            await expect(thought).to_contain_text(words)

        await _repeat(unfold)


async def _repeat(step):
    """Runs a step again and again, until it has seen its effect."""
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            return await step()
        except (WaitedInVain, AssertionError):
            if time.monotonic() > deadline:
                raise
