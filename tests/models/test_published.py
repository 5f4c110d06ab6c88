"""Checkpoints in the layouts and at the sizes in which they are published."""

import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as TensorType

from tests.models.published import iq4_nl_tensors, qwen35_27b
from tests.models.support import load, weights_digest
from tests.tiny_checkpoints import as_published
from tests.tiny_models import write_tiny_model
from warmslot.models.architecture import active_block_weights
from warmslot.models.assembly import assemble
from warmslot.models.families import families
from warmslot.models.loaders.hf.tensors import unused_names
from warmslot.models.loaders.tensors import StoredTensor
from warmslot.models.reading import arranged_gguf, arranged_hf, read_config

QWEN35_27B = {
    "num_hidden_layers": 64,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_attention_heads": 24,
    "linear_num_value_heads": 48,
}
QWEN3_30B = {"num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": True}


@pytest.fixture
def zeros(tmp_path):
    """Enough for any vector, and no matrix is read."""
    (tmp_path / "zeros").write_bytes(bytes(1 << 20))
    return str(tmp_path / "zeros")


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "qwen4_exp", "inkling2", "glm4_lite", "nemotron3"])
def test_published_prefixes_fused_experts_and_mtp_blocks_change_nothing(tmp_path, family):
    folder = write_tiny_model(tmp_path, family)
    plain = weights_digest(load(folder).weights)
    assert weights_digest(load(as_published(folder)).weights) == plain


@pytest.mark.parametrize(
    ("model_type", "sizes", "billions"),
    [
        ("qwen3_5", {"text_config": QWEN35_27B}, 27),
        ("qwen3_5_moe", {}, 35),
        ("qwen3_moe", QWEN3_30B, 31),
        ("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}, 21),
        ("gemma3", {"text_config": {"num_hidden_layers": 34, "hidden_size": 2560, "intermediate_size": 10240}}, 5),
    ],
)
def test_every_tensor_of_transformers_full_size_model_has_its_place(tmp_path, zeros, model_type, sizes, billions):
    settings = transformers.AutoConfig.for_model(model_type, **sizes)
    settings.save_pretrained(tmp_path)
    sees = model_type.startswith(("qwen3_5", "gemma3"))
    with torch.device("meta"):
        kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
        shapes = {name: tuple(tensor.shape) for name, tensor in kind.from_config(settings).state_dict().items()}
    _, spec = read_config(tmp_path)
    unused = unused_names(families()[spec.architecture].hf_skipped)
    stored = [StoredTensor(n, TensorType.BF16, shape, zeros, 0) for n, shape in shapes.items() if not unused.match(n)]
    weights = assemble(spec, arranged_hf(spec, stored), None)
    assert round(sum(matrix.rows * matrix.columns for matrix in weights.matrices.values()) / 1e9) == billions


def test_the_27b_model_in_iq4_nl_takes_the_size_of_its_file(zeros):
    spec = qwen35_27b()
    tensors = {name: StoredTensor(name, *entry, zeros, 0) for name, entry in iq4_nl_tensors(spec).items()}
    weights, file_bytes = assemble(spec, arranged_gguf(spec, tensors), None), sum(t.nbytes for t in tensors.values())
    assert 26.5e9 < active_block_weights(weights) + 2 * spec.vocab_size * spec.hidden_size < 27.5e9
    assert weights.nbytes == file_bytes
