"""Each model's way to write a tool call. To add one, add a row; `cursor.py` explains the templates."""

from proxy.text.calls.cursor import Form
from proxy.text.calls.json_syntax import json_arguments, json_call, json_calls, json_calls_by_key
from proxy.text.calls.literal_syntax import gemma_arguments, python_calls
from proxy.text.calls.tagged_syntax import Tagged

_PARAMETER = ("<parameter= KEY >", "</parameter>")
_DSML = (
    '<｜DSML｜invoke name=" NAME ">',
    Tagged('<｜DSML｜parameter name=" KEY " string=" WORD ">', "</｜DSML｜parameter>"),
    "</｜DSML｜invoke>",
)
_DEEPSEEK = ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")
_ATEM = (
    '<atem:invoke name=" NAME ">',
    Tagged('<atem:parameter name=" KEY ">', "</atem:parameter>"),
    "</atem:invoke>",
)
_M3 = "]<]minimax[>["  # before each of MiniMax M3's tags
_HEADER_END = "<|constrain|>? json? code? <|message|>"

# It counts only where it starts a line, and has its closing tag.
UNOPENED_JSON = Form("", json_call, "</tool_call>")

FORMS = (
    # Qwen 3, Hermes, Granite 4
    Form("<tool_call>", json_calls, "</tool_call>", mistaken_tails=("<tool_call>", "</tool_response>")),
    # Qwen 3.5, Qwen Coder, Nemotron 3; Seed-OSS
    Form(
        "<function= NAME >",
        Tagged(*_PARAMETER, frames_values=True),
        "</function>",
        ("<tool_call>", "</tool_call>"),
        may_lack_section_start=True,
    ),
    Form(
        "<function= NAME >",
        Tagged(*_PARAMETER),
        "</function>",
        ("<seed:tool_call>", "</seed:tool_call>"),
        may_lack_section_start=True,
    ),
    # GLM
    Form("<tool_call> NAME", Tagged("<arg_key> KEY </arg_key> <arg_value>", "</arg_value>"), "</tool_call>"),
    # Llama 3 and many coder models; Command R+; Phi-4-mini. A small model may end on the wrong tag
    Form("<|python_tag|>?", json_calls, ";? <|eom_id|>? </tool_call>? <tool_call>?", is_whole_answer=True),
    Form("", json_calls, section=("Action:? ``` json?", "```"), is_whole_answer=True),
    Form("functools", json_calls, is_whole_answer=True),
    # Llama 3.2 and 4
    Form("", python_calls, is_whole_answer=True),
    Form("<|python_start|>", python_calls, "<|python_end|>"),
    # Mistral
    Form("[TOOL_CALLS] NAME", json_arguments),
    Form("[TOOL_CALLS]", json_calls),
    Form("[TOOL_CALLS] NAME [ARGS]", json_arguments),
    Form("[TOOL_CALLS] NAME [CALL_ID] ID [ARGS]", json_arguments),
    # Granite 3.3; Nemotron Nano v2
    Form("<|tool_call|>", json_calls),
    Form("<TOOLCALL>", json_calls, "</TOOLCALL>"),
    # Apriel, MiniMax M1; Command R7B; GigaChat 3 and 3.1; Apertus; Inkling
    Form("", json_calls, section=("<tool_calls>", "</tool_calls>")),
    Form("<|START_ACTION|>", json_calls, "<|END_ACTION|>"),
    Form("<|message_sep|> function call<|role_sep|>", json_call),
    Form("<|function_call|>", json_call),
    Form("<|tools_prefix|>", json_calls_by_key, "<|tools_suffix|>"),
    Form("<|message_model|> NAME <|content_invoke_tool_json|>", json_call, "<|end_message|>?"),
    Form("<|content_invoke_tool_json|>", json_call, "<|end_message|>?"),
    # Functionary 3.1 and 3.2; Solar
    Form("<function= NAME >", json_arguments, "</function>"),
    Form(">>> NAME", json_arguments, is_whole_answer=True),
    Form(
        "<|tool_call:begin|> ID <|tool_call:name|> NAME <|tool_call:args|>",
        json_arguments,
        "<|tool_call:end|>",
        ("<|tool_calls|>", "<|calls|>?"),
    ),
    # gpt-oss. In the last, the prompt has the header's beginning
    Form(f"<|start|>assistant? <|channel|> WORD to= functions.? NAME {_HEADER_END}", json_arguments, "<|call|>?"),
    Form(f"<|start|>assistant to= functions.? NAME <|channel|> WORD {_HEADER_END}", json_arguments, "<|call|>?"),
    Form(f"to=functions. NAME <|channel|> WORD {_HEADER_END}", json_arguments, "<|call|>?", is_whole_answer=True),
    # Gemma 4
    Form("<|tool_call> call: NAME", gemma_arguments, "<tool_call|>", escapes_values=False),
    # LFM2
    Form("<|tool_call_start|>", python_calls, "<|tool_call_end|>", escapes_values=False),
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
    # DeepSeek V4.1
    Form(
        '<｜DSML｜ invoke name=" NAME ">',
        Tagged('<｜DSML｜ parameter name=" KEY " string=" WORD ">', "</｜DSML｜ parameter>"),
        "</｜DSML｜ invoke>",
        ("<｜DSML｜ calls>", "</｜DSML｜ calls>"),
    ),
    # Kimi K3
    Form(
        '<|open|>call tool=" NAME " index=" WORD "<|sep|>',
        Tagged('<|open|>argument key=" KEY " type=" WORD "<|sep|>', "<|close|>argument<|sep|>"),
        "<|close|>call<|sep|>",
        (
            "<|open|>response<|sep|>? <|close|>response<|sep|>? <|open|>tools<|sep|>",
            "<|close|>tools<|sep|> <|close|>message<|sep|>?",
        ),
    ),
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
        Tagged('<parameter name=" KEY ">', "</parameter>"),
        "</invoke>",
        ("<minimax:tool_call>", "</minimax:tool_call>"),
    ),
    # MiniMax M3
    Form(
        f'{_M3}<invoke name=" NAME ">',
        Tagged(f"{_M3}< KEY >", f"{_M3}</KEY>", nests=True),
        f"{_M3}</invoke>",
        (f"{_M3}<tool_call>", f"{_M3}</tool_call>"),
    ),
    # Muse
    Form(*_ATEM, ("<atem:function_calls>", "</atem:function_calls>")),
    Form(*_ATEM, ("<|start|>assistant to= WORD <|message|> <atem:function_calls>", "</atem:function_calls>")),
    Form(*_ATEM, ("to= WORD <|message|> <atem:function_calls>", "</atem:function_calls>"), is_whole_answer=True),
    # MiniCPM5
    Form('<function name=" NAME ">', Tagged('<param name=" KEY ">', "</param>", may_use_cdata=True), "</function>"),
    # K2 Horizon; Hy3
    Form(
        "<ifm|tool_call> NAME",
        Tagged("<ifm|arg_key> KEY </ifm|arg_key> <ifm|arg_value>", "</ifm|arg_value>"),
        "</ifm|tool_call>",
        ("<ifm|tool_calls>", "</ifm|tool_calls>"),
    ),
    Form(
        "<tool_call:opensource> NAME <tool_sep:opensource>",
        Tagged("<arg_key:opensource> KEY </arg_key:opensource> <arg_value:opensource>", "</arg_value:opensource>"),
        "</tool_call:opensource>",
        ("<tool_calls:opensource>", "</tool_calls:opensource>"),
    ),
)
