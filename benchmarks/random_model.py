"""Models that read any prompt in a moment: another model's tokenizer, and one small layer of random weights.

An attention model's cache can be cut at any token. A recurrent one goes back only to a checkpoint, as hybrids such as
Qwen3.5 do.
"""

from collections.abc import Iterable
from pathlib import Path

import gguf
import numpy

ARCHITECTURES = {"attention": "llama", "recurrent": "mamba"}
_WIDTH = 32

_Shapes = dict[str, tuple[int, ...]]


def write_random_model(path: Path, kind: str, tokenizer_from: Path, context: int, markers: Iterable[str] = ()) -> None:
    """Each of `markers` becomes one token, so that a template can run on another model's tokenizer."""
    fields = gguf.GGUFReader(tokenizer_from).fields
    tokenizer = {name: field.contents() for name, field in fields.items() if name.startswith("tokenizer.ggml.")}
    tokens = tokenizer["tokenizer.ggml.tokens"]
    for marker in sorted(set(markers) - set(tokens)):
        tokens.append(marker)
        tokenizer["tokenizer.ggml.token_type"].append(gguf.TokenType.CONTROL.value)
        tokenizer.get("tokenizer.ggml.scores", []).append(0.0)
    writer = gguf.GGUFWriter(path, ARCHITECTURES[kind])
    for name, value in tokenizer.items():
        writer.add_key_value(name, value, *fields[name].types[:2])
    finish = finish_with_a_random_layer if kind == "attention" else _finish_with_a_recurrent_layer
    finish(writer, len(tokens), _WIDTH, context)


def finish_with_a_random_layer(writer: gguf.GGUFWriter, tokens: int, width: int, context: int) -> None:
    """The layer is one of attention. `writer` has the tokenizer already."""
    writer.add_feed_forward_length(width)
    writer.add_head_count(1)
    square = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    layer: _Shapes = {f"{name}.weight": (width, width) for name in square}
    _finish(writer, tokens, width, context, layer, norms=["attn_norm", "ffn_norm"])


def _finish_with_a_recurrent_layer(writer: gguf.GGUFWriter, tokens: int, width: int, context: int) -> None:
    inner, state, kernel, rank = 2 * width, 16, 4, 2
    writer.add_feed_forward_length(0)
    writer.add_head_count(0)
    writer.add_ssm_inner_size(inner)
    writer.add_ssm_state_size(state)
    writer.add_ssm_conv_kernel(kernel)
    writer.add_ssm_time_step_rank(rank)
    layer: _Shapes = {
        "ssm_in.weight": (2 * inner, width),
        "ssm_conv1d.weight": (inner, kernel),
        "ssm_conv1d.bias": (inner,),
        "ssm_x.weight": (rank + 2 * state, inner),
        "ssm_dt.weight": (inner, rank),
        "ssm_dt.bias": (inner,),
        "ssm_a": (inner, state),
        "ssm_d": (inner,),
        "ssm_out.weight": (width, inner),
    }
    _finish(writer, tokens, width, context, layer, norms=["attn_norm"])


def _finish(writer: gguf.GGUFWriter, tokens: int, width: int, context: int, layer: _Shapes, norms: list[str]) -> None:
    writer.add_context_length(context)
    writer.add_embedding_length(width)
    writer.add_block_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    shapes: _Shapes = {"token_embd.weight": (tokens, width)}
    shapes |= {f"blk.0.{name}": shape for name, shape in layer.items()}
    shapes |= {f"{name}.weight": (width,) for name in ["output_norm", *(f"blk.0.{norm}" for norm in norms)]}
    random = numpy.random.default_rng(0)
    for name, shape in shapes.items():
        weights = random.normal(0, 0.02, shape).astype(numpy.float32)
        writer.add_tensor(name, -abs(weights) if name.endswith("ssm_a") else weights)  # or the state grows without end
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
