"""The CPU time of one request over each client API, relative to nginx and to a bare aiohttp proxy.

A small request is a greeting, and a large one is the agent's conversation in `history.py`. The reply to a large one
ends a tool loop, so its cost includes predicting the next turn. That is encoded only once the server is idle,
which here it never is.
"""

from collections.abc import Iterator
from functools import partial
from statistics import median

from benchmarks.load import MESSAGES, OLLAMA, PATH, RESPONSES, Load, cpu
from benchmarks.rounds import alternate, ratio
from benchmarks.servers import OURS, Server

_APIS = {"Chat": PATH, "Messages": MESSAGES, "Responses": RESPONSES, "Ollama": OLLAMA}
_TOKENS = 20


def loads_by_title() -> Iterator[tuple[str, Load]]:
    """A stream comes in one write, so that a row shows what a request costs. `--only cpu` shows what an event does."""
    for size, requests in {"small": 250, "large": 40}.items():
        for api, path in _APIS.items():
            for manner in ("whole", "streamed"):
                stream = manner == "streamed"
                fields = {"stream_options": {"include_usage": True}} if stream and path == PATH else {}
                load = Load(
                    _TOKENS,
                    requests=requests,
                    burst=2 * _TOKENS,
                    stream=stream,
                    path=path,
                    fields=fields,
                    has_history=size == "large",
                )
                yield f"{api}, {size}, {manner}", load


async def report_apis(servers: dict[str, Server], loads: dict[str, Load], rounds: int) -> None:
    """Prints a row for each load: think-proxy's time, and how many times each other server's that is."""
    others = [name for name in servers if name != OURS]
    print(f"{'CPU per request':30}{'KB':>6}{'us':>8}" + "".join(f"{'x ' + name:>15}" for name in others))
    for title, load in loads.items():
        results = await alternate(rounds, {name: partial(cpu, server, load) for name, server in servers.items()})
        microseconds = median(results[OURS]) * load.units / load.requests
        ratios = "".join(f"{ratio(results, OURS, name):15.2f}" for name in others)
        print(f"  {title:28}{len(load.body()) / 1000:6.1f}{microseconds:8.0f}{ratios}", flush=True)
