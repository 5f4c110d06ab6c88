"""A folder with tekken.json in place of tokenizer.json gives the tokens that transformers makes of that file."""

import base64
import json

import pytest
from transformers.integrations.mistral.tokenizer import MistralConverter

from tests.models.support import edit_json, load, refusal
from tests.models.test_location import REPO, files_of, hub  # noqa: F401 - a fixture
from warmslot.text.pre_tokenizers import PRE_TOKENIZERS

# ruff: noqa: F811

CONTROL = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
WORDS = ["he", " t", " the", "é", "ca", "fé", "café", "\n\n", "whole", " too many"]


def with_tekken(folder, **more):
    pieces = [*(bytes([byte]) for byte in range(256)), *map(str.encode, WORDS)]
    config = {"pattern": PRE_TOKENIZERS["tekken"].patterns[0], "version": "v11"}
    config |= {"default_num_special_tokens": 24, "default_vocab_size": 24 + len(pieces) - 1}
    vocab = [{"rank": rank, "token_bytes": base64.b64encode(piece).decode()} for rank, piece in enumerate(pieces)]
    (folder / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab} | more))
    for name in "tokenizer.json", "tokenizer_config.json":
        (folder / name).unlink()
    return folder


def test_it_gives_the_tokens_of_transformers(folder):
    listed = [{"rank": rank, "token_str": text} for rank, text in enumerate(CONTROL)]
    tokenizer = load(with_tekken(folder, special_tokens=listed)).tokenizer
    theirs = MistralConverter(str(folder / "tekken.json")).converted()
    text = "[INST]whole cafés then 12\n\n😀 too many<SPECIAL_9>[/INST]</s>"
    assert tokenizer.encode(text, add_special=True) == [1, *theirs.encode(text).ids]
    assert (tokenizer.decode(theirs.encode(text).ids), tokenizer.stop_tokens) == (text, {2})


def test_an_older_file_gets_its_control_tokens_and_mistrals_template(folder):
    model = load(with_tekken(folder))
    messages = [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]
    tokens = model.encode_chat(model.template.render(messages))
    assert tokens == [1, 17, 24 + ord("a"), 18, 3, 24 + ord("b"), 4]


def test_a_damaged_file_is_refused(folder):
    edit_json(with_tekken(folder) / "tekken.json", vocab=[])
    assert "tekken.json: its sizes" in refusal(folder)


@pytest.mark.parametrize("has_json", [False, True])
def test_it_is_downloaded_only_where_it_is_needed(original, folder, hub, has_json):
    hub.repos[REPO] = files_of(with_tekken(folder)) | (files_of(original) if has_json else {})
    model = load(REPO)
    assert ("[INST]" in model.tokenizer.control_tokens) != has_json
    assert any("tekken" in str(request) for request in hub.requests) != has_json
