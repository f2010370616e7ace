import os

import pytest
from playwright.async_api import async_playwright, expect

from tests.live.llama import Llama, write_model
from tests.live.ollama_server import Ollama
from tests.support import program, require_isolation

expect.set_options(timeout=30_000)  # a limit that only ends a test that has failed, even on a busy machine


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_model(folder / "tiny.gguf")
    return folder


@pytest.fixture(scope="session")
def splitting(models):
    """llama-server in its default mode, in which it splits reasoning out."""
    with Llama(models) as server:
        yield server


@pytest.fixture(scope="session")
def inline(models):
    with Llama(models, "--reasoning-format", "none") as server:
        yield server


@pytest.fixture
async def ollama(models, tmp_path):
    """It has a context of 2048 tokens, and the model `tiny`."""
    require_isolation()
    (server := Ollama(tmp_path, models / "tiny.gguf")).start()
    try:
        await server.create("tiny")
        yield server
    finally:
        server.stop()


@pytest.fixture
async def page():
    require_isolation()
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program("chromium"), env=dict(os.environ))
        yield await browser.new_page(viewport={"width": 1100, "height": 480})
        await browser.close()


@pytest.fixture
def home(tmp_path):
    folder = tmp_path / "home"
    folder.mkdir()
    (folder / "note.txt").write_text("FILE-TEXT")
    return folder
