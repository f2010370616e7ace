"""A projector of random weights, with which a model takes images, though it sees nothing in them."""

import gguf
import numpy

_WIDTH, _IMAGE_PIXELS, _PATCH_PIXELS = 32, 32, 8
TOKENS_OF_AN_IMAGE = (_IMAGE_PIXELS // _PATCH_PIXELS) ** 2


def write_projector(path, model_width):
    """It has LLaVA's form."""
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_type("projector")
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_bool("clip.has_llava_projector", True)
    writer.add_string("clip.projector_type", "mlp")
    sizes = dict.fromkeys(["embedding_length", "feed_forward_length", "projection_dim"], _WIDTH)
    sizes |= {"block_count": 2, "attention.head_count": 1, "image_size": _IMAGE_PIXELS, "patch_size": _PATCH_PIXELS}
    for name, size in sizes.items():
        writer.add_uint32(f"clip.vision.{name}", size)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-5)
    for name in ("image_mean", "image_std"):
        writer.add_array(f"clip.vision.{name}", [0.5] * 3)

    shapes = {"v.class_embd": (_WIDTH,), "v.patch_embd.weight": (_WIDTH, 3, _PATCH_PIXELS, _PATCH_PIXELS)}
    shapes["v.position_embd.weight"] = (TOKENS_OF_AN_IMAGE + 1, _WIDTH)
    layers = {"mm.0": (model_width, _WIDTH), "mm.2": (model_width, model_width)}
    for block in ("v.blk.0", "v.blk.1"):
        layers |= {f"{block}.{name}": (_WIDTH,) for name in ("ln1", "ln2")}
        for name in ("attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down"):
            layers[f"{block}.{name}"] = (_WIDTH, _WIDTH)
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    random = numpy.random.default_rng(0)
    for name, shape in shapes.items():
        writer.add_tensor(name, random.normal(0, 0.02, shape).astype("float16" if len(shape) == 4 else "float32"))
    for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        write()
    writer.close()
