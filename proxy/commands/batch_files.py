"""Starts a program that is a Windows batch file, so that it gets its arguments exactly.

Windows hands a batch file's command line to cmd, which expands `%NAME%`, runs what follows `&`, and stops at a line
break. `subprocess` guards against none of that. npm installs each agent behind such a file, which is called a shim.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from proxy.failure import Failure

# A shim's last line names a file under its own folder, after an interpreter and its flags if the file is a script.
_SHIM_CALL = re.compile(r'(?:^|& "%_prog%"(?P<flags>[-\w=. ]+))"%dp0%\\(?P<target>[^"%]+)" +%\*\s*\Z', re.MULTILINE)
_ASSIGNMENT = re.compile(r'\bSET "?(\w+)=([^"\n]*)', re.IGNORECASE)
_SHIM_VARIABLES = {"dp0", "_prog", "PATHEXT"}
_CHANGED_IN_QUOTES = {"%": "a percent sign", "\n": "a line break", "\r": "a line break"}  # by cmd


def exact_command(program: str, arguments: list[str], environment: Mapping[str, str]) -> list[str] | str:
    """Gives what `Popen` takes, for any program. Raises a Failure if an argument would not arrive as it is."""
    if not program.lower().endswith((".bat", ".cmd")):
        return [program, *arguments]
    if command := _behind_npm_shim(Path(program), environment):
        return [*command, *arguments]
    return _through_cmd(program, arguments, environment)


def _behind_npm_shim(file: Path, environment: Mapping[str, str]) -> list[str] | None:
    """Gives the command that a shim runs, or None for a file that is no shim or that does more than run an .exe."""
    text = file.read_text("utf-8", errors="replace")
    call = _SHIM_CALL.search(text)
    variables = dict(_ASSIGNMENT.findall(text))
    if not call or ":find_dp0" not in text or variables.keys() - _SHIM_VARIABLES:
        return None
    target = file.parent / call["target"].replace("\\", "/")
    if call["flags"] is None:
        return [str(target)] if target.suffix.lower() == ".exe" else None
    for folder in [str(file.parent), *os.get_exec_path(environment)]:
        if os.path.isfile(interpreter := os.path.join(folder, f"{variables.get('_prog')}.exe")):
            return [interpreter, *call["flags"].split(), str(target)]
    return None


def _through_cmd(file: str, arguments: list[str], environment: Mapping[str, str]) -> str:
    """Gives a command line for cmd, whose flags turn off AutoRun commands and the expansion of `!NAME!`."""
    for word in [file, *arguments]:
        for character, name in _CHANGED_IN_QUOTES.items():
            if character in word:
                problem = f"{file} is a batch file, which cannot safely be given {name}, as in {word[:60]!r}"
                raise Failure(400, f"{problem}. Leave that out, or install the agent with npm or as an .exe.")
    cmd = environment.get("COMSPEC", "cmd.exe")
    return f'"{cmd}" /d /v:off /s /c ""{file}" {" ".join(map(_quoted, arguments))}"'


def _quoted(argument: str) -> str:
    """Quotes all but a plain word. A quote inside is doubled, since cmd would take `\\"` for the closing one."""
    if re.fullmatch(r"[-\w.:/]+", argument, re.ASCII):
        return argument
    with_backslashes_kept = re.sub(r'(\\+)(?="|\Z)', r"\1\1", argument)
    return '"{}"'.format(with_backslashes_kept.replace('"', '""'))
