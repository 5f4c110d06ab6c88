"""The sizes of published models."""

from gguf import GGMLQuantizationType as TensorType

from warmslot.models.architecture import expected_tensors
from warmslot.models.spec import AttentionSpec, LayerSpec, LinearAttentionSpec, MlpSpec, ModelSpec, RopeSpec


def qwen35_27b(layers=64):
    mixers = [LinearAttentionSpec(16, 128, 48, 128, 4)] * 3 + [AttentionSpec(24, 4, 256, RopeSpec((1.0,) * 32))]
    blocks = tuple(LayerSpec(mixers[layer % 4], MlpSpec(17408)) for layer in range(layers))
    return ModelSpec("qwen35", blocks, 5120, 248320, 262144, 1e-6)


def iq4_nl_tensors(spec):
    """Each one's type and shape, as llama-quantize chooses without an importance matrix, or larger."""

    expected = expected_tensors(spec)

    def type_of(name):
        if not expected[name].is_matrix:
            return "F32"
        is_early_down = "ffn_down" in name and int(name.split(".")[1]) < len(spec.layers) // 8
        if is_early_down or "attn_v" in name or "attn_qkv" in name:
            return "Q5_K"
        return "Q6_K" if name == "output.weight" else "IQ4_NL"

    shapes = {name: info.shape for name, info in expected.items() if info.is_required or name == "output.weight"}
    tensors = {name: (TensorType[type_of(name)], shape) for name, shape in shapes.items()}
    for name in [name for name in tensors if name.endswith("attn_q.weight")]:  # a file has the gate's rows in it
        (kind, (rows, columns)), _ = tensors[name], tensors.pop(name.replace("attn_q", "attn_gate"))
        tensors[name] = kind, (2 * rows, columns)
    return tensors
