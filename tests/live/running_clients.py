"""Finding other people's clients, and running them in a scratch home."""

import os

import pytest

from tests.support import ROOT, require_isolation, think_proxy

CLIENTS = ROOT / "tests/live/clients"


def installed(pattern):
    require_isolation()
    found = sorted((CLIENTS / "node_modules").glob(pattern))
    return found[0] if found else pytest.skip("run `npm install --ignore-scripts` in tests/live/clients")


async def settings(client, proxy):
    result = await think_proxy("setup", client, "--port", proxy.port)
    assert result.returncode == 0, result.stderr
    return result.stdout


def scratch(home, **variables):
    return {"cwd": home, "env": {"PATH": os.environ["PATH"], "HOME": str(home), "THINK_PROXY_KEY": "KEY"} | variables}
