"""The import contracts in pyproject.toml hold, and each catches the fault that it is there for."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, environment, run


async def lint(folder):
    return await run(
        Path(sys.executable).with_name("lint-imports"), "--no-cache", cwd=folder, env=environment(PYTHONPATH="")
    )


async def test_the_contracts_hold():
    result = await lint(ROOT)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    ("file", "line", "contract"),
    [
        pytest.param("wire/__init__.py", "import aiohttp", "The rules do no I/O", id="the network in wire"),
        pytest.param(
            "observe/log.py",
            "import aiohttp",
            "Only commands, the server and upstreams touch the network",
            id="the network in the log",
        ),
        pytest.param(
            "agents/base.py",
            "import socket",
            "Only commands, the server and upstreams touch the network",
            id="a socket in agents",
        ),
        pytest.param(
            "recording/folder.py", "import http.client", "reach no network by another way", id="HTTP in recordings"
        ),
        pytest.param("text/think.py", "from ..config import schema", "Imports point down", id="config in text"),
        pytest.param("reply/reply.py", "import proxy.apis.base", "Imports point down", id="an API in reply"),
        pytest.param("request/refusals.py", "import proxy.reply.reply", "Imports point down", id="reply in request"),
        pytest.param("reply/reply.py", "import proxy.observe.log", "The rules do no I/O", id="the log in reply"),
        pytest.param("new_module.py", "", "Imports point down", id="a module in no layer"),
        pytest.param(
            "upstream/pool.py",
            "import proxy.apis.base",
            "Only the server and recordings know the client APIs",
            id="an API in upstream",
        ),
        pytest.param(
            "upstream/pool.py",
            "import proxy.request.plan",
            "Upstreams know no rule and no text",
            id="a rule in upstream",
        ),
        pytest.param(
            "apis/base.py",
            "import proxy.config.schema",
            "A client API knows no config and no rule",
            id="config in an API",
        ),
        pytest.param(
            "server/app.py",
            "from proxy.apis.ollama import writer",
            "The server names no client API",
            id="one API in the server",
        ),
    ],
)
@pytest.mark.slow
async def test_a_planted_import_is_caught(tmp_path, file, line, contract):
    shutil.copytree(ROOT / "proxy", tmp_path / "proxy")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    with (tmp_path / "proxy" / file).open("a") as source:
        print(line, file=source)
    result = await lint(tmp_path)
    assert result.returncode == 1 and f"{contract} BROKEN" in " ".join(result.stdout.split())
