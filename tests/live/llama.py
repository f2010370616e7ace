"""A real llama-server on a model of one layer with random weights. A grammar makes it say what a test needs."""

import json
import subprocess
import time
import urllib.request

import gguf

from benchmarks.random_model import finish_with_a_random_layer
from tests.support import free_port, program, wait_for_port

CONTEXT = 65536
TEMPLATE = r"""
{%- if tools %}{{ '<|im_start|>system\n' }}
  {%- for tool in tools %}{{ tool.function.name + '\n' }}{% endfor %}{{ '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}{{ '<|im_start|>' + message.role + '\n' }}
  {%- if message.reasoning_content %}{{ '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}{% endif %}
  {{- message.content or '' }}
  {%- for call in message.tool_calls or [] %}
    {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
    {{- (call.function.arguments | tojson) + '}\n</tool_call>' }}
  {%- endfor %}{{ '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}
  {%- if enable_thinking is not defined or enable_thinking %}{{ 'OPENING' }}{% endif %}
{%- endif -%}
"""


def saying(text):
    return {"grammar": f"root ::= {json.dumps(text, ensure_ascii=False)}"}


def always(text):
    """A config under which every reply is this. With tools, llama-server takes a grammar only if none may be called."""
    return {"defaults": {"request": {"set": saying(text) | {"tool_choice": "none"}}}}


def write_model(path):
    width, kind = 64, gguf.TokenType
    tokens = {"<unk>": kind.UNKNOWN, "<s>": kind.CONTROL, "</s>": kind.CONTROL}
    tokens |= {f"<0x{byte:02X}>": kind.BYTE for byte in range(256)}
    tokens |= dict.fromkeys(["▁", *map(chr, range(33, 127))], kind.NORMAL)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_token_scores([0.0] * len(tokens))
    finish_with_a_random_layer(writer, len(tokens), width, CONTEXT)


class Llama:
    def __init__(self, folder, *flags, opened=False, router=False, checks="", context=CONTEXT):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        template = folder / f"{port}.jinja"
        template.write_text(checks + TEMPLATE.replace("OPENING", r"<think>\n" if opened else ""))
        model = ["--models-dir", folder] if router else ["--model", folder / "tiny.gguf", "--alias", "tiny"]
        common = ["--port", port, "--ctx-size", context, "--parallel", 1, "--chat-template-file", template]
        common += ["--threads", 1]  # on a busy machine, several would wait for one another at each token
        with (folder / f"{port}.log").open("wb") as log:
            arguments = map(str, [program("llama-server"), *model, *common, *flags])
            self.process = subprocess.Popen(list(arguments), stdout=log, stderr=log)
        wait_for_port(port, self.process)

    def __enter__(self):
        while self.process.poll() is None:
            try:
                urllib.request.urlopen(f"{self.url}/health").close()
                break
            except OSError:
                time.sleep(0.05)
        return self

    def __exit__(self, *_):
        self.process.terminate()  # a router then ends its children
        self.process.wait()
