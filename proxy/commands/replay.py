"""`think-proxy replay FILE`: what a recorded request's client would get under this config, and why."""

import sys
from collections.abc import Iterable, Iterator
from difflib import unified_diff
from pathlib import Path

from proxy.commands.terminal import printable
from proxy.config.load import Source
from proxy.recording.format import ClientOutput, Unreadable, decode
from proxy.recording.replay import replay


async def replay_file(source: Source, file: Path) -> int:
    config = source.load()
    try:
        recording = decode(file.read_bytes())
        now = await replay(recording, config)
    except (OSError, Unreadable) as error:
        problem = error.strerror if isinstance(error, OSError) else error
        print(printable(f"{file} cannot be replayed: {problem}"), file=sys.stderr)
        return 2
    request = recording.request
    print(printable(f"{recording.time}: {request.client_path}, model {request.model or 'not named'}"))
    print(printable(f"Rules: {source.file}" if source.file else "Rules: no config file; --config names one"))
    _print_section("The client would get", _lines(now.got))
    _print_section("Why", now.why or ["No call was repaired or left as text, and no request was mended or repeated."])
    _print_section("What the recording cannot show", now.caveats)
    if now.got == recording.got:
        print("\nThat is the same as it got then.")
    else:
        changes = unified_diff(list(_lines(recording.got)), list(_lines(now.got)), "then", "now", lineterm="")
        _print_section("That differs from what it got then", changes)
        _print_section("Why, then", recording.why)
    return 0


def _lines(got: ClientOutput) -> Iterator[str]:
    for number, choice in enumerate(got.choices):
        label = f"choice {number}, " if got.choices[1:] else ""
        for name, text in (("reasoning", choice.reasoning), ("answer", choice.answer)):
            if text:
                yield f"{label}{name}:"
                yield from (f"  {line}" for line in text.split("\n"))
        yield from (f"{label}call: {name} {arguments}" for name, arguments in choice.calls)
        yield f"{label}finish: {choice.finish or 'none'}"
    if got.error is not None:
        yield f"error: {got.error}"


def _print_section(title: str, lines: Iterable[str]) -> None:
    if shown := [f"  {printable(line)}" for line in lines]:
        print(f"\n{title}:", *shown, sep="\n")
