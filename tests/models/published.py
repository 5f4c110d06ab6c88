"""The sizes of published models."""

from gguf import GGMLQuantizationType as TensorType

from warmslot.models.shapes import expected_shapes, is_matrix
from warmslot.models.spec import DeltaConfig, ModelSpec


def qwen35_27b(layers=64):
    delta = DeltaConfig(tuple(layer for layer in range(layers) if layer % 4 != 3), 16, 128, 48, 128, 4)
    sizes = layers, 5120, 17408, 24, 4, 256, 248320, 262144
    return ModelSpec("qwen35", *sizes, 1e-6, (1.0,) * 32, 1.0, (0,) * layers, delta=delta)


def iq4_nl_tensors(config):
    """Each one's type and shape, as llama-quantize chooses without an importance matrix, or larger."""

    def type_of(name, shape):
        if not is_matrix(name, shape):
            return "F32"
        is_early_down = "ffn_down" in name and int(name.split(".")[1]) < config.layers // 8
        if is_early_down or "attn_v" in name or "attn_qkv" in name:
            return "Q5_K"
        return "Q6_K" if name == "output.weight" else "IQ4_NL"

    shapes = expected_shapes(config)[0] | {"output.weight": (config.vocab_size, config.hidden_size)}
    tensors = {name: (TensorType[type_of(name, shape)], shape) for name, shape in shapes.items()}
    for name in [name for name in tensors if name.endswith("attn_q.weight")]:  # a file has the gate's rows in it
        (kind, (rows, columns)), _ = tensors[name], tensors.pop(name.replace("attn_q", "attn_gate"))
        tensors[name] = kind, (2 * rows, columns)
    return tensors
