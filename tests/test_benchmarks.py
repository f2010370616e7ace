import sys

import psutil
import pytest

from tests.support import ROOT


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux")
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses", "/api/chat"])
async def test_the_load_client_gets_every_token_over_each_api(path, command, tmp_path):
    from benchmarks.load import Load, cpu  # they import only on Linux
    from benchmarks.servers import Server, running

    def scripted_upstream(port):
        return [sys.executable, "-m", "benchmarks.upstream", str(port)]

    with running("upstream", scripted_upstream, tmp_path, ROOT) as upstream:
        proxy = command("--upstream", upstream.url)
        server = Server("think-proxy", proxy.url, psutil.Process(proxy.process.pid))
        for stream in (True, False):
            for has_history in (False, True):
                load = Load(tokens=20, path=path, stream=stream, has_history=has_history)
                assert await cpu(server, load) > 0  # it raises on a wrong reply
