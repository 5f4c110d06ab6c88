"""Gemma's encoders at the sizes, and with the tensors, of the published files."""

import json
from types import SimpleNamespace

import pytest

from warmslot.models.image_layouts import BudgetLayout, SquareLayout
from warmslot.models.loaders.hf.safetensors_files import described_tensor
from warmslot.multimodal import loader
from warmslot.multimodal.assembly import check_encoder
from warmslot.multimodal.encoders import encoder_families


def named(prefix, shapes, parts=("weight",)):
    return {
        f"{prefix}{name}.{part}": shape[: 1 if part == "bias" else None]
        for name, shape in shapes.items()
        for part in parts
    }


GEMMA3_4B = {
    "model_type": "gemma3",
    "mm_tokens_per_image": 256,
    "vision_config": {"hidden_size": 1152, "image_size": 896, "intermediate_size": 4304, "patch_size": 14}
    | {"model_type": "siglip_vision_model", "num_attention_heads": 16, "num_hidden_layers": 27}
    | {"vision_use_head": False},
}
_SIGLIP_BLOCK = {f"self_attn.{part}_proj": (1152, 1152) for part in ("q", "k", "v", "out")}
_SIGLIP_BLOCK |= {"layer_norm1": (1152,), "layer_norm2": (1152,), "mlp.fc1": (4304, 1152), "mlp.fc2": (1152, 4304)}
_SIGLIP = {f"encoder.layers.{at}.{name}": shape for at in range(27) for name, shape in _SIGLIP_BLOCK.items()}
_SIGLIP |= {"embeddings.patch_embedding": (1152, 3, 14, 14), "post_layernorm": (1152,)}
GEMMA3_4B_TENSORS = named("vision_tower.vision_model.", _SIGLIP, ("weight", "bias")) | {
    "vision_tower.vision_model.embeddings.position_embedding.weight": (4096, 1152),
    "multi_modal_projector.mm_input_projection_weight": (1152, 2560),
    "multi_modal_projector.mm_soft_emb_norm.weight": (1152,),
}

GEMMA4_31B = {
    "model_type": "gemma4",
    "text_config": {"use_bidirectional_attention": "vision"},
    "vision_config": {"attention_bias": False, "default_output_length": 280, "global_head_dim": 72, "head_dim": 72}
    | {"hidden_activation": "gelu_pytorch_tanh", "hidden_size": 1152, "intermediate_size": 4304}
    | {"num_attention_heads": 16, "num_hidden_layers": 27, "num_key_value_heads": 16, "patch_size": 16}
    | {"pooling_kernel_size": 3, "position_embedding_size": 10240, "rms_norm_eps": 1e-06, "standardize": True}
    | {"rope_parameters": {"rope_theta": 100.0, "rope_type": "default"}, "use_clipped_linears": False},
}
_BLOCK = {f"self_attn.{part}_proj.linear": (1152, 1152) for part in "qkvo"}
_BLOCK |= {f"{part}_layernorm": (1152,) for part in ("input", "post_attention", "pre_feedforward", "post_feedforward")}
_BLOCK |= {"self_attn.q_norm": (72,), "self_attn.k_norm": (72,), "mlp.down_proj.linear": (1152, 4304)}
_BLOCK |= {"mlp.gate_proj.linear": (4304, 1152), "mlp.up_proj.linear": (4304, 1152)}
GEMMA4_31B_TENSORS = {
    **{k: v for at in range(27) for k, v in named(f"model.vision_tower.encoder.layers.{at}.", _BLOCK).items()},
    "model.vision_tower.patch_embedder.input_proj.weight": (1152, 768),
    "model.vision_tower.patch_embedder.position_embedding_table": (2, 10240, 1152),
    "model.vision_tower.std_bias": (1152,),
    "model.vision_tower.std_scale": (1152,),
    "model.embed_vision.embedding_projection.weight": (5376, 1152),
}

GEMMA4_12B = {
    "model_type": "gemma4_unified",
    "text_config": {"use_bidirectional_attention": "vision"},
    "vision_config": {"mm_embed_dim": 3840, "mm_posemb_size": 1120, "model_patch_size": 48, "num_soft_tokens": 280}
    | {"output_proj_dims": 3840, "patch_size": 16, "pooling_kernel_size": 3},
}
_EMBEDDER = {"patch_ln1": (6912,), "patch_dense": (3840, 6912), "patch_ln2": (3840,), "pos_norm": (3840,)}
GEMMA4_12B_TENSORS = named("model.vision_embedder.", _EMBEDDER, ("weight", "bias")) | {
    "model.vision_embedder.pos_embedding": (1120, 2, 3840),
    "model.embed_vision.embedding_projection.weight": (3840, 3840),
}

PROCESSOR = {"do_normalize": False, "image_mean": [0.0] * 3, "image_std": [1.0] * 3, "image_seq_length": 280}
PROCESSOR |= {"max_soft_tokens": 280, "patch_size": 16, "pooling_kernel_size": 3, "resample": 3}


@pytest.fixture
def stored(tmp_path):
    """Enough zeros for any vector, and no matrix is read."""
    (zeros := tmp_path / "zeros").write_bytes(bytes(1 << 16))
    return lambda shapes: {name: described_tensor(name, str(zeros), "BF16", s) for name, s in shapes.items()}


@pytest.mark.parametrize(
    ("config", "shapes", "layout", "two_way", "width"),
    [
        (GEMMA3_4B, GEMMA3_4B_TENSORS, SquareLayout(896, 16), "all", 2560),
        (GEMMA4_31B, GEMMA4_31B_TENSORS, BudgetLayout(48, 280, 3413), "window", 5376),
        (GEMMA4_12B, GEMMA4_12B_TENSORS, BudgetLayout(48, 280, 1120), "window", 3840),
    ],
    ids=["gemma-3-4b", "gemma-4-31B", "gemma-4-12B"],
)
def test_every_tensor_of_a_folder_has_its_place(tmp_path, stored, monkeypatch, config, shapes, layout, two_way, width):
    (tmp_path / "config.json").write_text(json.dumps(config))
    processor = {"resample": 2} if config is GEMMA3_4B else PROCESSOR
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": processor}))
    monkeypatch.setattr(loader, "find_tensors", lambda folder, pattern: stored(shapes).values())
    check_encoder(spec := loader.read_folder(tmp_path))
    assert (spec.layout, spec.tower.two_way, len(spec.tensors)) == (layout, two_way, len(shapes))
    assert encoder_families()[spec.tower.family].out_width(spec.tensors) == width


def test_the_projector_of_e2b_is_causal_and_its_audio_is_left_out(stored):
    matrices = {f"attn_{part}": (768, 768) for part in ("q", "k", "v", "out")}
    matrices |= {"ffn_gate": (3072, 768), "ffn_up": (3072, 768), "ffn_down": (768, 3072)}
    norms = dict.fromkeys(("ln1", "ln2", "attn_post_norm", "ffn_post_norm"), (768,))
    shapes = {"v.patch_embd.weight": (768, 3, 16, 16), "v.position_embd.weight": (2, 10240, 768)}
    shapes["mm.input_projection.weight"] = (1536, 768)
    for at in range(16):
        shapes |= named(f"v.blk.{at}.", matrices | norms | {"attn_q_norm": (64,), "attn_k_norm": (64,)})
        bounds = "input_min", "input_max", "output_min", "output_max"
        shapes |= named(f"v.blk.{at}.", dict.fromkeys(matrices, (1,)), bounds)
    audio = {"a.conv1d.1.weight": (32, 128, 3, 3), "mm.a.input_projection.weight": (1536, 1536)}
    keys = {"image_size": 224, "patch_size": 16, "embedding_length": 768, "block_count": 16, "attention.head_count": 12}
    keys |= {"image_mean": [0.0] * 3, "image_std": [1.0] * 3, "attention.layer_norm_epsilon": 1e-6}
    metadata = {"general.architecture": "clip", "clip.vision.projector_type": "gemma4v"}
    header = SimpleNamespace(metadata=metadata, section=lambda prefix: keys, tensors=stored(shapes | audio))
    check_encoder(spec := loader.describe_projector(header))
    assert spec.tower.two_way == "none" and spec.tensors.keys() == shapes.keys()
