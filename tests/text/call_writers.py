"""Writes tool calls as each model's chat template does, with no more escaping or padding than that.

A writer takes a list of (name, arguments).
"""

import json
import re


def plain(value):
    return value if isinstance(value, str) else json.dumps(value)


def entry(name, arguments, key="arguments", **more):
    return {"name": name, key: arguments, **more}


def listed(calls, **more):
    return json.dumps([entry(*call, **more) for call in calls])


def each(write, before="", after="", between=""):
    return lambda calls: before + between.join(write(*call) for call in calls) + after


def function(name, arguments, frame="\n", spell=plain):
    values = "".join(f"<parameter={key}>{frame}{spell(value)}{frame}</parameter>\n" for key, value in arguments.items())
    return f"<function={name}>\n{values}</function>\n"


def pairs(name, arguments):
    values = "".join(
        f"<arg_key>{key}</arg_key><arg_value>{plain(value)}</arg_value>" for key, value in arguments.items()
    )
    return f"<tool_call>{name}{values}</tool_call>"


def gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(gemma, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def python(name, arguments):
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"


def dsml(name, arguments, mark="｜DSML｜"):
    tag = f'<{mark}parameter name="{{}}" string="{{}}">{{}}</{mark}parameter>\n'
    values = "".join(
        tag.format(key, json.dumps(isinstance(value, str)), plain(value)) for key, value in arguments.items()
    )
    return f'<{mark}invoke name="{name}">\n{values}</{mark}invoke>\n'


def invoke(name, arguments):
    values = "".join(f'<parameter name="{key}">{plain(value)}</parameter>\n' for key, value in arguments.items())
    return f'<invoke name="{name}">\n{values}</invoke>\n'


def minicpm(name, arguments):
    def spelled(value):
        return f"<![CDATA[{value}]]>" if isinstance(value, str) and re.search("[<&\n]", value) else plain(value)

    values = "".join(f'<param name="{key}">{spelled(value)}</param>' for key, value in arguments.items())
    return f'<function name="{name}">{values}</function>'


def named(template):
    return lambda name, arguments: template.replace("NAME", name).replace("JSON", json.dumps(arguments))


def tagged(call, member):
    def write(name, arguments):
        values = [
            member.replace("KEY", key)
            .replace("TYPE", "string" if isinstance(value, str) else "other")
            .replace("VALUE", plain(value))
            for key, value in arguments.items()
        ]
        return call.replace("NAME", name).replace("VALUES", "".join(values))

    return write


M3 = "]<]minimax[>["
DEEPSEEK = ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")
BARE = named('{"name": "NAME", "parameters": JSON}')
AFTER_PROSE = {
    "hermes": each(named('<tool_call>\n{"name": "NAME", "arguments": JSON}\n</tool_call>\n')),
    "qwen-coder": each(lambda *call: f"<tool_call>\n{function(*call)}</tool_call>\n"),
    "no opening tag": each(lambda *call: f"{function(*call)}</tool_call>\n"),
    "glm": each(pairs),
    "seed": each(lambda *call: function(*call, frame="", spell=str), "<seed:tool_call>\n", "</seed:tool_call>"),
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
    "json with no opening tag": each(named('{"name": "NAME", "arguments": JSON}\n</tool_call>\n')),
    "python's quotes": each(
        # Between double quotes, only JSON's escapes count.
        lambda *call: re.sub(r"\\x01", r"\\u0001", f"<tool_call>{entry(*call)!r}</tool_call>")
    ),
    "openai's wrapper": each(
        named('<tool_call>{"type": "function", "function": {"name": "NAME", "arguments": JSON}}</tool_call>')
    ),
    "llama 4": each(python, "<|python_start|>[", "]<|python_end|>", ", "),
    "mistral, no marker": each(named("[TOOL_CALLS]NAMEJSON")),
    "apriel": lambda calls: f"<tool_calls>{listed(calls)}</tool_calls>",
    "minimax m1": each(BARE, "<tool_calls>\n", "\n</tool_calls>", "\n"),
    "command r7b": each(
        named('{"tool_call_id": "0", "tool_name": "NAME", "parameters": JSON}'),
        "<|START_ACTION|>[",
        "]<|END_ACTION|>",
        ",",
    ),
    "gigachat 3": each(named('<|message_sep|>\n\nfunction call<|role_sep|>\n{"name": "NAME", "arguments": JSON}')),
    "gigachat 3.1": each(named('<|function_call|>{"name": "NAME", "arguments": JSON}')),
    "apertus": each(named('{"NAME": JSON}'), "<|tools_prefix|>[", "]<|tools_suffix|>", ", "),
    "inkling": each(
        named('<|message_model|>NAME<|content_invoke_tool_json|>{"name":"NAME","args":JSON}<|end_message|>')
    ),
    "functionary 3.1": each(named("<function=NAME>JSON</function>")),
    "solar": each(
        named("<|tool_call:begin|>id1<|tool_call:name|>NAME<|tool_call:args|>JSON<|tool_call:end|>"),
        "<|tool_calls|>",
        "<|calls|>",
    ),
    "deepseek v4.1": each(lambda *call: dsml(*call, mark="｜DSML｜ "), "<｜DSML｜ calls>\n", "</｜DSML｜ calls>"),
    "kimi k3": each(
        tagged(
            '<|open|>call tool="NAME" index="1"<|sep|>VALUES<|close|>call<|sep|>',
            '<|open|>argument key="KEY" type="TYPE"<|sep|>VALUE<|close|>argument<|sep|>',
        ),
        "<|close|>response<|sep|><|open|>tools<|sep|>",
        "<|close|>tools<|sep|><|close|>message<|sep|>",
    ),
    "minimax m3": each(
        tagged(f'{M3}<invoke name="NAME">VALUES{M3}</invoke>\n', f"{M3}<KEY>VALUE{M3}</KEY>"),
        f"{M3}<tool_call>\n",
        f"{M3}</tool_call>",
    ),
    "muse": each(
        tagged(
            '<atem:invoke name="NAME">\nVALUES</atem:invoke>\n',
            '<atem:parameter name="KEY">VALUE</atem:parameter>\n',
        ),
        "<atem:function_calls>\n",
        "</atem:function_calls>",
    ),
    "minicpm5": each(minicpm),
    "k2 horizon": each(
        tagged(
            "<ifm|tool_call>NAME\nVALUES</ifm|tool_call>\n",
            "<ifm|arg_key>KEY</ifm|arg_key>\n<ifm|arg_value>VALUE</ifm|arg_value>\n",
        ),
        "<ifm|tool_calls>\n",
        "</ifm|tool_calls>",
    ),
    "hy3": each(
        tagged(
            "<tool_call:opensource>NAME<tool_sep:opensource>\nVALUES</tool_call:opensource>\n",
            "<arg_key:opensource>KEY</arg_key:opensource><arg_value:opensource>VALUE</arg_value:opensource>\n",
        ),
        "<tool_calls:opensource>\n",
        "</tool_calls:opensource>",
    ),
}
WHOLE_ANSWERS = {
    "llama": each(BARE, between="\n"),
    "llama, tagged": each(BARE, "<|python_tag|>", between="\n"),
    "fenced": each(BARE, "\n```json\n", "\n```\n", "\n"),
    "list": listed,
    "command r+": lambda calls: f"Action:\n```json\n{listed(calls).replace('name', 'tool_name')}```",
    "llama 3.2": each(python, "[", "]", ", "),
    "functionary 3.2": each(named(">>>NAME\nJSON")),
    "phi": lambda calls: f"functools{listed(calls)}",
}
WRITERS = AFTER_PROSE | WHOLE_ANSWERS
