"""What is started for a program that is a Windows batch file."""

import pytest

from proxy.commands.batch_files import exact_command
from proxy.failure import Failure
from tests.launching import AWKWARD_ARGUMENTS, npm_shim


@pytest.fixture
def shim(tmp_path):
    return tmp_path / "agent.CMD"


@pytest.fixture
def node(tmp_path):
    (tmp_path / "nodejs").mkdir()
    (file := tmp_path / "nodejs/node.exe").touch()
    return file


@pytest.mark.parametrize("flags", [[], ["--no-warnings", "--stack-size=900"]], ids=["plain", "with flags"])
def test_a_shims_script_is_run_by_the_interpreter_on_the_path(shim, node, flags):
    shim.write_bytes(npm_shim(r"node_modules\@a\b\cli.js", "node", " ".join(flags)))
    command = exact_command(str(shim), AWKWARD_ARGUMENTS, {"PATH": str(node.parent)})
    assert command == [str(node), *flags, str(shim.parent / "node_modules/@a/b/cli.js"), *AWKWARD_ARGUMENTS]


def test_an_interpreter_beside_the_shim_comes_first(shim, node):
    shim.write_bytes(npm_shim("cli.js", "node"))
    (own := shim.with_name("node.exe")).touch()
    assert exact_command(str(shim), [], {"PATH": str(node.parent)})[0] == str(own)


def test_a_shims_exe_is_run_itself(shim):
    shim.write_bytes(npm_shim(r"bin\agent.exe"))
    assert exact_command(str(shim), AWKWARD_ARGUMENTS, {}) == [str(shim.parent / "bin/agent.exe"), *AWKWARD_ARGUMENTS]


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(b"@SET NODE_PATH=lib\r\n" + npm_shim("cli.js", "node"), id="it sets a variable"),
        pytest.param(npm_shim("cli.js", "bun"), id="its interpreter is no exe"),
        pytest.param(npm_shim("other.cmd"), id="it calls a batch file"),
        pytest.param(b'cd work\r\n"%dp0%\\agent.exe" %*\r\n', id="it is not from npm"),
    ],
)
def test_any_other_batch_file_is_left_to_cmd(shim, node, content):
    shim.write_bytes(content)
    command = exact_command(str(shim), ["-p"], {"PATH": str(node.parent), "COMSPEC": r"C:\cmd.exe"})
    assert command == rf'"C:\cmd.exe" /d /v:off /s /c ""{shim}" -p"'


@pytest.mark.parametrize(
    ("argument", "written"),
    [
        pytest.param("", '""', id="empty"),
        pytest.param("x&y|^!", '"x&y|^!"', id="operators"),
        pytest.param('a="b&c"', '"a=""b&c"""', id="quotes"),
        pytest.param('a\\b\\"c\\', r'"a\b\\""c\\"', id="backslashes"),
    ],
)
def test_an_argument_is_quoted_for_cmd(shim, argument, written):
    shim.touch()
    assert exact_command(str(shim), [argument], {}).endswith(f'" {written}"')


@pytest.mark.parametrize(
    ("argument", "named"),
    [("%OS%", "percent sign"), ("a\nb", "line break"), ("a\rb", "line break")],
    ids=["percent", "line feed", "carriage return"],
)
def test_what_cmd_would_change_is_refused(shim, argument, named):
    shim.touch()
    with pytest.raises(Failure) as refusal:
        exact_command(str(shim), ["-p", argument], {})
    assert named in refusal.value.message and repr(argument) in refusal.value.message
