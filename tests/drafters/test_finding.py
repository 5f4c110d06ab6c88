"""Which drafters are taken, and what is said of the others."""

import json
import pickle
import shutil

import pytest

from tests.drafters.support import LIMITS, Sequence, drafted, generate, running, undrafted
from tests.engine.rig import prompt
from tests.tiny_models import write_gguf, write_tiny_model
from warmslot.loading.cache_setup import cache_settings
from warmslot.loading.model import open_model


def complaint(settings, caplog):
    caplog.clear()
    assert open_model(settings).weights.drafter is None
    [message] = caplog.messages
    return message.removeprefix("going on without the drafter: ")


def test_a_head_that_is_missing_or_damaged_is_a_warning(folder_of, tmp_path, caplog):
    assert " models, and this is a llama model" in complaint(drafted(folder_of("llama")), caplog)
    bare = write_tiny_model(tmp_path / "bare", "qwen3_5")
    for path in (bare, write_gguf(bare, tmp_path / "bare.gguf")):
        assert complaint(drafted(path), caplog) == f"cannot draft with an MTP head: {path.name} holds none"
    cut = write_gguf(folder_of("qwen3_5"), tmp_path / "cut.gguf", edit=lambda t: t.pop("blk.4.nextn.hnorm.weight"))
    assert "nextn.hnorm.weight is missing" in complaint(drafted(cut), caplog)


def test_so_is_a_model_that_is_missing_or_does_not_suit(folder_of, tmp_path, caplog):
    target = folder_of("llama")
    assert "no such file or folder" in complaint(drafted(target, tmp_path / "small.gguf"), caplog)
    assert "head size that 32 divides, not 16" in complaint(drafted(target, target, "q4_0"), caplog)
    larger = folder_of("llama", vocab_size=400)
    assert complaint(drafted(target, larger), caplog).endswith("has 400 tokens, and the model's has 320")

    other = shutil.copytree(target, tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids |= dict(zip("abcdef", [ids[letter] for letter in "fedcba"], strict=True))
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    expected = f"differs from the model's in 6 tokens: token {ids['f']} is 'f' instead of 'a'"
    assert complaint(drafted(target, other), caplog).endswith(expected)


@pytest.mark.parametrize("sizes", [(320, 322), (322, 320)])
def test_vocabularies_may_differ_in_their_padding(folder_of, sizes):
    settings, tokens = drafted(*(folder_of("llama", vocab_size=size) for size in sizes)), [*prompt(0), sizes[0] - 1]
    weights = pickle.loads(pickle.dumps(open_model(settings).weights))
    assert weights.drafter.spec.vocab_size == weights.drafter.matrices["token_embd.weight"].read().shape[0] == sizes[0]
    with running(settings, weights) as runner, running(undrafted(settings)) as plain:
        assert generate(runner, sequence := Sequence(tokens, [0]), 12, 3)
        generate(plain, alone := Sequence(tokens, [0]), 12)
    assert sequence.answers == alone.answers


def test_a_head_shares_the_embeddings_and_the_output_matrix(folder_of):
    settings = drafted(folder_of("qwen3_5"))
    weights = pickle.loads(pickle.dumps(open_model(settings).weights))
    own = weights.drafter.without(weights).matrices
    assert weights.drafter.matrices.keys() - own.keys() == {"token_embd.weight", "output.weight"}
    with running(settings, weights) as runner:
        output = (weights.matrices["output.weight"],)
        assert runner.drafter._packed[output] is runner._target._packed[output]


def test_a_drafter_changes_the_names_of_stored_pages_but_not_the_weights_of_a_slot_file(folder_of, tmp_path):
    def identity(settings):
        weights, settings = open_model(settings).weights, settings.updated(slot_save_path=str(tmp_path))
        with running(settings, weights) as runner:
            return cache_settings(weights, runner, LIMITS, settings).identity

    target = folder_of("qwen3_5")
    variants = [undrafted(drafted(target)), drafted(target), drafted(target, draft_kv="q4_0")]
    variants += [drafted(target, folder_of("llama")), drafted(target, folder_of("qwen3"))]
    identities = list(map(identity, variants))
    assert len({each.numerics for each in identities}) == len(variants)
    assert len({each.weights for each in identities}) == 1
