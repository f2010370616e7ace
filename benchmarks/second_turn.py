"""Times the first token of a conversation's second turn on a real model, with and without reading ahead.

    python -m benchmarks.second_turn

The first turn is a tool loop that has read three files. The model writes its answer, and the user then pauses.
"""

import argparse
import asyncio
import contextlib
import json
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import prepare
from benchmarks.servers import running, until_healthy
from benchmarks.tap import one_off_session
from proxy.jsonio import Json
from proxy.wire.dialects import CHAT_PATH, tool_call

_READ = {"name": "read", "parameters": {"type": "object", "properties": {"path": {"type": "string"}}}}
_FUNCTIONS_IN_A_FILE = 24


def _tool_loop() -> list[Json]:
    messages: list[Json] = [{"role": "user", "content": "Read a.py, b.py and c.py. In five words, what do they do?"}]
    for name in "abc":
        call = tool_call(name, "read", json.dumps({"path": f"{name}.py"}))
        code = "".join(f"def {name}_{n}(x):\n    return x + {n}\n" for n in range(_FUNCTIONS_IN_A_FILE))
        messages += [
            {"role": "assistant", "content": "", "reasoning_content": f"I need {name}.py.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": name, "content": code},
        ]
    return messages


async def _second_turn(url: str, log: Path, *, reads_ahead: bool) -> tuple[float, Json]:
    """The seconds to its first token, and llama-server's timings."""
    request: Json = {"model": "model", "tools": [{"type": "function", "function": _READ}], "seed": 1}
    messages = _tool_loop()
    async with one_off_session(url) as session:
        ending = request | {"messages": messages, "max_tokens": 40}
        answer = (await (await session.post(CHAT_PATH, json=ending)).json())["choices"][0]["message"]
        if answer.get("tool_calls") or not answer["content"]:
            raise SystemExit(f"The model did not end the loop with an answer: {answer}")
        while reads_ahead and "read ahead" not in log.read_text():  # the user's pause
            await asyncio.sleep(0.2)
        messages += [answer, {"role": "user", "content": "Which of them is the longest?"}]
        began = time.monotonic()  # with a limit of one token, the whole reply is the first token
        reply = await (await session.post(CHAT_PATH, json=request | {"messages": messages, "max_tokens": 1})).json()
        return time.monotonic() - began, reply["timings"]


async def _on_a_new_server(options: argparse.Namespace, *, reads_ahead: bool) -> tuple[float, Json]:
    llama = [str(options.llama_server), "--model", str(options.gguf), "--chat-template-file", str(options.template)]
    llama += ["--ctx-size", "4096", "--parallel", "1", "-fa", "off", "--port"]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(running("llama-server", lambda port: [*llama, str(port)], folder))
        await until_healthy(server.url, tries=200)
        (config := folder / "config.yaml").write_text(json.dumps({"defaults": {"read_ahead": reads_ahead}}))
        command = [sys.executable, "-m", "proxy", f"--upstream={server.url}", f"--config={config}", "--port"]
        proxy = stack.enter_context(running("proxy", lambda port: [*command, str(port)], folder))
        return await _second_turn(proxy.url, next(folder.glob("proxy-*.log")), reads_ahead=reads_ahead)


async def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.second_turn", description=__doc__)
    parser.add_argument("--gguf", type=Path, default=prepare.MODEL)
    parser.add_argument("--llama-server", type=Path, default=prepare.LLAMA_SERVER)
    parser.add_argument("--template", type=Path, default=prepare.QWEN_TEMPLATE)
    options = parser.parse_args()
    for reads_ahead in (False, True):
        seconds, timings = await _on_a_new_server(options, reads_ahead=reads_ahead)
        read, whole = timings["prompt_n"], timings["prompt_n"] + timings["cache_n"]
        print(f"read_ahead: {reads_ahead}: {seconds:.1f} s, reading {read:,} of {whole:,} tokens", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
