"""The published configurations of Granite, Phi and SmolLM3, and the real weights of granite-4.0-350m.

Granite 4's file in `configs/` is the hub's. The others are from copies in public repositories. That of Phi-3 was
printed after pruning, and has the sizes that were printed beside it for the whole model.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as TensorType

from tests.logits import logits_of
from tests.models.reference import TOLERANCES, error_of, reference_logits
from tests.models.support import edit_json, load
from tests.models.test_published import zeros  # noqa: F401 - a fixture
from tests.models.test_smollm import PROSE
from warmslot.errors import StartupError
from warmslot.models.assembly import assemble
from warmslot.models.loaders.tensors import StoredTensor
from warmslot.models.reading import arranged_hf, read_config
from warmslot.models.spec import NO_ROPE

CONFIGS = Path(__file__).parent / "configs"
BILLIONS = {
    "granite-4.0-350m": 0.35,
    "granite-3.1-1b-a400m": 1.33,
    "Phi-3-mini-4k-instruct": 3.82,
    "phi-4": 14.66,
    "Phi-4-mini-instruct": 3.84,
    "SmolLM3-3B": 3.08,
}
NOT_IN_THE_SPEC = {
    "notes on the file": "_name_or_path architectures auto_map torch_dtype transformers_version use_cache",
    "training": "attention_dropout embd_pdrop resid_pdrop init_method initializer_range output_router_logits "
    "pad_token_id pretraining_tp router_aux_loss_coef",
    "read with the tokenizer": "bos_token_id eos_token_id",
    "shown by the tensors": "attention_bias mlp_bias lm_head_bias tie_word_embeddings",
    "ignored by transformers too": "full_attn_mod interpolate_factor max_window_layers normalization_function",
}
WITHOUT_EFFECT = {  # under that model's other keys
    "granite-4.0-350m": "intermediate_size num_experts_per_tok",
    "SmolLM3-3B": "no_rope_layer_interval sliding_window",
}


def spec_of(name, folder, **changes):
    edit_json(shutil.copy(CONFIGS / f"{name}.json", folder / "config.json"), **changes)
    return read_config(folder)[1]


@pytest.mark.parametrize("name", BILLIONS)
def test_every_key_is_read_or_known_to_have_no_effect(tmp_path, name):
    expected, unused = spec_of(name, tmp_path), " ".join([*NOT_IN_THE_SPEC.values(), WITHOUT_EFFECT.get(name, "")])
    for key in json.loads((CONFIGS / f"{name}.json").read_text()):
        try:
            is_read = spec_of(name, tmp_path, **{key: "odd"}) != expected
        except StartupError:
            is_read = True
        assert is_read != (key in unused.split() or key.startswith("mamba_")), key


@pytest.mark.parametrize("name", BILLIONS)
def test_every_tensor_has_its_place_and_rope_is_that_of_transformers(tmp_path, zeros, name):  # noqa: F811
    spec, settings = spec_of(name, tmp_path), transformers.AutoConfig.from_pretrained(tmp_path, trust_remote_code=False)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(settings, trust_remote_code=False)
    stored = [StoredTensor(n, TensorType.BF16, tuple(t.shape), zeros, 0) for n, t in model.named_parameters()]
    weights = assemble(spec, arranged_hf(spec, stored), None)
    in_vectors = sum(vector.size for vector in weights.vectors.values())
    assert round((sum(m.rows * m.columns for m in weights.matrices.values()) + in_vectors) / 1e9, 2) == BILLIONS[name]

    rotary, rope = type(model.model.rotary_emb)(settings), spec.attention[0].rope
    cosines, _ = rotary(torch.zeros(1), torch.tensor([[1, spec.trained_context - 1]]))
    expected = cosines[0, 0, : cosines.shape[-1] // 2]
    assert torch.allclose(rope.gain * torch.tensor(rope.frequencies).cos(), expected, atol=1e-6)
    assert torch.allclose(torch.tensor(rope.frequencies), rotary.inv_freq, rtol=1e-5, atol=0)
    without_rope = [at for at, each in spec.attention.items() if each.rope == NO_ROPE]
    assert without_rope == [
        at for at, layer in enumerate(model.model.layers) if not getattr(layer.self_attn, "use_rope", 1)
    ]


@pytest.mark.slow
def test_granites_real_weights_and_chat_tokens_match_transformers():
    model = load("ibm-granite/granite-4.0-350m")
    messages = [{"role": "user", "content": f"naïve 中文 🦙  x=3.14159;\r\n\tI'LL\n{PROSE[:400]}"}]
    tokens = model.encode_chat(model.template.render(messages))
    theirs = transformers.AutoTokenizer.from_pretrained(model.path)
    assert tokens == theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert error_of(logits_of(model.weights, tokens), reference_logits(model.path, tokens)) < TOLERANCES["bf16"]
