"""Flags and subcommands."""

import argparse
import io
import os
import sys
from pathlib import Path
from typing import Any

from proxy import __version__
from proxy.agents import BY_NAME
from proxy.agents.vscode import SETTINGS_FILE, user_folder
from proxy.commands.check import check
from proxy.commands.demo import demo
from proxy.commands.running_proxy import RunningProxy, proxy_address
from proxy.commands.setup import setup
from proxy.config.document import Place
from proxy.config.load import OWNER_KEY, UPSTREAM, ConfigError, Source
from proxy.observe.log import LEVELS, log
from proxy.server.run import run_loop, serve

# Each flag, the place in the config that it sets, and the environment variable that stands in for it.
_SETTINGS: list[tuple[str, Place, str | None]] = [
    ("--upstream", UPSTREAM, "THINK_PROXY_UPSTREAM"),
    ("--host", ("listen", "host"), "THINK_PROXY_HOST"),
    ("--port", ("listen", "port"), "THINK_PROXY_PORT"),
    ("--start-string", ("defaults", "start_strings"), None),
    ("--stop", ("defaults", "stop"), None),
    ("--reasoning-format", ("defaults", "reasoning_format"), None),
    ("--inspector", ("inspector",), None),
    ("--record", ("record",), None),
]
# Variables with no flag, each with the place that it sets.
_VARIABLES = {"THINK_PROXY_OWNER_KEY": OWNER_KEY, "THINK_PROXY_PUBLISHED_ON": ("listen", "published_on")}


def _parser() -> argparse.ArgumentParser:
    # No abbreviations: a later flag could make one ambiguous.
    shared = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    add = shared.add_argument
    add("--config", metavar="FILE", help="a YAML config; none is needed")
    add("--upstream", metavar="URL", help="the model server (default: 127.0.0.1, port 8080, 9931 or 11434)")
    add("--host", help="where to listen (default: 127.0.0.1)")
    add("--port", help="default: 8081")
    add("--start-string", metavar="TEXT", action="append", help="drop all text up to the end of this; repeatable")
    add("--stop", metavar="TEXT", action="append", help="a stop string for requests that have none; repeatable")
    add("--reasoning-format", metavar="FORMAT", help="auto (default), deepseek, deepseek-legacy, none or drop")
    add("--inspector", action="store_true", help="show the latest requests at /_proxy/inspect")
    add("--record", metavar="FOLDER", help="keep each generation there, with its prompt, for `replay`")
    add("--log-level", type=str.lower, choices=LEVELS, help="the least that is logged (default: info)")
    parser = argparse.ArgumentParser(
        prog="think-proxy",
        description="Puts coding agents on a local model, and repairs its replies as they stream.",
        epilog="THINK_PROXY_CONFIG, _UPSTREAM, _HOST and _PORT stand in for the flags. Both beat the file.",
        parents=[shared],
        allow_abbrev=False,
    )
    parser.add_argument("--demo", action="store_true", help="try it on a scripted server, with no model")
    parser.add_argument("--version", action="version", version=f"think-proxy {__version__}")
    commands = parser.add_subparsers(dest="command", title="commands (with none, it serves)")
    options: dict[str, Any] = {"parents": [shared], "allow_abbrev": False}
    checking = commands.add_parser("check", help="validate the config, and try its upstreams", **options)
    trial = checking.add_mutually_exclusive_group()
    trial.add_argument("--probe", action="store_true", help="find out how each model's reasoning arrives")
    trial.add_argument("--agent", action="store_true", help="find out whether a model is fit for agent work")
    checking.add_argument("--model", metavar="NAME", help="default: each for --probe, the first chat model for --agent")
    checking.add_argument(
        "--profile",
        metavar="NAME",
        action="append",
        default=[],
        help="print the rules that it gets for --model; give it twice for a client's and a key's, or '' for none",
    )
    checking.add_argument("--json", action="store_true", help="with --agent: print JSON, with each task's transcript")
    launching = commands.add_parser("launch", help="run a coding agent on the local model", **options)
    launching.epilog = "What follows -- goes to the agent."
    setting_up = commands.add_parser("setup", help="print a client's settings for a running proxy", **options)
    for command, default in ((launching, "the only one, or you are asked"), (setting_up, "the first chat model")):
        command.add_argument("client", choices=BY_NAME)
        command.add_argument(
            "--proxy",
            metavar="URL",
            help="use a proxy that is running, such as a team's, with the key in THINK_PROXY_KEY",
        )
        command.add_argument("--model", metavar="NAME", help=f"default: {default}")
        command.add_argument(
            "--small-model",
            metavar="NAME",
            help="for titles and other side requests. If the server has no room for both, "
            "it evicts the first model and its prompt cache",
        )
    setting_up.add_argument("--catalog", action="store_true", help="print Codex's catalog of models instead")
    setting_up.add_argument("--write", action="store_true", help="put the settings into VS Code's own files")
    setting_up.add_argument("--user-data-dir", metavar="FOLDER", type=Path, help="with --write: as VS Code's flag")
    replaying = commands.add_parser("replay", help="run a recording through the rules, with no model", **options)
    replaying.add_argument("recording", metavar="FILE", type=Path, help="one that --record wrote")
    return parser


def _source(given: dict[str, Any]) -> Source:
    overrides = {place: (name, os.environ[name]) for name, place in _VARIABLES.items() if os.environ.get(name)}
    for flag, place, variable in _SETTINGS:
        if (name := flag[2:].replace("-", "_")) in given:
            overrides[place] = (flag, given[name])
        elif variable and os.environ.get(variable):
            overrides[place] = (variable, os.environ[variable])
    file = given.get("config") or os.environ.get("THINK_PROXY_CONFIG")
    return Source(Path(file) if file else None, overrides)


def _running_proxy(parser: argparse.ArgumentParser, options: argparse.Namespace) -> RunningProxy:
    """Gives the proxy that --proxy names. The flags that set one up are refused, since they would do nothing."""
    own_flags = ["--config", *(flag for flag, _, _ in _SETTINGS), "--log-level", "--demo"]
    given = [flag for flag in own_flags if vars(options).get(flag[2:].replace("-", "_"), False) is not False]
    if given:
        parser.error(f"--proxy uses a proxy that is running, with its own settings; leave out {', '.join(given)}")
    try:
        return RunningProxy(proxy_address(options.proxy))
    except ValueError as error:
        parser.error(f"--proxy {error}")


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = _parser()
    end = arguments.index("--") if "--" in arguments and "launch" in arguments else len(arguments)
    options, unknown = parser.parse_known_args(arguments[:end])
    options.agent_arguments = arguments[end + 1 :]
    if unknown:
        hint = "; the agent's own go after --" if options.command == "launch" else ""
        parser.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
    if vars(options).get("proxy") is not None:
        options.proxy = _running_proxy(parser, options)
    if options.command == "launch":  # the config's address is that of a proxy which may be running
        options.host, options.port = "127.0.0.1", vars(options).get("port", 0)
    if options.command == "setup" and options.catalog and options.client != "codex":
        parser.error("--catalog goes with codex")
    if options.command == "setup" and options.write and options.client != "vscode":
        parser.error("--write goes with vscode")
    if options.command == "setup" and options.user_data_dir and not options.write:
        parser.error("--user-data-dir goes with --write")
    if options.demo and "upstream" in options:
        parser.error("--demo brings its own upstream; leave out one of the two")
    if options.command == "check" and options.json and not options.agent:
        parser.error("--json goes with --agent")
    if options.command == "check" and options.profile and options.agent:
        parser.error("--profile does not go with --agent")
    return options


def _vs_codes_folder(user_data: Path | None) -> Path:
    """The one with settings.json. The flag names its parent, as VS Code's does, but people also give it itself."""
    if not user_data:
        return user_folder(os.environ)
    given = user_data.expanduser()
    return given if (given / SETTINGS_FILE).exists() else given / "User"


def main(arguments: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A Windows pipe lacks characters, and Git Bash would take a carriage return for a part of a value.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True, newline="\n")
    options = _parse(sys.argv[1:] if arguments is None else arguments)
    source = _source(vars(options))
    log.set_level(vars(options).get("log_level", "info"))
    try:
        if options.command == "launch":
            from proxy.commands.launch import launch

            agent = BY_NAME[options.client]
            through = options.proxy or source.load()
            return launch(through, agent, options.model, options.small_model, options.agent_arguments)
        if options.command == "check" and options.agent:
            from proxy.commands.agent.command import check_agent  # a proxy that only serves need not keep it in memory

            return run_loop(check_agent(source, options.model, prints_json=options.json))
        if options.command == "check":
            probing = options.probe or bool(options.model and not options.profile)
            return run_loop(check(source, probing=probing, model=options.model, profile_names=options.profile))
        if options.command == "setup":
            agent = BY_NAME[options.client]
            folder = _vs_codes_folder(options.user_data_dir) if options.write else None
            models = options.model, options.small_model
            asked = options.proxy or source
            return run_loop(setup(asked, agent, *models, as_catalog=options.catalog, write_into=folder))
        if options.command == "replay":
            from proxy.commands.replay import replay_file

            return run_loop(replay_file(source, options.recording))
        run_loop(demo(source) if options.demo else serve(source))
    except ConfigError as error:
        print(error, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0
