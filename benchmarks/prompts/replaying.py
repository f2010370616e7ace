"""Sends an agent's recorded requests again, straight to the server or through `think-proxy launch`."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.prompts.counting import Count, Counter, RefusedError
from benchmarks.prompts.recording import Conversation
from benchmarks.tap import one_off_session
from proxy.agents.base import KEY_VARIABLE, Agent

# It takes the agent's place under `launch`: it tells the key, and lasts until its input ends.
_STAND_IN = f'#!/bin/sh\necho "${KEY_VARIABLE}"\ncat\n'


class Address(NamedTuple):
    url: str
    key: str = "unused"


Start = Callable[[], contextlib.AbstractAsyncContextManager[Address]]


@contextlib.asynccontextmanager
async def launched(agent: Agent, upstream: str, config: str, home: Path) -> AsyncIterator[Address]:
    """Runs the real `launch`, which keeps its state under `home`."""
    assert agent.program
    home.mkdir(exist_ok=True)
    (home / agent.program.command).write_text(_STAND_IN)
    (home / agent.program.command).chmod(0o700)
    (home / "config.yaml").write_text(config)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = [f"--upstream={upstream}", f"--port={port}", f"--config={home / 'config.yaml'}"]
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "proxy", "launch", agent.name, *options),
        env={"PATH": f"{home}{os.pathsep}{os.environ['PATH']}", "HOME": str(home)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    assert process.stdin and process.stdout and process.stderr
    try:
        if not (key := await process.stdout.readline()):
            raise SystemExit(f"`launch` failed:\n{(await process.stderr.read()).decode()}")
        yield Address(f"http://127.0.0.1:{port}", key.decode().strip())
    finally:
        process.stdin.close()
        await process.wait()


async def replay(conversation: Conversation, address: Address, counter: Counter) -> list[Count]:
    """Gives for each turn what the server read before the first reply. The user pauses between turns."""
    counter.script, counts = conversation.script, list[Count]()
    async with one_off_session(address.url) as session:
        for turn in conversation.turns:
            if counts:
                await counter.pause()
            for request in turn:
                counter.waited_for.clear()
                headers = request.headers | {"Authorization": f"Bearer {address.key}"}
                answer = await session.post(request.path, json=request.body, headers=headers)
                text = await answer.text()
                if not (answer.ok and counter.waited_for):
                    raise RefusedError(text)
                if request is turn[0]:
                    counts.append(Count(sum(one.read for one in counter.waited_for), counter.waited_for[-1].prompt))
    return counts


async def in_each_situation(conversations: dict[str, Conversation], start: Start, counter: Counter) -> list[Count]:
    """A second turn, then first turns: in another folder, in another repository, and on a cold server."""
    async with start() as address:
        _, second_turn = await replay(conversations["loop"], address, counter)
        [in_a_folder] = await replay(conversations["folder"], address, counter)
        await replay(conversations["repository"], address, counter)
        [in_a_repository] = await replay(conversations["other-repository"], address, counter)
    await counter.restart_the_server()
    async with start() as address:
        await counter.pause()
        [cold] = await replay(conversations["folder"], address, counter)
    return [second_turn, in_a_folder, in_a_repository, cold]


async def after_a_long_loop(conversations: dict[str, Conversation], start: Start, counter: Counter) -> list[Count]:
    async with start() as address:
        return (await replay(conversations["long-loop"], address, counter))[1:]


async def first_prompt(conversations: dict[str, Conversation], start: Start, counter: Counter) -> list[Count]:
    """Its whole size, without the proxy's probes."""
    async with start() as address:
        [count] = await replay(conversations["folder"], address, counter)
    return [Count(count.prompt, count.prompt)]
