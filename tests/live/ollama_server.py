"""A real Ollama on its default port, with a home folder of its own."""

import asyncio
import json
import subprocess
import urllib.request

from tests.live.recital import write_reciting_model
from tests.support import environment, program, run, wait_for_port

PORT = 11434
URL = f"http://127.0.0.1:{PORT}"
QWEN = "RENDERER qwen3.5\nPARSER qwen3.5"  # Qwen3.5's prompt, and Ollama's own parser for its thoughts and calls

BARE = (
    'TEMPLATE "{{ range .Messages }}{{ .Content }}{{ end }}"\nPARSER qwen3.5'  # the prompt ends as the last turn does
)


class Ollama:
    def __init__(self, folder, model):
        self._folder, self._model = folder, model
        self._variables = environment(HOME=str(folder), OLLAMA_HOST=f"127.0.0.1:{PORT}", OLLAMA_NO_CLOUD="1")
        self._variables.pop("OLLAMA_CONTEXT_LENGTH", None)

    def start(self, context=2048, **more_variables):
        """With a context of None, it is a stock Ollama."""
        variables = self._variables | more_variables | ({"OLLAMA_CONTEXT_LENGTH": str(context)} if context else {})
        with (self._folder / "ollama.log").open("wb") as log:
            self._server = subprocess.Popen([program("ollama"), "serve"], env=variables, stdout=log, stderr=log)
        wait_for_port(PORT, self._server)

    def stop(self):
        self._server.terminate()
        self._server.wait()

    def restart(self, context):
        self.stop()
        self.start(context)

    async def run(self, *arguments, through=None):
        """What Ollama's command prints. `through` is a proxy for it to talk to."""
        variables = self._variables | ({"OLLAMA_HOST": through.url} if through else {})
        result = await run(program("ollama"), *arguments, cwd=self._folder, env=variables)
        assert result.returncode == 0, result.stderr
        return result.stdout

    async def loaded(self):
        """The entries of /api/ps."""
        with await asyncio.to_thread(urllib.request.urlopen, f"{URL}/api/ps") as response:
            return json.load(response)["models"]

    async def unload(self, name, through=None):
        await self.run("stop", name, through=through)
        async with asyncio.timeout(20):
            while await self.loaded():
                await asyncio.sleep(0.05)

    async def create(self, name, more=""):
        """A model of random weights, which has no tools and cannot think. A token of it is one letter."""
        template = 'TEMPLATE "{{ .System }} {{ .Prompt }} {{ .Response }}"'
        await self._create(name, f"FROM {self._model}\n{template}\nPARAMETER num_predict 3\nPARAMETER seed 1\n{more}")

    async def create_reciting(self, name, pieces, form=QWEN, **habits):
        """A model that always says these pieces. `form` is the rest of its Modelfile."""
        write_reciting_model(self._folder / f"{name}.gguf", pieces, **habits)
        await self._create(name, f"FROM ./{name}.gguf\n{form}")

    async def _create(self, name, modelfile):
        """On a busy machine, several threads would spend seconds on each token, waiting for one another."""
        (self._folder / "Modelfile").write_text(f"{modelfile}\nPARAMETER num_thread 1")
        await self.run("create", name)


def conversation(size):
    """Three turns, with about this many letters in the first two."""
    turns = [("user", "TASK " + "a" * (size // 2)), ("assistant", "b" * (size // 2)), ("user", "Go on")]
    return [{"role": role, "content": text} for role, text in turns]
