"""Runs each measure in alternating rounds, and prints medians of the rounds' ratios."""

import argparse
import contextlib
import re
import resource
import tempfile
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import aiohttp
import uvloop

from benchmarks import tasks
from benchmarks.apis import loads_by_title, report_apis
from benchmarks.chart import chart
from benchmarks.launch import report_launch
from benchmarks.load import MESSAGES, RESPONSES, Load, WrongReply, agent_request, cpu, latency, memory, tools
from benchmarks.prompts import tables as prompts
from benchmarks.rounds import Rounds, alternate, ratio
from benchmarks.servers import OURS, Server, started
from benchmarks.stalls import report_stalls

PACED = Load(tokens=500, clients=200, rate=50)
BURSTS = Load(tokens=20_000, clients=4, rate=10_000, burst=50)
LARGE = Load(tokens=20, stream=False, requests=200, fields=agent_request(400))
CPU = {
    "Paced text": PACED,
    "Paced tool arguments": replace(PACED, kind="arguments", fields={"tools": tools(1)}),
    "Paced, with timings": replace(PACED, fields={"timings_per_token": True}),
    "Paced, 60 tools declared": replace(PACED, fields={"tools": tools(60)}),
    "Paced, Messages": replace(PACED, path=MESSAGES),
    "Paced, Responses": replace(PACED, path=RESPONSES),
    "50 events a read": BURSTS,
    "Short request": Load(tokens=20, stream=False, requests=1500),
    "400 KB request": LARGE,
    "400 KB, Messages": replace(LARGE, path=MESSAGES),
    "400 KB, Responses": replace(LARGE, path=RESPONSES),
}


def report(title: str, results: Rounds, base: str) -> dict[str, float]:
    print(title)
    for name, values in results.items():
        each = sorted(value / other for value, other in zip(values, results[base], strict=True))
        spread = f"({each[0]:.2f} to {each[-1]:.2f})"
        print(f"  {name:24}{median(values):10.2f} us{ratio(results, name, base):9.2f}x {base} {spread}", flush=True)
    return {name: ratio(results, name, base) for name in results}


async def compare(servers: dict[str, Server], options: argparse.Namespace) -> None:
    ratios = {}
    for title, load in CPU.items():
        if not re.search(options.rows, title):
            continue
        runs = {name: partial(cpu, server, load) for name, server in servers.items() if name != "litellm"}
        problem = None
        if "litellm" in servers:
            run = partial(cpu, servers["litellm"], lighter(load))
            problem = await problem_of(run)
            if not problem:
                runs["litellm"] = run
        results = await alternate(options.rounds, runs)
        ratios[title] = report(title, results, "nginx")
        if problem:
            print(f"  LiteLLM cannot serve this: {problem}")
        if "litellm" in results:
            print(f"  LiteLLM costs {ratio(results, 'litellm', OURS):.0f}x think-proxy")
        if "baseline" in results:
            print(f"  think-proxy costs {ratio(results, OURS, 'baseline'):.2f}x the baseline")
    print_table(ratios, [name for name in servers if name != "nginx"])
    if options.chart:
        options.chart.write_text(chart({title: row[OURS] for title, row in ratios.items()}))


def lighter(load: Load) -> Load:
    """A tenth of the load and shorter replies, for LiteLLM, where a round would otherwise take minutes."""
    requests, clients = max(1, load.requests // 10), max(1, load.clients // 10)
    return replace(load, requests=requests, clients=clients, tokens=min(load.tokens, 1000))


async def problem_of(run: Callable[[], Awaitable[float]]) -> str | None:
    """Tries a run once, and says what went wrong, if anything did."""
    try:
        await run()
    except aiohttp.ClientResponseError as error:
        return f"it answers {error.status} {error.message}"
    except (WrongReply, aiohttp.ClientError, TimeoutError) as error:
        return str(error) or type(error).__name__
    return None


def print_table(ratios: dict[str, dict[str, float]], names: list[str]) -> None:
    """Prints all rows again in Markdown, for the documentation."""
    print(f"\n| CPU, relative to nginx | {' | '.join(names)} |\n|---|{'---:|' * len(names)}")
    for title, row in ratios.items():
        cells = [f"{row[name]:.1f}x" if name in row else "cannot serve it" for name in names]
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


async def added_latency(servers: dict[str, Server], rounds: int) -> None:
    load = Load(tokens=200, clients=10, rate=50, kind="clock")
    results = await alternate(rounds, {name: partial(latency, server, load) for name, server in servers.items()})
    direct = results.pop("upstream")
    added = {name: [a - b for a, b in zip(values, direct, strict=True)] for name, values in results.items()}
    report("Added median latency per event", added, "nginx")


async def features(ours: Server, rounds: int) -> None:
    for title, load in {"Paced text": PACED, "50 events a read": BURSTS}.items():
        loads = {
            "default": load,
            "copilot, tools declared": replace(load, fields={"tools": tools(60)}, headers={"X-Initiator": "user"}),
            "start string holding": replace(load, fields={"start_strings": f"w{load.tokens * 9 // 10} "}),
        }
        report(
            title, await alternate(rounds, {name: partial(cpu, ours, one) for name, one in loads.items()}), "default"
        )


async def from_ollama(ours: Server, before_ollama: Server, rounds: int) -> None:
    for title, load in {"Paced text": PACED, "50 events a read": BURSTS}.items():
        runs = {"from llama-server": partial(cpu, ours, load), "from Ollama": partial(cpu, before_ollama, load)}
        report(title, await alternate(rounds, runs), "from llama-server")


async def growth(ours: Server, rounds: int) -> None:
    def reply(tokens: int) -> Load:
        return Load(tokens=tokens, rate=50_000, burst=50)

    sized: dict[str, Callable[[int], Load]] = {
        "reply length": lambda times: reply(10_000 * times),
        "held text": lambda times: replace(reply(10_000 * times), fields={"start_strings": f"w{9_999 * times} "}),
        "tool-call size": lambda times: replace(reply(10_000 * times), kind="call", fields={"tools": tools(1)}),
        "request size": lambda times: replace(LARGE, requests=20, fields=agent_request(400 * times)),
    }
    print("The cost of ten times the")
    for name, at in sized.items():
        small, large = at(1), at(10)
        results = await alternate(rounds, {"small": partial(cpu, ours, small), "large": partial(cpu, ours, large)})
        print(f"  {name:24}{ratio(results, 'large', 'small') * large.units / small.units:10.1f}x", flush=True)


async def footprint(names: list[str], start: Callable[[str], contextlib.AbstractContextManager[Server]]) -> None:
    print("Memory, in a new process with 1,000 open streams")
    for name in names:
        with start(name) as server:
            idle, each = await memory(server, 1000)
        print(f"  {name:24}{idle:10.1f} MiB idle{each:9.1f} KiB per stream", flush=True)


async def main() -> None:
    parts = ["cpu", "apis", "latency", "features", "ollama", "growth", "memory", "launch"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--only",
        choices=[*parts, "tasks", "prompts", "stalls"],
        action="append",
        help="default: all but the last three",
    )
    parser.add_argument("--litellm", metavar="COMMAND", help="the path of LiteLLM's command, to measure its CPU too")
    parser.add_argument("--chart", metavar="FILE", type=Path, help="write the CPU ratios as an SVG")
    parser.add_argument("--rows", metavar="REGEX", default="", help="only the rows whose title matches")
    parser.add_argument("--baseline", metavar="FOLDER", type=Path, help="another checkout, to measure side by side")
    parser.add_argument("--quick", action="store_true", help="leave out a bare aiohttp proxy")
    tasks.add_options(parser)
    prompts.add_options(parser)
    options = parser.parse_args()
    chosen = options.only or parts
    if "tasks" in chosen:
        await tasks.run_tasks(options)
    if "prompts" in chosen:
        await prompts.run_prompts(options)
    if "stalls" in chosen:
        report_stalls()
    if set(chosen) & set(parts):
        await measure_costs(chosen, options)


async def measure_costs(chosen: list[str], options: argparse.Namespace) -> None:
    names = ["nginx", *([] if options.quick else ["passthrough"]), OURS]
    names += ["baseline"] if options.baseline else []
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        upstream = stack.enter_context(started("upstream", folder))
        start = partial(
            started, folder=folder, upstream=upstream.url, litellm=options.litellm, baseline=options.baseline
        )
        servers = {name: stack.enter_context(start(name)) for name in names}
        if "cpu" in chosen:
            with contextlib.ExitStack() as only_here:
                more = {"litellm": only_here.enter_context(start("litellm"))} if options.litellm else {}
                await compare(servers | more, options)
        if "apis" in chosen:
            loads = {title: load for title, load in loads_by_title() if re.search(options.rows, title)}
            await report_apis(servers, loads, options.rounds)
        if "latency" in chosen:
            await added_latency(servers | {"upstream": upstream}, options.rounds)
        if "features" in chosen:
            await features(servers[OURS], options.rounds)
        if "ollama" in chosen:
            with started("ollama_upstream", folder) as ollama, start(OURS, upstream=ollama.url) as before_ollama:
                await from_ollama(servers[OURS], before_ollama, options.rounds)
        if "growth" in chosen:
            await growth(servers[OURS], options.rounds)
        if "memory" in chosen:
            await footprint(names, start)
        if "launch" in chosen:
            report_launch(upstream.url, folder, options.rounds)


uvloop.run(main())
