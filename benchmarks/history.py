"""A coding agent's long conversation, as a client of each API sends it.

It is many short turns: each has a thought, sometimes a remark, and one or two tool calls with their results. Most
results are short and a few are whole files. Some of the text is not ASCII. Every API gets the same conversation, and so
does every run.
"""

import json
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

from proxy.jsonio import Json

_STEPS = 216  # which come to about 400 KB
_STEPS_FOR_A_QUESTION = 9
_SENTENCES = (
    "The test fails because the cache is read before it is filled.",
    "I should look at how `load_settings` is called first.",
    "That doesn't explain the second error, so there may be two faults.",
    'The log says "connection reset" just before the retry.',
    "Next I will run the tests of this folder only.",
    "The default is 30 seconds, and nothing overrides it.",
    "Let me check whether another module imports that name.",
    "The order is parse → check → write, and the check is skipped.",
)
_QUESTIONS = ("Why does the import fail?", "Bitte prüfe auch die Größe.", "テストを直してください。", "Go on 👍")
_CODE_LINES = (
    "def load_settings(path: Path) -> dict[str, str]:",
    '    text = path.read_text(encoding="utf-8")',
    '    pairs = [line.split("=", 1) for line in text.split("\\n")]',
    "    if not pairs:",
    '        raise ValueError(f"{path} is empty")',
    "    return {key.strip(): value for key, value in pairs}",
    "",
    "class Cache:",
    "    def get(self, key, default=None):",
    "        return self._items.get(key, default)",
)


@dataclass
class _Call:
    id: str
    name: str
    arguments: Json
    result: str


@dataclass
class _Step:
    """One reply of the model, with the results of its calls. One without calls ends the turn."""

    question: str  # what the user said before it, if anything
    thought: str
    remark: str
    calls: list[_Call]


def _prose(chance: random.Random, sentences: int) -> str:
    return " ".join(chance.choices(_SENTENCES, k=sentences))


def _code(chance: random.Random, lines: int) -> str:
    return "\n".join(chance.choices(_CODE_LINES, k=lines))


def _call(chance: random.Random) -> _Call:
    call_id, path = f"call_{chance.getrandbits(96):024x}", f"/home/user/project/src/module_{chance.randrange(40)}.py"
    kind = chance.random()
    if kind < 0.3:
        lines = chance.choice([10, 20, 30, 120])
        return _Call(call_id, "tool_0", {"path": path, "limit": lines}, _code(chance, lines))
    if kind < 0.6:
        edit = {"path": path, "old": _code(chance, 3), "new": _code(chance, 5)}
        return _Call(call_id, "tool_1", edit, f"The file {path} has been updated.")
    report = "\n".join(f"✓ test_case_{number} passed" for number in range(chance.randint(1, 12)))
    return _Call(call_id, "tool_2", {"command": f"pytest -q {path}", "timeout": 1.5}, report)


def _steps() -> Iterator[_Step]:
    chance = random.Random(0)
    for number in range(_STEPS - 1):  # so the last has calls, whose results the model is to answer
        place = number % _STEPS_FOR_A_QUESTION
        question = chance.choice(_QUESTIONS) if place == 0 else ""
        thought = _prose(chance, chance.randint(1, 6))
        if place == _STEPS_FOR_A_QUESTION - 1:
            yield _Step(question, thought, _prose(chance, 5), [])
        else:
            calls = [_call(chance) for _ in range(chance.choice([1, 1, 2]))]
            yield _Step(question, thought, _prose(chance, chance.randint(0, 1)), calls)


def _functions() -> list[Json]:
    chance = random.Random(1)
    functions = []
    for number in range(30):
        properties: Json = {name: {"type": "string", "description": _prose(chance, 2)} for name in ("path", "command")}
        properties["limit"] = {"type": "integer", "minimum": 1, "description": _prose(chance, 1)}
        properties["modes"] = {"type": "array", "items": {"type": "string", "enum": ["content", "names", "count"]}}
        schema = {"type": "object", "properties": properties, "required": ["path"], "additionalProperties": False}
        functions.append({"name": f"tool_{number}", "description": _prose(chance, 12), "parameters": schema})
    return functions


def _instructions() -> str:
    chance = random.Random(2)
    return "\n".join(f"- {_prose(chance, 2)}" for _ in range(100))


def _text(text: str, kind: str = "text") -> list[Json]:
    return [{"type": kind, "text": text}] if text else []


def _chat() -> Json:
    messages: list[Json] = [{"role": "system", "content": _instructions()}]
    for step in _steps():
        if step.question:
            messages.append({"role": "user", "content": _text(step.question)})
        reply: Json = {"role": "assistant", "content": step.remark, "reasoning_content": step.thought}
        messages.append(reply)
        for call in step.calls:
            function = {"name": call.name, "arguments": json.dumps(call.arguments)}
            reply.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
            messages.append({"role": "tool", "tool_call_id": call.id, "content": call.result})
    return {"messages": messages, "tools": [{"type": "function", "function": function} for function in _functions()]}


def _messages() -> Json:
    messages: list[Json] = []
    for step in _steps():
        if step.question:
            messages.append({"role": "user", "content": _text(step.question)})
        blocks = [{"type": "thinking", "thinking": step.thought, "signature": "c2lnbmVk"}, *_text(step.remark)]
        results = []
        for call in step.calls:
            blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments})
            results.append({"type": "tool_result", "tool_use_id": call.id, "content": _text(call.result)})
        messages.append({"role": "assistant", "content": blocks})
        if results:
            messages.append({"role": "user", "content": results})
    tools = [
        {"name": function["name"], "description": function["description"], "input_schema": function["parameters"]}
        for function in _functions()
    ]
    system = [{"type": "text", "text": _instructions(), "cache_control": {"type": "ephemeral"}}]
    return {"system": system, "messages": messages, "tools": tools}


def _responses() -> Json:
    items: list[Json] = []
    for step in _steps():
        if step.question:
            items.append({"type": "message", "role": "user", "content": _text(step.question, "input_text")})
        items.append({"type": "reasoning", "summary": [], "content": _text(step.thought, "reasoning_text")})
        if step.remark:
            items.append({"type": "message", "role": "assistant", "content": _text(step.remark, "output_text")})
        for call in step.calls:
            arguments = json.dumps(call.arguments)
            items.append({"type": "function_call", "call_id": call.id, "name": call.name, "arguments": arguments})
        items += [{"type": "function_call_output", "call_id": call.id, "output": call.result} for call in step.calls]
    tools = [{"type": "function", "strict": False} | function for function in _functions()]
    return {"instructions": _instructions(), "input": items, "tools": tools}


def _ollama() -> Json:
    messages: list[Json] = [{"role": "system", "content": _instructions()}]
    for step in _steps():
        if step.question:
            messages.append({"role": "user", "content": step.question})
        reply: Json = {"role": "assistant", "content": step.remark, "thinking": step.thought}
        messages.append(reply)
        for call in step.calls:
            reply.setdefault("tool_calls", []).append({"function": {"name": call.name, "arguments": call.arguments}})
            messages.append({"role": "tool", "tool_name": call.name, "content": call.result})
    return {"messages": messages, "tools": [{"type": "function", "function": function} for function in _functions()]}


_BY_PATH: dict[str, Callable[[], Json]] = {
    "/v1/chat/completions": _chat,
    "/v1/messages": _messages,
    "/v1/responses": _responses,
    "/api/chat": _ollama,
}


@cache
def history(path: str) -> Json:
    """The fields of a request to this path that hold the conversation, the instructions and the tools."""
    return _BY_PATH[path]()
