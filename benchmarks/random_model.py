"""A model that reads any prompt in a moment: another model's tokenizer, and one small layer of random weights."""

from pathlib import Path

import gguf
import numpy

_WIDTH = 32


def write_random_model(path: Path, tokenizer_from: Path, context: int) -> None:
    fields = gguf.GGUFReader(tokenizer_from).fields
    writer = gguf.GGUFWriter(path, "llama")
    for name, field in fields.items():
        if name.startswith("tokenizer.ggml."):
            writer.add_key_value(name, field.contents(), *field.types[:2])
    finish_with_a_random_layer(writer, len(fields["tokenizer.ggml.tokens"].data), _WIDTH, context)


def finish_with_a_random_layer(writer: gguf.GGUFWriter, tokens: int, width: int, context: int) -> None:
    """`writer` has the tokenizer already."""
    writer.add_context_length(context)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    square = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    shapes: dict[str, tuple[int, ...]] = {"token_embd": (tokens, width)}
    shapes |= {f"blk.0.{name}": (width, width) for name in square}
    shapes |= dict.fromkeys(["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"], (width,))
    random = numpy.random.default_rng(0)
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", random.normal(0, 0.02, shape).astype(numpy.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
