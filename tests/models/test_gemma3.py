"""What is particular to Gemma 3: its files as they are published, its vocabulary and its chat template.

test_families.py compares it with transformers too, as it does every family.
"""

import json
from dataclasses import replace

import numpy as np
import pytest
import transformers
from gguf import TokenType

from tests.engine.rig import make_request, prompt
from tests.families import real
from tests.models.support import edit_json, load, refusal, weights_digest, with_layers
from tests.models.test_families import edit_tensors, matches
from tests.server import Server
from tests.tiny_models import VOCAB_SIZE, write_gguf, write_tiny_model
from tests.together.combinations import check, serving
from warmslot.kernels.kv_format import KvFormat
from warmslot.models.identity import stored_description
from warmslot.settings import Settings

CONTROL = ["<pad>", "<eos>", "<bos>", "<unk>", "<start_of_turn>", "<end_of_turn>"]
ADDED = ["\n", "\n\n", "▁▁", "▁▁▁▁", "</s>"]
MERGES = [("▁", "▁"), ("▁▁", "▁▁"), ("e", "r"), ("u", "s"), ("us", "er"), ("h", "e"), ("▁", "t"), ("▁t", "he")]
TEXTS = ["the user", " Is  the\n\n    user the é?\n", "<start_of_turn>user\nthe<end_of_turn>\n"]
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Where is the    user</s>?"}]


def write_vocabulary(folder):
    """Lays it out as the published ones are, and returns the keys that llama.cpp's converter makes of it.

    Runs of whitespace and HTML tags are added tokens, and the token for images lies beyond the smaller models' rows.
    """
    tokens = [*CONTROL, *ADDED, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefghijklmnopqrstuvwxyz"]
    tokens += [first + second for first, second in MERGES[2:]]
    tokens += [f"<unused{number}>" for number in range(VOCAB_SIZE - len(tokens))]
    ids = {text: token for token, text in enumerate(tokens)}
    tokenizer = transformers.GemmaTokenizer(ids, MERGES, mask_token=None, add_bos_token=True)
    tokenizer.add_tokens([transformers.AddedToken(text, normalized=False) for text in ADDED])
    tokenizer.add_special_tokens({"extra_special_tokens": [*CONTROL[-2:], "<image_soft_token>"]})
    tokenizer.chat_template = real("gemma3")
    tokenizer.save_pretrained(folder)
    kinds = dict.fromkeys(CONTROL, "CONTROL") | dict.fromkeys(ADDED, "USER_DEFINED")
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.pre": "default",
        "tokenizer.ggml.merges": None,
        "tokenizer.ggml.tokens": [text.replace("▁", " ") if text in ADDED else text for text in tokens],
        "tokenizer.ggml.token_type": [
            int(TokenType[kinds.get(text, "BYTE" if "<0x" in text else "NORMAL")]) for text in tokens
        ],
        "tokenizer.ggml.scores": [-float(token) for token in range(VOCAB_SIZE)],
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.ggml.add_space_prefix": False,
    }


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = write_tiny_model(tmp_path_factory.mktemp("gemma3"), "gemma3", tied=True, bos_token_id=2, eos_token_id=1)
    metadata = write_vocabulary(folder)
    return {"folder": folder, "gguf": write_gguf(folder, folder / "m.gguf", "f32", metadata=metadata)}


def test_the_text_part_of_a_vision_model_in_the_published_layout(tmp_path):
    """Its configuration is of transformers 4 and leaves out all defaults, and its GGUF file has no pattern."""
    rope = {"full_attention": {"rope_type": "linear", "factor": 8.0}, "sliding_attention": {"rope_type": "default"}}
    sizes = {"num_hidden_layers": 7, "query_pre_attn_scalar": 32, "final_logit_softcapping": None}
    folder = write_tiny_model(tmp_path / "text", "gemma3", tied=True, layer_types=None, rope_parameters=rope, **sizes)
    digest = weights_digest(plain := load(folder).weights)
    assert matches(plain, folder) and plain.spec.layers_with("full") == [5]
    lacking = dict.fromkeys(["gemma3.attention.sliding_window_pattern", "gemma3.rope.freq_base_swa"])
    assert matches(load(write_gguf(folder, tmp_path / "m.gguf", "f32", metadata=lacking)).weights, folder)

    def wrap(tensors):
        tensors |= {f"language_model.{name}": tensors.pop(name) for name in list(tensors)}
        for name in "vision_tower.vision_model.post_layernorm.bias", "multi_modal_projector.mm_soft_emb_norm.weight":
            tensors[name] = np.ones(4, np.float32)

    edit_tensors(folder, wrap)
    left_out = ["rope_parameters", "layer_types", "tie_word_embeddings", "hidden_activation", "rms_norm_eps"]
    edit_json(path := folder / "config.json", remove=left_out, rope_scaling=rope["full_attention"])
    outer = {"model_type": "gemma3", "vision_config": {}, "text_config": json.loads(path.read_text())}
    path.write_text(json.dumps(outer))
    assert weights_digest(load(folder).weights) == digest


def test_a_folder_says_how_scores_are_scaled_and_a_gguf_file_implies_it(tmp_path):
    folder = write_tiny_model(tmp_path / "small", "gemma3", query_pre_attn_scalar=96)
    assert matches(load(folder).weights, folder)
    large = write_tiny_model(
        tmp_path / "27b", "gemma3", num_hidden_layers=62, layer_types=None, query_pre_attn_scalar=16
    )
    specs = [load(path).weights.spec for path in (large, write_gguf(large, tmp_path / "m.gguf"))]
    assert [spec.attention[0].query_scale for spec in specs] == [2**0.5] * 2


@pytest.mark.parametrize(
    "change",
    [
        lambda spec: replace(spec, embedding_scale=1.0),
        lambda spec: replace(spec, logit_cap=0.0),
        lambda spec: spec.with_attention(query_scale=0.9),
        lambda spec: with_layers(spec, "mixer", [2], rope=spec.attention[1].rope),
        lambda spec: with_layers(spec, "mixer", [3], rope=spec.attention[0].rope),
    ],
)
def test_leaving_a_feature_out_shows_in_the_logits_and_the_digest(paths, change):
    weights = load(paths["folder"]).weights
    changed = replace(weights, spec=change(weights.spec))
    assert matches(weights, paths["folder"]) and not matches(changed, paths["folder"])
    assert weights_digest(changed) != weights_digest(weights)


def test_the_description_in_stored_digests_has_fixed_names(paths):
    whole = stored_description(load(paths["folder"]).weights.spec)["spec"]
    assert (
        " ".join(whole)
        == "architecture layers hidden_size vocab_size trained_context norm_eps embedding_scale logit_cap"
    )
    local = whole["layers"][0]
    assert " ".join(local["mixer"]) == "heads kv_heads head_size rope window keeps_window_only"
    assert (list(local["mixer"]["rope"]), local["ffn"]) == (["frequencies"], {"size": 96})


@pytest.mark.parametrize("changes", [{"attn_logit_softcapping": 50.0}, {"hidden_activation": "relu"}])
def test_refused_configurations(paths, tmp_path, changes):
    (tmp_path / "model.safetensors").touch()
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3_text"} | changes))
    assert str(changes.get("hidden_activation", *changes)) in refusal(tmp_path)


@pytest.mark.parametrize("source", ["folder", "gguf"])
def test_the_vocabulary_and_the_chat_template_work_as_in_transformers(paths, source):
    model, theirs = load(paths[source]), transformers.AutoTokenizer.from_pretrained(paths["folder"])
    assert len(theirs) == VOCAB_SIZE + 1
    for text in TEXTS:
        assert (tokens := model.tokenizer.encode(text, add_special=True)) == theirs.encode(text)
        assert model.tokenizer.decode(tokens) == f"<bos>{text}"
    assert max(model.tokenizer.encode("<image_soft_token>", add_special=False)) < VOCAB_SIZE
    assert model.tokenizer.stop_tokens == {CONTROL.index("<eos>"), CONTROL.index("<end_of_turn>")}
    expected = theirs.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert model.encode_chat(model.template.render(MESSAGES)) == expected


def test_turn_markers_that_a_gguf_file_calls_normal_are_control_tokens(paths, tmp_path):
    metadata, proper = write_vocabulary(tmp_path), load(paths["gguf"])
    metadata["tokenizer.ggml.token_type"][4:6] = [int(TokenType.NORMAL)] * 2
    model = load(write_gguf(paths["folder"], tmp_path / "m.gguf", metadata=metadata))
    assert model.tokenizer.stop_tokens == proper.tokenizer.stop_tokens
    assert model.encode_chat(text := proper.template.render(MESSAGES)) == proper.encode_chat(text)


@pytest.mark.parametrize("last", ["sliding_attention", "full_attention"])
@pytest.mark.parametrize(("kv_type", "kept"), [("f16", 270), ("q8_0", 270), ("kvarn8", 255)])
def test_cache_reuse_shifts_each_layer_by_its_own_rope(tmp_path, last, kv_type, kept):
    """Only the last layer's attention has an effect, so its keys depend on no earlier token, and a shift is right."""
    types = ["sliding_attention", "full_attention", last]
    folder = write_tiny_model(tmp_path, "gemma3", num_hidden_layers=3, layer_types=types, head_dim=64)
    edit_tensors(folder, lambda found: [found[f"model.layers.{at}.self_attn.o_proj.weight"].fill(0) for at in (0, 1)])
    head, middle, end = prompt(0, 70), prompt(1, 45), prompt(2, 200)
    cache = {"swa_full": True, "kv_format": KvFormat.of(kv_type, kv_type, 0)}
    with serving(Settings.of(model=str(folder), slots=1, device="cpu", threads=1, **cache)) as rig:
        rig.serve(make_request(head + middle + end, 1))
        outputs = [
            rig.serve(make_request([*head, *end, 7], 1, **fields))
            for fields in ({"cache_reuse": 32}, {"cache_prompt": False})
        ]
    assert [(each.cached_tokens, each.is_approximate) for each in outputs] == [(kept, True), (0, False)]
    shifted, cold = (dict(each.top) for each in outputs)
    assert cold and shifted == pytest.approx(cold, abs=5e-3 if kv_type == "f16" else 5e-2)


@pytest.mark.parametrize(
    ("keys", "values", "tail", "tier"), [("q8_0", "q4_0", 0, "disk"), ("kvarn4", "kvarn4", 64, "ram")]
)
def test_warm_equals_cold_with_quantised_kv_a_tier_and_ngram_drafts(tmp_path, keys, values, tail, tier):
    fixed = {"family": "gemma3", "kv_format": KvFormat.of(keys, values, tail), "tier": tier}
    seen = check(1, ["f16"], tmp_path, drafters=("ngram-simple",), **fixed)
    assert seen[f"hits, {tier}"] and seen["accepted"] and seen["rejected"]


def test_a_server_resumes_a_chat_from_a_checkpoint_and_stops_at_the_end_of_a_turn(paths):
    def chat(messages, **fields):
        body = {"messages": messages, "max_tokens": 30, "temperature": 0, "logprobs": True, "top_logprobs": 3}
        answer = server.json("/v1/chat/completions", body | fields)
        return answer["choices"][0], answer["usage"]

    with Server("-m", paths["gguf"], "--device", "cpu", "-t", 1, "-np", 1, "-c", 512) as server:
        first, usage = chat(MESSAGES, grammar="root ::= [0-9]{20}")  # digits have only one tokenisation
        history = [*MESSAGES, first["message"], {"role": "user", "content": "And then?"}]
        (warm, warm_usage), (cold, cold_usage) = chat(history), chat(history, cache_prompt=False)
        assert warm == cold and cold_usage["prompt_tokens_details"]["cached_tokens"] == 0
        assert warm_usage["prompt_tokens_details"]["cached_tokens"] >= usage["total_tokens"] - 1 > 48
        ended, _ = chat(MESSAGES, logit_bias={str(CONTROL.index("<end_of_turn>")): 100})
        assert (ended["finish_reason"], ended["message"]["content"]) == ("stop", "")
