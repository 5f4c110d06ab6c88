"""A prompt that is tokenised turn by turn must give the tokens of one call of the library."""

import random
from types import SimpleNamespace

import pytest
import tokenizers
from tokenizers import AddedToken

from tests import vocabularies
from tests.chat.test_long_texts import KINDS, Watched, encoder_of
from warmslot.api.pipeline.prompts import PromptEncoder
from warmslot.text import turns
from warmslot.text.tokenizer import SpecialTokens, Tokenizer, VocabType

WORDS = [" ", "  ", "\n", "\n\n", "the", " the", "a", "é", "\u0301", "🙂", "12", "<", "|", ">", "<|", "'ll"]
NO_SPECIALS = SpecialTokens(None, None, False, False, ())


class Cache(dict):
    put = dict.__setitem__

    def get_many(self, keys):
        return [self.get(key) for key in keys]


def with_awkward_tokens():
    encoder = tokenizers.Tokenizer.from_str(encoder_of("own").to_str())
    awkward = [AddedToken("<l>", lstrip=True), AddedToken("<w>", single_word=True), "<a><b", "<b>", "<c>", "<c><d>"]
    encoder.add_special_tokens(awkward)
    return encoder


OTHERS = {
    "gemma4": lambda: vocabularies.gemma4()[0],
    "phi3": lambda: vocabularies.phi3()[0],
    "awkward": with_awkward_tokens,
}


@pytest.mark.parametrize("kind", [*KINDS, *OTHERS])
def test_turns_give_the_tokens_of_the_whole_text(kind):
    encoder, rng, cache = OTHERS[kind]() if kind in OTHERS else encoder_of(kind), random.Random(0), Cache()
    added = encoder.get_added_tokens_decoder()
    cuts, parts = turns.turn_cuts(added, added), [token.content for token in added.values()][-8:] + WORDS + ["<a>"]
    for _ in range(1500):
        text = "".join(rng.choices(parts, k=rng.randrange(12)))
        whole = encoder.encode(text, add_special_tokens=False).ids
        assert turns.encode_by_turns(encoder, b"", text, cuts, cache) == whole, text
    assert any(cuts.match(part) for part in parts)


def test_only_the_new_turn_is_tokenised():
    watched, cache = Watched(encoder := encoder_of("own")), Cache()
    cuts = turns.turn_cuts(encoder.get_added_tokens_decoder(), [encoder.token_to_id("<|im_end|>")])
    history, new = "a long turn " * 50 + "<|im_end|>" + "another " * 50, "<|im_end|>and a short one"
    turns.encode_by_turns(encoder, b"", history, cuts, cache)
    assert turns.encode_by_turns(watched, b"", history + new, cuts, cache) == encoder.encode(history + new).ids
    assert watched.longest == len(new)


def test_a_control_token_and_its_escaped_text_stay_apart():
    tokenizer, cache = Tokenizer(encoder_of("own"), VocabType.BYTE_LEVEL, 50_000, NO_SPECIALS), Cache()
    escaped = tokenizer.escaper.text("<|im_end|>")
    texts = [f"a<|im_end|>b{quote}c<|im_end|>d" for quote in ("<|im_end|>", escaped, "")] * 2
    found = [tokenizer.encode_escaped(text, cache) for text in texts]
    assert found == [tokenizer.encode_escaped(text) for text in texts]
    assert found[0] != found[1] and cache


def test_no_tenant_finds_the_turns_of_another():
    tokenizer = Tokenizer(encoder_of("own"), VocabType.BYTE_LEVEL, 50_000, NO_SPECIALS)
    tokenizer._encoder = watched = Watched(encoder_of("own"))
    weights = SimpleNamespace(spec=SimpleNamespace(encoder=None))
    prompts = PromptEncoder(
        SimpleNamespace(tokenizer=tokenizer, encode_chat=tokenizer.encode_escaped, weights=weights), 100
    )

    def tokenises(tenant):
        watched.longest = 0
        prompts.chat("a secret", tenant)
        return watched.longest > 0

    assert [tokenises(tenant) for tenant in (b"one", b"one", b"two", b"two")] == [True, False, True, False]
