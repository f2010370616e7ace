"""A client's socket that counts each write as unsent at first, as those of Windows' event loop do."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import make_mocked_request

from proxy.observe.log import log
from proxy.server.client_stream import ClientStream
from tests.support import CHAT, DONE, STREAM, chunk, until

HIGH_WATER_BYTES = 65536


@pytest.mark.parametrize(
    ("unsent", "keeps_up"), [(100, True), (HIGH_WATER_BYTES + 1, False)], ids=["one write", "a full buffer"]
)
async def test_only_a_full_buffer_holds_the_next_read_back(unsent, keeps_up):
    request = make_mocked_request("POST", CHAT)
    request.transport.is_closing.return_value = False
    request.transport.get_write_buffer_limits.return_value = 0, HIGH_WATER_BYTES
    request.transport.get_write_buffer_size.return_value = unsent
    stream = ClientStream(request, patience=60)
    await stream.begin(web.StreamResponse())
    assert stream.write(b"token", 0) is keeps_up


@pytest.mark.parametrize(("end", "status"), [(DONE, 200), (asyncio.Event(), 499)], ids=["at the end", "before it"])
async def test_the_status_of_a_client_that_leaves(serve, upstream, monkeypatch, end, status):
    statuses = []
    monkeypatch.setattr(log, "put", lambda _, event, fields: event == "request" and statuses.append(fields["status"]))
    monkeypatch.setattr(ClientStream, "unsent_bytes", lambda _: 5)
    upstream.script = [chunk("Hi", "stop" if end is DONE else None), end]
    client = await serve()
    response = await client.post(CHAT, json=STREAM)
    await (response.read() if end is DONE else response.content.readany())
    await client.session.close()
    assert await until(lambda: statuses) == [status]
