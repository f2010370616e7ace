"""The table of each model's way to write a tool call. To add one, add a row; `cursor.py` explains the templates.

Above each row stands what the model writes for `get(city="Oslo")`, without the line breaks between tags. ARGS stands
for `{"city": "Oslo"}`, and CALL for `{"name": "get", "arguments": ARGS}`.
"""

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

# A call that has lost its opening tag. It counts only where it starts a line, and has its closing tag.
#   CALL</tool_call>
UNOPENED_JSON = Form("", json_call, "</tool_call>")

FORMS = (
    # Qwen 3, Hermes, Granite 4. SmolLM3 may end on one of the mistaken tails
    #   <tool_call>CALL</tool_call>
    Form("<tool_call>", json_calls, "</tool_call>", mistaken_tails=("<tool_call>", "</tool_response>")),
    # Qwen 3.5, Qwen Coder, Nemotron 3
    #   <tool_call><function=get><parameter=city>Oslo</parameter></function></tool_call>
    Form(
        "<function= NAME >",
        Tagged(*_PARAMETER, frames_values=True),
        "</function>",
        ("<tool_call>", "</tool_call>"),
        may_lack_section_start=True,
    ),
    # Seed-OSS
    #   <seed:tool_call><function=get><parameter=city>Oslo</parameter></function></seed:tool_call>
    Form(
        "<function= NAME >",
        Tagged(*_PARAMETER),
        "</function>",
        ("<seed:tool_call>", "</seed:tool_call>"),
        may_lack_section_start=True,
    ),
    # GLM
    #   <tool_call>get<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>
    Form("<tool_call> NAME", Tagged("<arg_key> KEY </arg_key> <arg_value>", "</arg_value>"), "</tool_call>"),
    # Llama 3 and many coder models, with or without the tag. A small model may end on the wrong tag
    #   <|python_tag|>{"name": "get", "parameters": ARGS}
    Form("<|python_tag|>?", json_calls, ";? <|eom_id|>? </tool_call>? <tool_call>?", is_whole_answer=True),
    # Command R+, and any model that puts its JSON in a fence
    #   Action: ```json [{"tool_name": "get", "arguments": ARGS}]```
    Form("", json_calls, section=("Action:? ``` json?", "```"), is_whole_answer=True),
    # Phi-4-mini
    #   functools[CALL]
    Form("functools", json_calls, is_whole_answer=True),
    # Llama 3.2
    #   [get(city='Oslo')]
    Form("", python_calls, is_whole_answer=True),
    # Llama 4
    #   <|python_start|>[get(city='Oslo')]<|python_end|>
    Form("<|python_start|>", python_calls, "<|python_end|>"),
    # Mistral, in four ways
    #   [TOOL_CALLS]get{"city": "Oslo"}
    Form("[TOOL_CALLS] NAME", json_arguments),
    #   [TOOL_CALLS][{"name": "get", "arguments": ARGS, "id": "abcDEF123"}]
    Form("[TOOL_CALLS]", json_calls),
    #   [TOOL_CALLS]get[ARGS]{"city": "Oslo"}
    Form("[TOOL_CALLS] NAME [ARGS]", json_arguments),
    #   [TOOL_CALLS]get[CALL_ID]abcDEF123[ARGS]{"city": "Oslo"}
    Form("[TOOL_CALLS] NAME [CALL_ID] ID [ARGS]", json_arguments),
    # Granite 3.3
    #   <|tool_call|>[CALL]
    Form("<|tool_call|>", json_calls),
    # Nemotron Nano v2
    #   <TOOLCALL>[CALL]</TOOLCALL>
    Form("<TOOLCALL>", json_calls, "</TOOLCALL>"),
    # Apriel; MiniMax M1, which writes no brackets
    #   <tool_calls>[CALL]</tool_calls>
    Form("", json_calls, section=("<tool_calls>", "</tool_calls>")),
    # Command R7B
    #   <|START_ACTION|>[{"tool_call_id": "0", "tool_name": "get", "parameters": ARGS}]<|END_ACTION|>
    Form("<|START_ACTION|>", json_calls, "<|END_ACTION|>"),
    # GigaChat 3
    #   <|message_sep|>function call<|role_sep|>CALL
    Form("<|message_sep|> function call<|role_sep|>", json_call),
    # GigaChat 3.1
    #   <|function_call|>CALL
    Form("<|function_call|>", json_call),
    # Apertus
    #   <|tools_prefix|>[{"get": ARGS}]<|tools_suffix|>
    Form("<|tools_prefix|>", json_calls_by_key, "<|tools_suffix|>"),
    # Inkling, with and without its header
    #   <|message_model|>get<|content_invoke_tool_json|>{"name": "get", "args": ARGS}<|end_message|>
    Form("<|message_model|> NAME <|content_invoke_tool_json|>", json_call, "<|end_message|>?"),
    #   <|content_invoke_tool_json|>{"name": "get", "args": ARGS}<|end_message|>
    Form("<|content_invoke_tool_json|>", json_call, "<|end_message|>?"),
    # Functionary 3.1
    #   <function=get>ARGS</function>
    Form("<function= NAME >", json_arguments, "</function>"),
    # Functionary 3.2
    #   >>>get ARGS
    Form(">>> NAME", json_arguments, is_whole_answer=True),
    # Solar
    #   <|tool_calls|><|tool_call:begin|>id1<|tool_call:name|>get<|tool_call:args|>ARGS<|tool_call:end|><|calls|>
    Form(
        "<|tool_call:begin|> ID <|tool_call:name|> NAME <|tool_call:args|>",
        json_arguments,
        "<|tool_call:end|>",
        ("<|tool_calls|>", "<|calls|>?"),
    ),
    # gpt-oss, with the tool after the channel
    #   <|start|>assistant<|channel|>commentary to=functions.get <|constrain|>json<|message|>ARGS<|call|>
    Form(f"<|start|>assistant? <|channel|> WORD to= functions.? NAME {_HEADER_END}", json_arguments, "<|call|>?"),
    # gpt-oss, with the tool before the channel
    #   <|start|>assistant to=functions.get<|channel|>commentary json<|message|>ARGS
    Form(f"<|start|>assistant to= functions.? NAME <|channel|> WORD {_HEADER_END}", json_arguments, "<|call|>?"),
    # gpt-oss, where the prompt has the header's beginning
    #   to=functions.get<|channel|>commentary json<|message|>ARGS
    Form(f"to=functions. NAME <|channel|> WORD {_HEADER_END}", json_arguments, "<|call|>?", is_whole_answer=True),
    # Gemma 4
    #   <|tool_call>call:get{city:<|"|>Oslo<|"|>}<tool_call|>
    Form("<|tool_call> call: NAME", gemma_arguments, "<tool_call|>", escapes_values=False),
    # LFM2
    #   <|tool_call_start|>[get(city='Oslo')]<|tool_call_end|>
    Form("<|tool_call_start|>", python_calls, "<|tool_call_end|>", escapes_values=False),
    # DeepSeek V3.1
    #   <｜tool▁calls▁begin｜><｜tool▁call▁begin｜>get<｜tool▁sep｜>ARGS<｜tool▁call▁end｜><｜tool▁calls▁end｜>
    Form(
        "<｜tool▁call▁begin｜> NAME <｜tool▁sep｜>",
        json_arguments,
        "<｜tool▁call▁end｜>",
        _DEEPSEEK,
        may_lack_section_start=True,
    ),
    # DeepSeek R1
    #   <｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>get
    #   ```json ARGS ```<｜tool▁call▁end｜><｜tool▁calls▁end｜>
    Form(
        "<｜tool▁call▁begin｜> function <｜tool▁sep｜> NAME ```json",
        json_arguments,
        "``` <｜tool▁call▁end｜>",
        _DEEPSEEK,
        may_lack_section_start=True,
    ),
    # DeepSeek V3.2
    #   <｜DSML｜function_calls><｜DSML｜invoke name="get">
    #   <｜DSML｜parameter name="city" string="true">Oslo</｜DSML｜parameter>
    #   </｜DSML｜invoke></｜DSML｜function_calls>
    Form(*_DSML, ("<｜DSML｜function_calls>", "</｜DSML｜function_calls>")),
    # DeepSeek V4
    #   <｜DSML｜tool_calls><｜DSML｜invoke name="get">
    #   <｜DSML｜parameter name="city" string="true">Oslo</｜DSML｜parameter>
    #   </｜DSML｜invoke></｜DSML｜tool_calls>
    Form(*_DSML, ("<｜DSML｜tool_calls>", "</｜DSML｜tool_calls>")),
    # DeepSeek V4.1
    #   <｜DSML｜ calls><｜DSML｜ invoke name="get">
    #   <｜DSML｜ parameter name="city" string="true">Oslo</｜DSML｜ parameter>
    #   </｜DSML｜ invoke></｜DSML｜ calls>
    Form(
        '<｜DSML｜ invoke name=" NAME ">',
        Tagged('<｜DSML｜ parameter name=" KEY " string=" WORD ">', "</｜DSML｜ parameter>"),
        "</｜DSML｜ invoke>",
        ("<｜DSML｜ calls>", "</｜DSML｜ calls>"),
    ),
    # Kimi K3
    #   <|close|>response<|sep|><|open|>tools<|sep|><|open|>call tool="get" index="1"<|sep|>
    #   <|open|>argument key="city" type="string"<|sep|>Oslo<|close|>argument<|sep|>
    #   <|close|>call<|sep|><|close|>tools<|sep|><|close|>message<|sep|>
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
    #   <|tool_calls_section_begin|><|tool_call_begin|>functions.get:0<|tool_call_argument_begin|>ARGS
    #   <|tool_call_end|><|tool_calls_section_end|>
    Form(
        "<|tool_call_begin|> functions.? NAME:N <|tool_call_argument_begin|>",
        json_arguments,
        "<|tool_call_end|>",
        ("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        may_lack_section_start=True,
    ),
    # MiniMax M2
    #   <minimax:tool_call><invoke name="get"><parameter name="city">Oslo</parameter></invoke></minimax:tool_call>
    Form(
        '<invoke name=" NAME ">',
        Tagged('<parameter name=" KEY ">', "</parameter>"),
        "</invoke>",
        ("<minimax:tool_call>", "</minimax:tool_call>"),
    ),
    # MiniMax M3
    #   ]<]minimax[>[<tool_call>]<]minimax[>[<invoke name="get">
    #   ]<]minimax[>[<city>Oslo]<]minimax[>[</city>
    #   ]<]minimax[>[</invoke>]<]minimax[>[</tool_call>
    Form(
        f'{_M3}<invoke name=" NAME ">',
        Tagged(f"{_M3}< KEY >", f"{_M3}</KEY>", nests=True),
        f"{_M3}</invoke>",
        (f"{_M3}<tool_call>", f"{_M3}</tool_call>"),
    ),
    # Muse: with no header, with a whole one, and with the end of one
    #   <atem:function_calls><atem:invoke name="get">
    #   <atem:parameter name="city">Oslo</atem:parameter>
    #   </atem:invoke></atem:function_calls>
    Form(*_ATEM, ("<atem:function_calls>", "</atem:function_calls>")),
    #   <|start|>assistant to=get<|message|><atem:function_calls>…
    Form(*_ATEM, ("<|start|>assistant to= WORD <|message|> <atem:function_calls>", "</atem:function_calls>")),
    #   to=get<|message|><atem:function_calls>…
    Form(*_ATEM, ("to= WORD <|message|> <atem:function_calls>", "</atem:function_calls>"), is_whole_answer=True),
    # MiniCPM5
    #   <function name="get"><param name="city">Oslo</param></function>
    Form('<function name=" NAME ">', Tagged('<param name=" KEY ">', "</param>", may_use_cdata=True), "</function>"),
    # K2 Horizon
    #   <ifm|tool_calls><ifm|tool_call>get
    #   <ifm|arg_key>city</ifm|arg_key><ifm|arg_value>Oslo</ifm|arg_value>
    #   </ifm|tool_call></ifm|tool_calls>
    Form(
        "<ifm|tool_call> NAME",
        Tagged("<ifm|arg_key> KEY </ifm|arg_key> <ifm|arg_value>", "</ifm|arg_value>"),
        "</ifm|tool_call>",
        ("<ifm|tool_calls>", "</ifm|tool_calls>"),
    ),
    # Hy3
    #   <tool_calls:opensource><tool_call:opensource>get<tool_sep:opensource>
    #   <arg_key:opensource>city</arg_key:opensource><arg_value:opensource>Oslo</arg_value:opensource>
    #   </tool_call:opensource></tool_calls:opensource>
    Form(
        "<tool_call:opensource> NAME <tool_sep:opensource>",
        Tagged("<arg_key:opensource> KEY </arg_key:opensource> <arg_value:opensource>", "</arg_value:opensource>"),
        "</tool_call:opensource>",
        ("<tool_calls:opensource>", "</tool_calls:opensource>"),
    ),
)
