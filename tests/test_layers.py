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
        ("wire/__init__.py", "import aiohttp", "The rules do no I/O"),
        ("text/think.py", "from ..config import schema", "Imports point down"),
        ("reply/reply.py", "import proxy.apis.base", "Imports point down"),
        ("request/refusals.py", "import proxy.reply.reply", "Imports point down"),
        ("reply/reply.py", "import proxy.observe.log", "The rules do no I/O"),
        ("new_module.py", "", "Imports point down"),
        ("upstream/pool.py", "import proxy.apis.base", "Only the server and recordings know the client APIs"),
        ("upstream/pool.py", "import proxy.request.plan", "Upstreams know no rule and no text"),
        ("apis/base.py", "import proxy.config.schema", "A client API knows no config and no rule"),
        ("server/app.py", "from proxy.apis.ollama import writer", "The server names no client API"),
    ],
)
async def test_a_planted_import_is_caught(tmp_path, file, line, contract):
    shutil.copytree(ROOT / "proxy", tmp_path / "proxy")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    with (tmp_path / "proxy" / file).open("a") as source:
        print(line, file=source)
    result = await lint(tmp_path)
    assert result.returncode == 1 and f"{contract} BROKEN" in result.stdout
