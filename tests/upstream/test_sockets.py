"""Windows is told not to try a closed local port again. Its socket library is a mock here."""

import socket
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from proxy.upstream import sockets
from tests.support import chat


@pytest.fixture
def control(monkeypatch):
    monkeypatch.setattr(sockets, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(sockets.ctypes, "windll", windll := Mock(), raising=False)
    return windll.ws2_32.WSAIoctl


async def test_a_connection_to_loopback_is_tried_once(serve, control):
    assert (await chat(await serve())).content == "Hi"
    assert control.call_args.args[1:4] == (0x98000011, b"\xff\xff\xfe\x00", 4)


def test_a_socket_for_another_host_is_left_alone(control):
    sockets.new_socket((socket.AF_INET, socket.SOCK_STREAM, 0, "", ("192.0.2.1", 80))).close()
    assert not control.called
