"""Why the proxy cannot listen is said in words on every system."""

import errno
import os
import socket
from unittest.mock import AsyncMock

import pytest
from aiohttp import web

from proxy.config.load import ConfigError
from proxy.config.schema import Listen
from proxy.server.listening import listening


@pytest.mark.parametrize(
    ("error", "words"),
    [
        pytest.param(OSError(errno.EADDRINUSE, ""), "already in use", id="a port in use"),
        pytest.param(OSError(errno.EADDRNOTAVAIL, ""), "no such address", id="another machine's address"),
        pytest.param(socket.gaierror(11001, ""), "no such address", id="an unknown name"),
    ],
)
async def test_the_reason_does_not_need_the_c_library(monkeypatch, error, words):
    monkeypatch.setattr(os, "strerror", lambda _: "Unknown error")  # as on Windows
    monkeypatch.setattr(web.TCPSite, "start", AsyncMock(side_effect=error))
    with pytest.raises(ConfigError) as refusal:
        async with listening(AsyncMock(), Listen(port=0)):
            pass
    assert words in refusal.value.problems[0]
