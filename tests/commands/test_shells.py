"""`setup` and `--demo` print their commands for the same shell, which is the user's."""

import io
import sys
from types import SimpleNamespace

import pytest

from proxy.agents import shell
from proxy.agents.base import shell_lines
from proxy.cli import main
from proxy.commands.demo import _print_tour

SH = "export A='it'\"'\"'s'", '\n  curl -s URL/v1/chat/completions -d \'{"model"'
POWERSHELL = "$env:A = 'it''s'", "}' | curl.exe -s URL/v1/chat/completions -d '@-'\n"


@pytest.mark.parametrize(
    ("platform", "variables", "expected"),
    [
        pytest.param("linux", {}, SH, id="Linux"),
        pytest.param("win32", {}, POWERSHELL, id="Windows"),
        pytest.param("win32", {"SHELL": r"C:\PowerShell\pwsh.exe"}, POWERSHELL, id="named PowerShell"),
        pytest.param("win32", {"MSYSTEM": "MINGW64"}, SH, id="Git Bash"),
        pytest.param("win32", {"SHELL": "/bin/bash"}, SH, id="Cygwin"),
    ],
)
def test_commands_fit_the_shell(monkeypatch, capsys, platform, variables, expected):
    monkeypatch.setattr(shell, "sys", SimpleNamespace(platform=platform))
    monkeypatch.setattr(shell, "os", SimpleNamespace(environ=variables))
    assignment, curl = expected
    _print_tour("URL")
    assert shell_lines({"A": "it's"}, None) == assignment and curl in capsys.readouterr().out


def test_printed_lines_have_no_carriage_return_for_git_bash_to_keep(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), newline="\r\n"))
    with pytest.raises(SystemExit):
        main(["--help"])
    assert b"\n" in printed.getvalue() and b"\r" not in printed.getvalue()
