"""The tasks of `think-proxy check --agent` on a real model: with its server alone, and behind each proxy.

Every finished task is a line in the results file, so a run that is started again goes on where it ended.
"""

import argparse
import asyncio
import contextlib
import json
import os
import re
import shlex
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from benchmarks import prepare
from benchmarks.servers import running, until_healthy
from benchmarks.tap import Cost, Tap, one_off_session, tapped
from proxy.commands.agent.loop import Agent, Fault, Result
from proxy.commands.agent.tasks import TASKS
from proxy.failure import Failure

Line = dict[str, Any]
Command = Callable[[str, int], list[str]]  # from the upstream's address and a port
ALONE = "server alone"


class Row(NamedTuple):
    name: str
    thinks: bool
    seeds: tuple[int, ...]
    max_tokens: int


ROWS = (Row("thinking off", False, (1, 2, 3), 512), Row("thinking on", True, (1, 2, 3), 1024))


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("--only tasks; `python -m benchmarks.prepare` makes the defaults").add_argument
    add("--gguf", metavar="FILE", type=Path, default=prepare.MODEL, help="the model")
    add("--llama-server", metavar="PATH", type=Path, default=prepare.LLAMA_SERVER)
    add("--llama-flags", metavar="FLAGS", default="", help="more of them, as in --llama-flags='-ngl 99'")
    add("--forge-python", metavar="PATH", type=Path, default=prepare.FORGE_PYTHON, help="one that has forge-guardrails")
    add("--rule", metavar="YAML", action="append", default=[], help="a further column: think-proxy with these rules")
    add("--columns", metavar="REGEX", default="", help="run only the columns whose title matches")
    add("--results", metavar="FILE", type=Path, default=prepare.FOLDER / "tasks.jsonl", help="where it goes on from")


def _columns(options: argparse.Namespace, folder: Path) -> dict[str, Command | None]:
    def think_proxy(*flags: str) -> Command:
        return lambda url, port: [sys.executable, "-m", "proxy", f"--port={port}", f"--upstream={url}", *flags]

    def forge(mode: str) -> Command:
        flags = ["--backend=llamaserver", f"--backend-capability={mode}", "--backend-timeout=3600"]
        flags += ["--inject-respond-tool"]  # without it, forge takes each final answer for a failed call
        command = [str(options.forge_python), "-m", "forge.proxy", *flags]
        return lambda url, port: [*command, f"--port={port}", f"--backend-url={url}"]

    columns = {ALONE: None, "think-proxy": think_proxy()}
    for number, rules in enumerate(options.rule):
        (config := folder / f"{number}.yaml").write_text(f"defaults: {{{rules}}}")
        columns[f"think-proxy, {rules}"] = think_proxy(f"--config={config}")
    if options.forge_python.exists():
        columns |= {f"forge, {mode}": forge(mode) for mode in ("native", "prompt")}
    else:
        print(f"forge is left out, since there is no {options.forge_python}")
    return {title: command for title, command in columns.items() if re.search(options.columns, title)}


def _read_results(options: argparse.Namespace) -> list[Line]:
    """Those of this model. A line that an interrupted run left half written is run again."""
    text = options.results.read_text() if options.results.exists() else ""
    lines = [json.loads(line) for line in text.splitlines() if line.endswith("} ")]
    return [line for line in lines if line["model"] == options.gguf.name]


def _keep(results: Path, line: Line) -> None:
    results.parent.mkdir(parents=True, exist_ok=True)
    with results.open("a") as file:
        file.write(f"\n{json.dumps(line)} ")  # the space marks it as whole
    print(
        f"{line['row']}, seed {line['seed']}, {line['column']}, {line['name']}: {line['reason'] or 'done'}", flush=True
    )


async def _run_column(options: argparse.Namespace, row: Row, title: str, url: str, tap: Tap, server_url: str) -> None:
    lines = [line for line in _read_results(options) if (line["row"], line["column"]) == (row.name, title)]
    finished = {(line["seed"], line["name"]) for line in lines}
    seeds = [seed for seed in row.seeds if re.search(options.rows, f"{row.name}, seed {seed}")]
    async with one_off_session(url) as session:
        for seed, task in [(seed, task) for seed in seeds for task in TASKS if (seed, task.name) not in finished]:
            fields = {"model": "model", "max_tokens": row.max_tokens, "seed": seed}
            fields["chat_template_kwargs"] = {"enable_thinking": row.thinks}
            result, tap.cost = Result(task), Cost()
            try:
                await Agent(session, fields).do(result)
            except Failure as failure:
                await until_healthy(server_url, tries=1)  # a proxy's failure is a result; a dead server is none
                result.is_over, result.fault = True, Fault("refused", f"an error: {failure.message[:200]}")
            await asyncio.sleep(0.1)  # until the tap has seen the last reply's end
            place = {"model": options.gguf.name, "row": row.name, "seed": seed, "column": title}
            _keep(options.results, place | result.as_json() | asdict(tap.cost))


async def run_tasks(options: argparse.Namespace) -> None:
    for file in (options.gguf, options.llama_server):
        if not file.exists():
            raise SystemExit(f"There is no {file}. Run `python -m benchmarks.prepare`, or see --help.")
    flags = f"--alias model --ctx-size 16384 --parallel 1 --threads {os.cpu_count()}".split()
    llama = [str(options.llama_server.absolute()), "--model", str(options.gguf), *flags]
    llama += shlex.split(options.llama_flags)
    with (
        tempfile.TemporaryDirectory() as name,
        running("llama-server", lambda port: [*llama, "--port", str(port)], folder := Path(name)) as server,
    ):
        await until_healthy(server.url, tries=1200)
        columns = _columns(options, folder)
        async with tapped(server.url, options.results.with_name(f"replies-{options.gguf.stem}")) as (tap, tap_url):
            for row in ROWS:
                for title, command in columns.items():
                    with contextlib.ExitStack() as stack:
                        url = tap_url
                        if command:  # it starts in a thread, since it may ask the tap before it listens
                            proxy = running("proxy", partial(command, tap_url), folder)
                            url = (await asyncio.to_thread(stack.enter_context, proxy)).url
                        await _run_column(options, row, title, url, tap, server.url)
    _print_table(_read_results(options))


def _print_table(lines: list[Line]) -> None:
    print("\n| Row | Column | Tasks done | By seed | Prompt tokens | Output tokens | Upstream requests | Faults |")
    print("|---" * 8 + "|")
    for row in ROWS:
        for title in dict.fromkeys(line["column"] for line in lines if line["row"] == row.name):
            cell = [line for line in lines if (line["row"], line["column"]) == (row.name, title)]
            seeds_run = sorted({line["seed"] for line in cell})
            by_seed = [sum(line["done"] for line in cell if line["seed"] == seed) for seed in seeds_run]
            prompt, output, requests = (
                mean(line[key] for line in cell) for key in ("prompt_tokens", "output_tokens", "upstream_requests")
            )
            faults = Counter(line["fault"] for line in cell if line["fault"]).most_common()
            print(
                f"| {row.name} | {title} | {sum(by_seed)} of {len(cell)} | {', '.join(map(str, by_seed))} "
                f"| {prompt:,.0f} | {output:,.0f} | {requests:.1f} | {', '.join(f'{n} {k}' for k, n in faults)} |"
            )
    print("\nTokens and requests are means for one task.")
