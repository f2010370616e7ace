"""Real agents: a second conversation begins as the first did, and the manual's profiles keep a tool loop working."""

import json
import re
import shutil

import pytest

from tests.live.running_clients import installed
from tests.live.test_acting import copilot_cli
from tests.live.test_agents import claude_code, codex
from tests.live.test_clients import vscode
from tests.support import ROOT, call, stream

AGENTS = [
    (claude_code, call("Read", '{"file_path": "note.txt"}'), 4),
    (codex, call("exec_command", '{"cmd": "cat note.txt"}'), 2),
    (copilot_cli, call("view", '{"path": "HOME/note.txt"}'), 6),
]


def before_the_question(body):
    """As most templates order it: the system message, the tools, and the rest."""
    system, *rest = body["messages"]
    return json.dumps([system, body["tools"], rest]).partition("Read note.txt")[0]


@pytest.mark.parametrize("agent", [claude_code, codex, copilot_cli])
async def test_a_second_conversation_finds_nearly_all_in_the_cache(command, upstream, home, agent):
    proxy = command("--upstream", upstream.url)
    for _ in range(2):
        shutil.rmtree(home / ".codex", ignore_errors=True)
        assert await agent(proxy, home) == "Hi"
    first, second = (before_the_question(body) for body in upstream.bodies if body.get("tools"))
    whole = len(json.dumps([upstream.bodies[-1][key] for key in ("messages", "tools")]))
    assert first[: int(0.96 * whole)] == second[: int(0.96 * whole)] and len(first) > 0.96 * whole
    await proxy.stop()
    sessions = {line["session"] for line in proxy.log("request") if line["method"] == "POST"}
    assert agent is copilot_cli or len(sessions - {None}) == 2


async def test_vscodes_library_begins_each_conversation_alike(command, upstream):
    installed("@vscode/chat-lib")
    proxy = command("--upstream", upstream.url)
    for _ in range(2):
        await vscode(proxy)
    assert upstream.bodies[0] == upstream.bodies[1]


@pytest.mark.parametrize(("agent", "reading", "shown"), AGENTS, ids=[row[0].__name__ for row in AGENTS])
async def test_the_profile_of_core_tools(command, upstream, home, agent, reading, shown):
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/prompts.md").read_text(), re.DOTALL)
    reading = json.loads(json.dumps(reading).replace("HOME", str(home)))
    upstream.script = lambda body: stream("Done." if "FILE-TEXT" in str(body["messages"][-1]) else reading)
    proxy = command("--upstream", upstream.url, config=next(block for block in blocks if "only_tools" in block))
    assert await agent(proxy, home) == "Done."
    assert len(upstream.bodies[-1]["tools"]) == shown
