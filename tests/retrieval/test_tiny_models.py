"""Encoders and rerankers of each family, from folders and GGUF files, against transformers."""

from functools import partial

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from tests.engine.rig import make_request, prompt
from tests.models.reference import TOLERANCES, error_of, reference_logits
from tests.models.support import edit_json, load, refusal
from tests.retrieval.support import CONTEXT, packed, pooled_by_engine, projected, write_encoder, write_encoder_gguf
from tests.tiny_models import write_gguf, write_tiny_model
from warmslot.kernels.cpu.runner import CpuRunner
from warmslot.kernels.reference.comparisons import comparisons
from warmslot.models.pooling_heads import with_yes_or_no

INPUTS = [[token + 3 for token in prompt(length, length)] for length in (1, 70, CONTEXT, 2, 64)]


def test_the_kernels_match_their_references():
    for _, check in comparisons(partial(CpuRunner, threads=2), "cpu", "quick", ["encoders"]):
        check()


@pytest.mark.parametrize("is_gguf", [False, True])
@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "nomic_bert", "gemma3"])
def test_embeddings(tmp_path, family, is_gguf):
    folder = write_encoder(tmp_path / "model", family)
    reference = transformers.AutoModel.from_pretrained(folder)
    with torch.no_grad():
        states = [reference(torch.tensor([tokens])).last_hidden_state[0].numpy() for tokens in INPUTS]
    path = write_encoder_gguf(folder, tmp_path / "model.gguf") if is_gguf else folder
    requests = [*(packed(INPUTS, pooling) for pooling in ("none", "mean", "cls")), packed(INPUTS[1:2], "mean")]
    each_token, means, firsts, lone = pooled_by_engine(path, *requests)
    assert error_of(each_token.reshape(-1, 64), np.concatenate(states)) < TOLERANCES["f32"]
    for found, vectors in (means, [each.mean(0) for each in states]), (firsts, [each[0] for each in states]):
        expected = np.array([projected(folder, vector) for vector in vectors])
        assert error_of(found.reshape(expected.shape), expected) < TOLERANCES["f32"]
    assert np.array_equal(means.reshape(len(INPUTS), -1)[1], lone)
    assert load(path).pooling == "mean" and load(path).weights.spec.trained_context == CONTEXT


@pytest.mark.parametrize(("family", "is_gguf"), [("bert", False), ("xlm-roberta", False), ("xlm-roberta", True)])
def test_cross_encoders(tmp_path, family, is_gguf):
    folder, second_tokens = write_encoder(tmp_path / "model", family, is_reranker=True), 30 * (family == "bert")
    reference, expected = transformers.AutoModelForSequenceClassification.from_pretrained(folder), []
    for tokens in INPUTS:
        types = torch.arange(len(tokens))[None] >= len(tokens) - second_tokens
        expected.append(reference(torch.tensor([tokens]), token_type_ids=types.long()).logits.item())
    path = write_encoder_gguf(folder, tmp_path / "model.gguf") if is_gguf else folder
    (found,) = pooled_by_engine(path, packed(INPUTS, "rank", second_tokens))
    assert load(path).pooling == "rank" and np.abs(found - expected).max() < TOLERANCES["f32"] < np.std(expected)


def test_a_cross_encoder_that_lost_its_pooler_is_refused(tmp_path):
    tensors = load_file(file := write_encoder(tmp_path, "bert", is_reranker=True) / "model.safetensors")
    save_file({name: values for name, values in tensors.items() if "pooler" not in name}, file)
    assert "lacks the pooler" in refusal(tmp_path)


def test_a_decoder_ranks_by_its_yes_and_no(tmp_path):
    folder, yes, no = write_tiny_model(tmp_path / "model", "qwen3"), 17, 40
    tokens, keys = INPUTS[1], {"qwen3.pooling_type": 4, "tokenizer.chat_template.rerank": "{query}?{document}"}
    expected = torch.tensor(reference_logits(folder, tokens)[-1, [yes, no]]).softmax(0)[0].item()

    def add_head(tensors):
        tensors["cls.output.weight"] = tensors["output.weight"][[yes, no]]

    file = write_gguf(folder, tmp_path / "model.gguf", "f32", metadata=keys, edit=add_head)
    assert (load(file).pooling, load(file).rerank_prompt) == ("rank", "{query}?{document}")
    requests = [make_request(own, 0, pooling="rank") for own in (tokens, tokens[:-1])]
    assert pooled_by_engine(file, *requests)[0] == pytest.approx(expected, abs=TOLERANCES["f32"])
    (of_file,), (of_folder,) = (
        load(file).weights.heads.classifier,
        with_yes_or_no(load(folder).weights, yes, no).heads.classifier,
    )
    assert np.array_equal(of_file.read()[0], of_folder.read()[0])


def test_nomics_own_keys_give_the_same_model(tmp_path):
    spec = load(folder := write_encoder(tmp_path, "nomic_bert")).weights.spec
    old = {
        "n_embd": 64,
        "n_head": 4,
        "n_layer": 2,
        "n_inner": 96,
        "rotary_emb_base": 1000,
        "activation_function": "swiglu",
    }
    new = "hidden_size", "num_attention_heads", "num_hidden_layers", "intermediate_size", "rope_parameters"
    edit_json(folder / "config.json", remove=new, **old)
    assert load(folder).weights.spec == spec


@pytest.mark.parametrize(
    ("family", "change", "words"),
    [
        ("bert", {"position_embedding_type": "relative_key"}, "absolute position"),
        ("bert", {"hidden_act": "relu"}, "'relu' is not supported"),
        ("nomic_bert", {"moe_every_n_layers": 2}, "moe_every_n_layers"),
    ],
)
def test_variants_that_would_give_other_numbers_are_refused(tmp_path, family, change, words):
    edit_json(write_encoder(tmp_path, family) / "config.json", **change)
    assert words in refusal(tmp_path)
