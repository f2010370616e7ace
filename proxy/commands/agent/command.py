"""Runs the tasks through a proxy of its own, which has the user's config and lasts as long as the check."""

import asyncio
import contextlib
import os
import secrets
import sys
import time
from pathlib import Path

import aiohttp

from proxy.commands.agent.findings import Findings
from proxy.commands.agent.loop import Agent, Result
from proxy.commands.agent.report import print_json, print_report
from proxy.commands.agent.tasks import TASKS
from proxy.commands.offered_models import chat_models, offer_of_upstreams
from proxy.commands.own_proxy import own_proxy
from proxy.commands.terminal import printable, say
from proxy.config.load import Source
from proxy.config.routing import NO_PROFILES, Router
from proxy.config.schema import DEFAULT_TAGS, Auth, Config
from proxy.failure import Failure
from proxy.observe.log import as_json, log
from proxy.wire.dialects import CHAT_PATH
from proxy.wire.models import Capabilities

_MOST_OUTPUT_TOKENS = 4096  # in one reply


async def check_agent(source: Source, chosen: str | None, *, prints_json: bool) -> int:
    config = source.load()
    findings = Findings()
    status = 1
    try:
        await _run_tasks(config, chosen, findings)
        status = 0 if findings.is_fit else 1
    except Failure as failure:
        during = f'The server failed in the task "{findings.results[-1].task.name}": ' if findings.results else ""
        findings.stopped = during + failure.message[:1000]
    except asyncio.CancelledError:  # by Ctrl-C
        findings.stopped = "Interrupted"
        status = 130
    (print_json if prints_json else print_report)(findings)
    if findings.stopped:
        say(findings.stopped)
    return status


async def _run_tasks(config: Config, chosen: str | None, findings: Findings) -> None:
    model = await _model(config, chosen)
    if model.may_be_uninstalled and not chosen:
        raise Failure(400, "The upstream downloads a model that it is asked for. Name one with --model")
    findings.model = model
    think = Router(config).resolve(model.name, NO_PROFILES, CHAT_PATH).rules.think
    fields = {"model": model.name, "max_tokens": min(_MOST_OUTPUT_TOKENS, model.context_or_assumed // 4)}
    print(f"Running {len(TASKS)} tasks with {printable(model.name)}. Ctrl-C ends it early.", file=sys.stderr)
    log.redirect(Path(os.devnull), as_json)
    key = secrets.token_hex()  # only this client knows it, since the proxy may hold the upstreams' keys
    headers, no_limit = {"Authorization": f"Bearer {key}"}, aiohttp.ClientTimeout(total=None)  # the proxy has its own
    async with (
        own_proxy(config.model_copy(update={"auth": Auth(api_keys=[key]), "inspector": False}), key) as (_, address),
        aiohttp.ClientSession(address, headers=headers, timeout=no_limit) as session,
    ):
        agent = Agent(session, fields, DEFAULT_TAGS + (think.tags if think else ()))
        for number, task in enumerate(TASKS, 1):
            print(f"{number:2} of {len(TASKS)}  {task.name:24}", end="", file=sys.stderr, flush=True)
            findings.results.append(result := Result(task))
            began = time.monotonic()
            try:
                await agent.do(result)
            finally:
                outcome = "done" if result.is_done else "FAILED" if result.is_over else "stopped"
                print(f"{outcome:8}{time.monotonic() - began:4.0f} s", file=sys.stderr)
            if number == 1:  # a server that loads a model on demand says more about it now
                with contextlib.suppress(Failure):
                    findings.model = await _model(config, model.name)


async def _model(config: Config, chosen: str | None) -> Capabilities:
    return chat_models(await offer_of_upstreams(config, chosen), chosen)[0]
