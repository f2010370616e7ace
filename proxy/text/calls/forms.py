"""Each model's way to write a tool call. To add one, add a row; `cursor.py` explains the templates."""

from proxy.text.calls.cursor import Form
from proxy.text.calls.json_syntax import json_arguments, json_call, json_calls
from proxy.text.calls.literal_syntax import gemma_arguments, python_calls
from proxy.text.calls.tagged_syntax import Tagged

_PARAMETERS = Tagged("<parameter= KEY >", "</parameter>")
_DSML = (
    '<｜DSML｜invoke name=" NAME ">',
    Tagged('<｜DSML｜parameter name=" KEY " string=" WORD ">', "</｜DSML｜parameter>"),
    "</｜DSML｜invoke>",
)
_DEEPSEEK = ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")
_HEADER_END = "<|constrain|>? json? code? <|message|>"

FORMS = (
    # Qwen 3, Hermes, Granite 4
    Form("<tool_call>", json_calls, "</tool_call>"),
    # Qwen 3.5, Qwen Coder, Nemotron 3; Seed-OSS
    Form("<function= NAME >", _PARAMETERS, "</function>", ("<tool_call>", "</tool_call>"), may_lack_section_start=True),
    Form(
        "<function= NAME >",
        _PARAMETERS,
        "</function>",
        ("<seed:tool_call>", "</seed:tool_call>"),
        may_lack_section_start=True,
    ),
    # GLM
    Form("<tool_call> NAME", Tagged("<arg_key> KEY </arg_key> <arg_value>", "</arg_value>"), "</tool_call>"),
    # Llama 3 and many coder models; Phi-4-mini
    Form("<|python_tag|>?", json_call, ";? <|eom_id|>? </tool_call>?", is_whole_answer=True),
    Form("", json_call, section=("``` json?", "```"), is_whole_answer=True),
    Form("functools", json_calls, is_whole_answer=True),
    # Mistral
    Form("[TOOL_CALLS]", json_calls),
    Form("[TOOL_CALLS] NAME [ARGS]", json_arguments),
    Form("[TOOL_CALLS] NAME [CALL_ID] ID [ARGS]", json_arguments),
    # Granite 3.3; Nemotron Nano v2
    Form("<|tool_call|>", json_calls),
    Form("<TOOLCALL>", json_calls, "</TOOLCALL>"),
    # gpt-oss. In the last, the prompt has the header's beginning
    Form(f"<|start|>assistant? <|channel|> WORD to= functions.? NAME {_HEADER_END}", json_arguments, "<|call|>?"),
    Form(f"<|start|>assistant to= functions.? NAME <|channel|> WORD {_HEADER_END}", json_arguments, "<|call|>?"),
    Form(f"to=functions. NAME <|channel|> WORD {_HEADER_END}", json_arguments, "<|call|>?", is_whole_answer=True),
    # Gemma 4
    Form("<|tool_call> call: NAME", gemma_arguments, "<tool_call|>"),
    # LFM2
    Form("<|tool_call_start|>", python_calls, "<|tool_call_end|>"),
    # DeepSeek V3.1; R1; V3.2; V4
    Form(
        "<｜tool▁call▁begin｜> NAME <｜tool▁sep｜>",
        json_arguments,
        "<｜tool▁call▁end｜>",
        _DEEPSEEK,
        may_lack_section_start=True,
    ),
    Form(
        "<｜tool▁call▁begin｜> function <｜tool▁sep｜> NAME ```json",
        json_arguments,
        "``` <｜tool▁call▁end｜>",
        _DEEPSEEK,
        may_lack_section_start=True,
    ),
    Form(*_DSML, ("<｜DSML｜function_calls>", "</｜DSML｜function_calls>")),
    Form(*_DSML, ("<｜DSML｜tool_calls>", "</｜DSML｜tool_calls>")),
    # Kimi K2
    Form(
        "<|tool_call_begin|> functions.? NAME:N <|tool_call_argument_begin|>",
        json_arguments,
        "<|tool_call_end|>",
        ("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        may_lack_section_start=True,
    ),
    # MiniMax M2
    Form(
        '<invoke name=" NAME ">',
        Tagged('<parameter name=" KEY ">', "</parameter>", frames_values=False),
        "</invoke>",
        ("<minimax:tool_call>", "</minimax:tool_call>"),
    ),
)
