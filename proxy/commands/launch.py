"""`think-proxy launch AGENT`: runs a coding agent on the local model, through its own proxy or one that is running."""

import logging
import os
import secrets
from pathlib import Path

from proxy.agents.base import KEY_VARIABLE, Agent, Program, Served, context_in_words
from proxy.agents.warnings import warning_about
from proxy.commands.find_program import find_program
from proxy.commands.launch_choice import Choice, choose_from_proxy, choose_from_upstreams
from proxy.commands.launch_context import keeping_loaded, with_enough_context
from proxy.commands.launch_read_ahead import reading_ahead
from proxy.commands.launch_run import LOG_NAME, NO_KEY, new_folder, run_agent
from proxy.commands.own_proxy import own_proxy
from proxy.commands.running_proxy import RunningProxy
from proxy.commands.terminal import say
from proxy.config.schema import Config
from proxy.failure import Failure
from proxy.observe.log import LibraryHandler, as_json, log
from proxy.server.run import run_loop


def launch(
    through: Config | RunningProxy, agent: Agent, chosen: str | None, chosen_small: str | None, arguments: list[str]
) -> int:
    """Gives the exit status. With a config, it starts a proxy that lasts as long as the agent does."""
    if not (program := agent.program):
        steps = f"Start `think-proxy`, then run `think-proxy setup {agent.name}`"
        if isinstance(through, RunningProxy):
            steps = f"Run `think-proxy setup {agent.name} --proxy {through.address}`"
        say(f"{agent.title} is no terminal program. {steps}.")
        return 2
    if not find_program(program.command):
        say(f"`{program.command}` is not installed, or not on PATH. Install it: npm install -g {program.npm_package}")
        return 127
    try:
        if isinstance(through, RunningProxy):
            offered = choice = choose_from_proxy(through, chosen, chosen_small)
        else:
            offered = choose_from_upstreams(through, chosen, chosen_small)
            choice = Choice(with_enough_context(offered.models, offered.small, agent.context), offered.small)
        model = choice.models[0]
        if warning := warning_about(model, [agent]):
            say(warning)
        if model.context and model.context <= agent.first_prompt:  # its first request would fail
            return 1
        gets = f"{agent.title} gets {model.name}, with {context_in_words(model)}"
        if offered.models[0].context != model.context:
            gets += f", raised from {offered.models[0].context_or_assumed:,}, which takes more memory"
        if isinstance(through, RunningProxy):
            served = _served(through.address, through.key or NO_KEY, choice)
            return run_loop(run_agent(program, served, new_folder(), arguments, f"{gets}. Proxy: {through.address}"))
        return run_loop(_run_with_own_proxy(through, gets, program, choice, arguments))
    except Failure as failure:
        say(failure.message)
    except OSError as error:
        say(f"{agent.title} cannot be started: {error}")
    return 1


def _served(address: str, key: str, choice: Choice) -> Served:
    return Served(f"{address}/v1", choice.models, choice.small, True, {**os.environ, KEY_VARIABLE: key})


async def _run_with_own_proxy(
    config: Config, what_it_gets: str, program: Program, choice: Choice, arguments: list[str]
) -> int:
    folder = new_folder()
    key = secrets.token_hex()
    log_file = folder / LOG_NAME
    log.redirect(log_file, as_json)  # on the terminal, it would write over the agent's screen
    logging.basicConfig(handlers=[LibraryHandler()], level=logging.WARNING)
    async with (
        own_proxy(config, key, config.listen.port) as (proxy, address),
        keeping_loaded(proxy, choice.models),
        reading_ahead(proxy, folder.parent / f"{program.command}-instructions.json", choice.models[0].name),
    ):
        inspector = ""
        if config.inspector:
            inspector = f" Inspector: {address}/_proxy/inspect (key in {_write_key(folder, key)})"
        first_line = f"{what_it_gets}.{inspector} Log: {log_file}"
        return await run_agent(program, _served(address, key, choice), folder, arguments, first_line)


def _write_key(folder: Path, key: str) -> Path:
    """Puts the key in a file that only the user can read, and gives the file.

    A link with the key in it would be handier, but a click would put it in a browser's command line, for all to see.
    """
    file = folder / "key"
    file.touch(mode=0o600)
    file.write_text(f"{key}\n")
    return file
