"""Measures each row of the benchmark's tables, and prints it."""

import argparse
import contextlib
import itertools
import re
import socket
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.prompts import replaying
from benchmarks.prompts.clients import CLIENTS
from benchmarks.prompts.counting import TEMPLATES, Count, Counter, RefusedError, counter_for
from benchmarks.prompts.recording import Conversation, conversations_of
from benchmarks.prompts.replaying import Address, Start, launched
from benchmarks.random_model import ARCHITECTURES
from proxy.agents.base import Agent
from proxy.config.schema import Listen
from proxy.server.listening import listening

_MANUAL = Path(__file__).parents[2] / "docs/prompts.md"
_SWITCHED_OFF = "defaults: {read_ahead: false, late_lines: []}"
_ALL_MODELS = list(itertools.product(TEMPLATES, reversed(ARCHITECTURES)))

_Measure = Callable[[dict[str, Conversation], Start, Counter], Awaitable[list[Count]]]


class _Table(NamedTuple):
    title: str
    columns: list[str]
    measure: _Measure
    models: list[tuple[str, str]]  # each a template and a kind
    configs: dict[str, str | None]  # by name. With None, there is no proxy


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("--only prompts; it also takes --llama-server, and --rows 'Waits.*Gemma.*Codex'")
    group.add_argument(
        "--recordings", metavar="FOLDER", type=Path, help="keep the agents' requests here, and reuse them"
    )


def _tables() -> list[_Table]:
    blocks = re.findall(r"```yaml\n(.*?)```", _MANUAL.read_text(), re.DOTALL)
    core_tools = next(block for block in blocks if "only_tools" in block)
    both = {"alone": None, "think-proxy": "{}"}
    situations = ["Second turn", "Another folder", "Another repository", "Cold server"]
    sizes: dict[str, str | None] = {"think-proxy": "{}", "core tools": core_tools}
    return [
        _Table("Waits", situations, replaying.in_each_situation, _ALL_MODELS, both),
        _Table("Long loop", ["Second turn"], replaying.after_a_long_loop, _ALL_MODELS[:1], both),
        _Table("Sizes", ["First prompt"], replaying.first_prompt, _ALL_MODELS[:1], sizes),
    ]


async def run_prompts(options: argparse.Namespace) -> None:
    if [name for _, name in socket.if_nameindex() if name != "lo" and not name.endswith(("tunl0", "sit0"))]:
        raise SystemExit("This starts other people's clients, so it needs a network with only loopback.")
    with tempfile.TemporaryDirectory() as folder:
        for table in _tables():
            titles = ["Template", "Model", "Agent", "Through", *table.columns]
            print(f"\n{table.title}: tokens read, and their share of the prompt\n")
            print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|", flush=True)
            for template, kind in table.models:
                await _print_rows(table, template, kind, options, Path(folder))


async def _print_rows(table: _Table, template: str, kind: str, options: argparse.Namespace, folder: Path) -> None:
    clients = [one for one in CLIENTS if re.search(options.rows, f"{table.title} {template} {kind} {one.agent.title}")]
    if not clients:
        return
    async with (
        contextlib.aclosing(counter_for(options.llama_server, template, kind, folder)) as counter,
        listening(counter.handle, Listen(port=0)) as (_, port),
    ):
        for client in clients:
            conversations = await conversations_of(client, options.recordings or folder)
            row = _Row(table.measure, client.agent, conversations, counter, f"http://127.0.0.1:{port}")
            for name, config in table.configs.items():
                try:
                    counts = await row.through(config)
                except RefusedError:
                    if config:
                        raise
                    name, counts = "proxy, switched off (refused alone)", await row.through(_SWITCHED_OFF)
                cells = [template, kind, client.agent.title, name, *map(str, counts)]
                print(f"| {' | '.join(cells)} |", flush=True)


class _Row(NamedTuple):
    measure: _Measure
    agent: Agent
    conversations: dict[str, Conversation]
    counter: Counter
    upstream: str  # the counter's address

    async def through(self, config: str | None) -> list[Count]:
        """Measures from an empty cache, and with nothing left by an earlier `launch`."""
        await self.counter.restart_the_server()
        with tempfile.TemporaryDirectory() as home:

            def start() -> contextlib.AbstractAsyncContextManager[Address]:
                if config is None:
                    return contextlib.nullcontext(Address(self.upstream))
                return launched(self.agent, self.upstream, config, Path(home))

            return await self.measure(self.conversations, start, self.counter)
