"""A model that always says the same few pieces, for a server that takes no grammar."""

import gguf
import numpy

from tests.live.llama import CONTEXT

WIDTH = 128
PLAIN_TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
END = 2


def write_reciting_model(path, pieces, after_a_full_stop=(), lingers=False):
    """Each piece is one token, which must not occur at a prompt's end. After the last piece, the model ends.

    A token's embedding is only a place in the recital, and the output layer maps each place to the next piece.
    After a prompt that ends in a full stop, it says the other pieces, if there are any.
    One that `lingers` does not end after `pieces`. It goes on beginning a character, so a server has nothing to send.
    """
    first_count, pieces = len(pieces), [*pieces, *after_a_full_stop]
    tokens = PLAIN_TOKENS + [piece.replace(" ", "▁") for piece in pieces]
    kind = gguf.TokenType
    kinds = [kind.UNKNOWN, kind.CONTROL, kind.CONTROL, *[kind.BYTE] * 256, *[kind.NORMAL] * (len(pieces) + 1)]
    places = [0] * len(PLAIN_TOKENS) + list(range(1, len(pieces) + 1))
    next_tokens = [*range(len(PLAIN_TOKENS), len(tokens)), END]
    if after_a_full_stop:
        places[PLAIN_TOKENS.index("<0x2E>")] = len(next_tokens)
        next_tokens.append(next_tokens[first_count])
        next_tokens[first_count] = END
    if lingers:
        first_of_three_bytes = PLAIN_TOKENS.index("<0xE2>")
        places[first_of_three_bytes], next_tokens[first_count] = first_count, first_of_three_bytes
    output = numpy.zeros((len(tokens), WIDTH), numpy.float32)
    output[next_tokens, range(len(next_tokens))] = 10

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_eos_token_id(END)
    sizes = {"context_length": CONTEXT, "embedding_length": WIDTH, "feed_forward_length": WIDTH}
    for name, size in (sizes | {"block_count": 1, "head_count": 1, "layer_norm_rms_eps": 1e-5}).items():
        getattr(writer, f"add_{name}")(size)
    tensors = {"token_embd": numpy.eye(WIDTH, dtype=numpy.float32)[places], "output": output}
    tensors |= dict.fromkeys(["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"], numpy.ones(WIDTH, numpy.float32))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        tensors[f"blk.0.{name}"] = numpy.zeros((WIDTH, WIDTH), numpy.float32)  # so the layer changes nothing
    for name, tensor in tensors.items():
        writer.add_tensor(f"{name}.weight", tensor)
    for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        write()
    writer.close()
