"""Gemma 4's assistants, with the configuration and the tensors that they are published with."""

import json

import torch
import transformers
from safetensors.torch import save_file

from warmslot.models.assistant import read_assistant
from warmslot.models.reading import read_config
from warmslot.models.spec import ModelWeights

# google/gemma-4-E2B-it-assistant, whose model.safetensors has 50 tensors and 77,731,328 parameters.
E2B = json.loads("""{
    "architectures": ["Gemma4AssistantForCausalLM"], "audio_token_id": 258881, "backbone_hidden_size": 1536,
    "boa_token_id": 256000, "boi_token_id": 255999, "centroid_intermediate_top_k": 32, "dtype": "bfloat16",
    "eoa_token_id": 258883, "eoi_token_id": 258882, "image_token_id": 258880, "model_type": "gemma4_assistant",
    "num_centroids": 2048, "tie_word_embeddings": true, "transformers_version": "5.7.0.dev0",
    "use_ordered_embeddings": true,
    "text_config": {
        "_name_or_path": "", "architectures": null, "attention_bias": false, "attention_dropout": 0.0,
        "attention_k_eq_v": false, "bos_token_id": 2, "chunk_size_feed_forward": 0, "dtype": "bfloat16",
        "enable_moe_block": false, "eos_token_id": 1, "final_logit_softcapping": null, "global_head_dim": 512,
        "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "hidden_size": 256, "hidden_size_per_layer_input": 0,
        "id2label": {"0": "LABEL_0", "1": "LABEL_1"}, "initializer_range": 0.02, "intermediate_size": 2048,
        "is_encoder_decoder": false, "label2id": {"LABEL_0": 0, "LABEL_1": 1},
        "layer_types": ["sliding_attention", "sliding_attention", "sliding_attention", "full_attention"],
        "max_position_embeddings": 131072, "model_type": "gemma4_text", "moe_intermediate_size": null,
        "num_attention_heads": 4, "num_experts": null, "num_global_key_value_heads": null, "num_hidden_layers": 4,
        "num_key_value_heads": 1, "num_kv_shared_layers": 4, "output_attentions": false, "output_hidden_states": false,
        "pad_token_id": 0, "problem_type": null, "return_dict": true, "rms_norm_eps": 1e-06,
        "rope_parameters": {
            "full_attention": {"partial_rotary_factor": 0.25, "rope_theta": 1000000.0, "rope_type": "proportional"},
            "sliding_attention": {"rope_theta": 10000.0, "rope_type": "default"}
        },
        "sliding_window": 512, "tie_word_embeddings": true, "top_k_experts": null, "use_bidirectional_attention": null,
        "use_cache": true, "use_double_wide_mlp": false, "vocab_size": 262144, "vocab_size_per_layer_input": 0
    }
}""")
E2B_TARGET = {
    "model_type": "gemma4_text",
    "hidden_size": 1536,
    "num_hidden_layers": 35,
    "num_key_value_heads": 1,
    "num_kv_shared_layers": 20,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
}


def test_every_tensor_of_the_smallest_has_its_place(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(E2B_TARGET))
    target = ModelWeights(read_config(tmp_path)[1], {"token_embd.weight": None}, {})
    (tmp_path / "config.json").write_text(json.dumps(E2B))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(tmp_path))
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items() if name != "lm_head.weight"}
    assert (len(shapes), model.num_parameters()) == (50, 77_731_328)
    tensors = {name: torch.zeros(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    save_file(tensors | {"masked_embedding.token_ordering": torch.arange(262144)}, tmp_path / "model.safetensors")

    own = read_assistant(tmp_path, target, "q8_0").without(target)
    (tmp_path / "model.safetensors").unlink()
    assert len(own.matrices) + len(own.vectors) == 50
    assert (own.spec.assistant.clusters, own.spec.assistant.used_clusters) == (2048, 32)
    found = [(each.kv_source, each.heads, each.kv_heads, each.head_size) for each in own.spec.attention.values()]
    assert found == [(13, 4, 1, 256)] * 3 + [(14, 4, 1, 512)]
    assert [name for name, each in own.matrices.items() if each.type != "q8_0"] == ["masked_embd_centroids.weight"]
