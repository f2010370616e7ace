"""`think-proxy launch AGENT`: runs a coding agent on the local model, through a proxy that lasts as long as it does."""

import asyncio
import contextlib
import logging
import os
import secrets
import shutil
import sys
import tempfile
import time
from pathlib import Path

from proxy.agents.base import KEY_VARIABLE, Agent, Program, Served, context_in_words
from proxy.agents.warnings import warning_about
from proxy.commands.agent_process import run_in_terminal
from proxy.commands.batch_files import exact_command
from proxy.commands.default_model.watcher import keeping_own_default
from proxy.commands.find_program import find_program
from proxy.commands.launch_context import keeping_loaded, with_enough_context
from proxy.commands.launch_read_ahead import reading_ahead
from proxy.commands.offered_models import chat_models, named_model, offer_of_upstreams
from proxy.commands.own_proxy import own_proxy
from proxy.commands.terminal import printable, say
from proxy.config.schema import Config
from proxy.failure import Failure
from proxy.observe.log import LibraryHandler, as_json, log
from proxy.server.run import run_loop
from proxy.wire.models import Capabilities

_KEPT_SECONDS = 30 * 24 * 3600  # for which a launch's folder stays


def launch(config: Config, agent: Agent, chosen: str | None, chosen_small: str | None, arguments: list[str]) -> int:
    if not (program := agent.program):
        say(f"{agent.title} is no terminal program. Start `think-proxy`, then run `think-proxy setup {agent.name}`.")
        return 2
    if not find_program(program.command):
        say(f"`{program.command}` is not installed, or not on PATH. Install it: npm install -g {program.npm_package}")
        return 127
    try:
        offered, small = _choose_models(config, chosen, chosen_small)
        models = with_enough_context(offered, small, agent.context)
        if warning := warning_about(models[0], [agent]):
            say(warning)
        if models[0].context and models[0].context <= agent.first_prompt:  # its first request would fail
            return 1
        gets = f"{agent.title} gets {models[0].name}, with {context_in_words(models[0])}"
        if offered[0].context != models[0].context:
            gets += f", raised from {offered[0].context_or_assumed:,}, which takes more memory"
        return run_loop(_run_agent(config, gets, program, models, small, arguments))
    except Failure as failure:
        say(failure.message)
    except OSError as error:
        say(f"{agent.title} cannot be started: {error}")
    return 1


def _choose_models(
    config: Config, chosen: str | None, small: str | None
) -> tuple[list[Capabilities], Capabilities | None]:
    try:
        if not chosen:
            models = chat_models(asyncio.run(offer_of_upstreams(config, None, small, load=False)), None, small)
            chosen = _pick(models[:-1] if small and models[1:] and models[-1].name == small else models).name
        offer = asyncio.run(offer_of_upstreams(config, chosen, small))
    except Failure as failure:
        if failure.status == 502:
            advice = "Start one, as with `llama-server -m MODEL.gguf --ctx-size 65536`, or give --upstream URL"
            addresses = ", ".join(upstream.url for upstream in config.servers.values())
            failure.message = f"No model server answers at {addresses}. {advice}."
        raise
    return chat_models(offer, chosen, small), named_model(offer, small)


def _pick(models: list[Capabilities]) -> Capabilities:
    if len(models) == 1 and not models[0].may_be_uninstalled:
        return models[0]
    if not (sys.stdin and sys.stdin.isatty()):
        raise Failure(400, f"Choose a model with --model NAME: {', '.join(model.name for model in models)}")
    choices = {str(number): model for number, model in enumerate(models, 1)}
    for number, model in choices.items():
        print(f"{number:>3}  {printable(model.name)}", file=sys.stderr)
    choices |= {model.name: model for model in models if model.name not in choices}
    while True:
        print("Which model? [1] ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            raise Failure(400, "No model was chosen")
        if picked := choices.get(line.strip() or "1"):
            return picked


async def _run_agent(
    config: Config,
    what_it_gets: str,
    program: Program,
    models: list[Capabilities],
    small: Capabilities | None,
    arguments: list[str],
) -> int:
    folder = _new_folder()
    key = secrets.token_hex()
    log_file = folder / "proxy.log"
    log.redirect(log_file, as_json)  # on the terminal, it would write over the agent's screen
    logging.basicConfig(handlers=[LibraryHandler()], level=logging.WARNING)
    async with (
        own_proxy(config, key, config.listen.port) as (proxy, address),
        keeping_loaded(proxy, models),
        reading_ahead(proxy, folder.parent / f"{program.command}-instructions.json", models[0].name),
    ):
        served = Served(f"{address}/v1", models, small, True, {**os.environ, KEY_VARIABLE: key})
        settings = program.launch(served, folder, arguments)
        for file, text in settings.files.items():
            file.write_text(text, "utf-8")
        variables = {**served.environment, **served.no_proxy, **settings.variables}
        environment = {name: text for name, text in variables.items() if text is not None}
        command = exact_command(find_program(program.command) or program.command, settings.arguments, environment)
        inspector = ""
        if config.inspector:
            inspector = f" Inspector: {address}/_proxy/inspect (key in {_write_key(folder, key)})"
        say(f"{what_it_gets}.{inspector} Log: {log_file}")
        with contextlib.ExitStack() as watching:
            if saved := settings.saved_choice:
                names = [model.name for model in models]
                watching.enter_context(keeping_own_default(saved.file, saved.keys, names, folder.parent, log_file))
            return await run_in_terminal(command, environment)


def _write_key(folder: Path, key: str) -> Path:
    """Puts the key in a file that only the user can read, and gives the file.

    A link with the key in it would be handier, but a click would put it in a browser's command line, for all to see.
    """
    file = folder / "key"
    file.touch(mode=0o600)
    file.write_text(f"{key}\n")
    return file


def _new_folder() -> Path:
    """Only the user can read it. It outlasts the launch, since Claude Code's hint for resuming names a file in it."""
    launches = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "think-proxy").absolute()
    launches.mkdir(parents=True, exist_ok=True)
    for old_log in list(launches.glob("launch-*/proxy.log")):
        if old_log.stat().st_mtime < time.time() - _KEPT_SECONDS:
            shutil.rmtree(old_log.parent, ignore_errors=True)
    return Path(tempfile.mkdtemp(prefix=time.strftime("launch-%Y%m%d-%H%M%S-"), dir=launches))
