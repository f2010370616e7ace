"""Writes tool calls as each model does. A writer takes a list of (name, arguments)."""

import json


def plain(value):
    return value if isinstance(value, str) else json.dumps(value)


def entry(name, arguments, key="arguments", **more):
    return {"name": name, key: arguments, **more}


def listed(calls, **more):
    return json.dumps([entry(*call, **more) for call in calls])


def each(write, before="", after="", between=""):
    return lambda calls: before + between.join(write(*call) for call in calls) + after


def function(name, arguments):
    values = "".join(f"<parameter={key}>\n{plain(value)}\n</parameter>\n" for key, value in arguments.items())
    return f"<function={name}>\n{values}</function>\n"


def pairs(name, arguments):
    values = "".join(f"<arg_key>{k}</arg_key><arg_value>\n{plain(v)}\n</arg_value>" for k, v in arguments.items())
    return f"<tool_call>{name}{values}</tool_call>"


def gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma(one)}" for key, one in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(gemma, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def python(name, arguments):
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"


def dsml(name, arguments):
    tag = '<｜DSML｜parameter name="{}" string="{}">{}</｜DSML｜parameter>\n'
    values = "".join(tag.format(key, json.dumps(isinstance(v, str)), plain(v)) for key, v in arguments.items())
    return f'<｜DSML｜invoke name="{name}">\n{values}</｜DSML｜invoke>\n'


def invoke(name, arguments):
    values = "".join(f'<parameter name="{key}">\n{plain(value)}\n</parameter>\n' for key, value in arguments.items())
    return f'<invoke name="{name}">\n{values}</invoke>\n'


def named(template):
    return lambda name, arguments: template.replace("NAME", name).replace("JSON", json.dumps(arguments))


DEEPSEEK = ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")
BARE = named('{"name": "NAME", "parameters": JSON}')
AFTER_PROSE = {
    "hermes": each(named('<tool_call>\n{"name": "NAME", "arguments": JSON}\n</tool_call>\n')),
    "qwen-coder": each(lambda *call: f"<tool_call>\n{function(*call)}</tool_call>\n"),
    "no opening tag": each(lambda *call: f"{function(*call)}</tool_call>\n"),
    "glm": each(pairs),
    "seed": each(function, "<seed:tool_call>\n", "</seed:tool_call>"),
    "mistral": lambda calls: f"[TOOL_CALLS]{listed(calls, id='abcDEF123')}",
    "mistral, newer": each(named("[TOOL_CALLS]NAME[ARGS]JSON")),
    "mistral, with ids": each(named("[TOOL_CALLS]NAME[CALL_ID]abcDEF123[ARGS]JSON")),
    "granite": lambda calls: f"<|tool_call|>{listed(calls)}",
    "nemotron": lambda calls: f"<TOOLCALL>{listed(calls)}</TOOLCALL>",
    "gpt-oss": each(
        named("<|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>JSON<|call|>")
    ),
    "gpt-oss, to first": each(named("<|start|>assistant to=functions.NAME<|channel|>commentary json<|message|>JSON")),
    "gemma": each(lambda name, arguments: f"<|tool_call>call:{name}{gemma(arguments)}<tool_call|>"),
    "lfm2": each(python, "<|tool_call_start|>[", "]<|tool_call_end|>", ", "),
    "deepseek v3.1": each(named("<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>JSON<｜tool▁call▁end｜>"), *DEEPSEEK),
    "deepseek r1": each(
        named("<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nJSON\n```<｜tool▁call▁end｜>"), *DEEPSEEK, "\n"
    ),
    "deepseek v3.2": each(dsml, "<｜DSML｜function_calls>\n", "</｜DSML｜function_calls>"),
    "deepseek v4": each(dsml, "<｜DSML｜tool_calls>\n", "</｜DSML｜tool_calls>"),
    "kimi": each(
        named("<|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>JSON<|tool_call_end|>"),
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_end|>",
    ),
    "minimax": each(invoke, "<minimax:tool_call>\n", "</minimax:tool_call>"),
}
WHOLE_ANSWERS = {
    "llama": each(BARE, between="\n"),
    "llama, tagged": each(BARE, "<|python_tag|>", between="\n"),
    "fenced": each(BARE, "\n```json\n", "\n```\n", "\n"),
    "phi": lambda calls: f"functools{listed(calls)}",
}
WRITERS = AFTER_PROSE | WHOLE_ANSWERS
