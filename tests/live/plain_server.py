"""llama-cpp-python's server, which stands for any that has only OpenAI's routes, as most NPU servers do.

It splits no thought out, parses no call, and reports nothing about a model. It does take a grammar.
"""

import json
import subprocess
import sys

import pytest

from tests.support import ROOT, free_port, wait_for_port

PYTHON = ROOT / ".tools/llama-cpp-python/bin/python"  # where .ci/run installs it, apart from the tests' own Python
CONTEXT = 4096
# It has no place for tools, and none for calls.
TEMPLATE = r"""
{%- for message in messages %}{{ '<|im_start|>' + message.role + '\n' + (message.content or '') + '<|im_end|>\n' }}
{%- endfor %}{{ '<|im_start|>assistant\n' -}}
"""


class PlainServer:
    """Serves the `tiny.gguf` in a folder under the name `m`."""

    def __init__(self, folder):
        if not PYTHON.exists():
            pytest.skip(f"llama-cpp-python is not installed for {PYTHON}")
        self._port = free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        model, settings = folder / "plain.gguf", folder / "plain.json"
        copy = [sys.executable, "-m", "gguf.scripts.gguf_new_metadata", folder / "tiny.gguf", model]
        subprocess.run([*copy, "--chat-template", TEMPLATE], check=True, capture_output=True)
        loading = {"model": str(model), "model_alias": "m", "n_ctx": CONTEXT, "n_threads": 1, "n_threads_batch": 1}
        settings.write_text(json.dumps({"host": "127.0.0.1", "port": self._port, "models": [loading]}))
        with (folder / "plain.log").open("wb") as log:
            arguments = [PYTHON, "-I", "-m", "llama_cpp.server", "--config_file", settings]
            self._process = subprocess.Popen(arguments, stdout=log, stderr=log)

    def __enter__(self):
        wait_for_port(self._port, self._process)
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
