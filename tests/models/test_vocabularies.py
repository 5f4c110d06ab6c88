"""Each family's vocabulary gives the same tokens from GGUF and from tokenizer.json, and the right end tokens."""

import time

import msgspec
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import vocabularies
from warmslot.errors import StartupError
from warmslot.requests import Grammar
from warmslot.structured.matcher import GrammarMatcher, GrammarTokenizer
from warmslot.structured.vocabulary import Vocabulary
from warmslot.text import windows
from warmslot.text.detokenizer import IncrementalDetokenizer
from warmslot.text.pre_tokenizers import PRE_TOKENIZERS
from warmslot.text.tokenizer import SpecialTokens, Tokenizer
from warmslot.text.tokenizer_gguf import GgufVocabulary, tokenizer_from_gguf
from warmslot.text.tokenizer_json import parse_tokenizer_json

MARKUP = [*vocabularies.GEMMA4_CONTROL, *vocabularies.GEMMA4_MARKUP, *vocabularies.PHI3_CONTROL, "<s>", "</s>"]
TEXTS = st.lists(st.text(max_size=4) | st.sampled_from([" the", "   ", "\n", "\n\n\n", *MARKUP])).map("".join)


def from_keys(keys):
    return tokenizer_from_gguf(msgspec.convert(keys, GgufVocabulary))


def both(build, add_bos):
    encoder, keys = build()
    size, special = len(keys["tokens"]), SpecialTokens(keys["bos_token_id"], keys["eos_token_id"], add_bos, False, ())
    return encoder, from_keys(keys), Tokenizer(*parse_tokenizer_json(encoder.to_str(), size), size, special)


@pytest.fixture(scope="module")
def families():
    return {"gemma4": both(vocabularies.gemma4, True), "phi3": both(vocabularies.phi3, False)}


def spelled(tokenizer, tokens):
    return [tokenizer.decode([token]) for token in tokens]


@pytest.mark.parametrize("family", ["gemma4", "phi3"])
@settings(derandomize=True, deadline=None, database=None)
@given(text=TEXTS)
def test_both_sources_give_the_tokens_of_the_original(families, family, text):
    original, from_gguf, from_json = families[family]
    expected = original.encode(text, add_special_tokens=False).ids
    assert from_gguf.encode(text, add_special=False) == from_json.encode(text, add_special=False) == expected
    as_text = from_gguf.encode(text, add_special=True, parse_special=False)
    assert as_text == from_json.encode(text, add_special=True, parse_special=False)
    assert set(as_text[len(from_gguf.prefix) :]).isdisjoint(from_gguf.control_tokens.values())


@pytest.mark.parametrize("source", [1, 2])
@pytest.mark.parametrize(
    ("family", "ends"),
    [("gemma4", {"<eos>", "<turn|>", "<|tool_response>"}), ("phi3", {"<|endoftext|>", "<|end|>", "</s>"})],
)
def test_what_ends_a_reply(families, family, ends, source):
    tokenizer = families[family][source]
    assert set(spelled(tokenizer, tokenizer.stop_tokens)) == ends


@pytest.mark.parametrize("source", [1, 2])
def test_gemma4_streams_its_text_and_markup_and_hides_its_other_control_tokens(families, source):
    tokenizer, stream = families["gemma4"][source], IncrementalDetokenizer()
    tokens = tokenizer.encode("<|turn><|channel>the  é😀\n\n</s><channel|>", add_special=True)
    assert spelled(tokenizer, tokens[:6]) == ["<bos>", "<|turn>", "<|channel>", "t", "he", "  "]
    pieces = [stream.feed(tokenizer.piece(token, special=False)) for token in tokens]
    assert "".join(pieces) == "<|channel>the  é😀\n\n</s><channel|>" and "😀" in pieces


def test_gemma4_gets_bos_whatever_its_file_says():
    assert from_keys(vocabularies.gemma4()[1] | {"add_bos_token": False}).prefix == [2]


@pytest.mark.parametrize("source", [1, 2])
def test_phi3_drops_the_whitespace_after_a_role(families, source):
    tokenizer = families["phi3"][source]
    tokens = tokenizer.encode("<|user|>\nthe<|end|>\n<|assistant|>\n<|endoftext|>\n", add_special=True)
    assert spelled(tokenizer, tokens) == ["<|user|>", " the", "<|end|>", "<|assistant|>", "<|endoftext|>", " ", "\n"]


@pytest.mark.parametrize("family", ["gemma4", "phi3"])
def test_a_grammar_sees_spaces_and_bytes(families, family):
    tokenizer = families[family][1]
    matcher = GrammarMatcher(GrammarTokenizer(Vocabulary.of(tokenizer)), Grammar('start: /[ ]?/ "é the\\n"'))
    assert not matcher.accepts(tokenizer.encode("è", add_special=False))
    for token in tokenizer.encode("é the\n", add_special=False):
        matcher.take(token)
    assert matcher.is_complete


def cutting(pre, text, **keys):
    tokens, merges = vocabularies.every_stretch([text], PRE_TOKENIZERS[pre].is_byte_level)
    return from_keys({"model": "gpt2", "pre": pre, "tokens": tokens, "merges": merges} | keys)


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("dbrx", ["I", "'LL", " camelCase", " ", "123", "45", "!\n", "/x"]),
        ("refact", ["I", "'", "LL", " camelCase", " ", *"12", "!", "\n", "/", "x"]),
        ("falcon", ["f", "(`", "x", " ", "123", "45"]),
        ("deepseek-llm", ["a", " é", " (!", "\n", "中文", " ", "12345", "  "]),
        ("deepseek-coder", ["a", " é", "中", " (!", "\n", " ", *"12"]),
        ("deepseek-v3", ["a", ".b", " ", "123", "45", "中か", "!?\n"]),
        ("tekken-num3", ["a", "1", "234", "567", " ", "12", " ", "123"]),
        ("superbpe", ["of the ", "1", "234", " a b"]),
        ("sarvam-moe", ["a b", "\n\n", " c"]),
    ],
)
def test_how_a_pre_tokenizer_cuts_words(pre, words):
    tokenizer = cutting(pre, text := "".join(words))
    assert spelled(tokenizer, tokenizer.encode(text, add_special=False)) == words


def test_a_file_may_ask_for_a_space_before_the_first_word():
    tokenizer = cutting("domyn-small", " a b", **{"metaspace.prepend_scheme": "first"})
    assert spelled(tokenizer, tokenizer.encode("a b", add_special=False)) == [" a b"]


def test_no_pattern_is_slow_on_a_long_run():
    """A pattern that scans the rest of a run from each of its characters takes seconds for each of these."""
    runs = ["1" * 30000 + "a", " " * 30000 + "a", "A" * 30000 + "!", "中" * 30000 + "1", "!" * 30000, "\n " * 15000]
    for pattern in {pattern for pre in PRE_TOKENIZERS.values() for pattern in pre.patterns}:
        split, began = tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated"), time.process_time()
        for run in runs:
            split.pre_tokenize(tokenizers.PreTokenizedString(run))
        assert time.process_time() - began < 0.5, pattern


@pytest.mark.parametrize("length", range(4000, 4003))
def test_windows_cut_a_long_number_from_its_end(monkeypatch, length):
    monkeypatch.setattr(windows, "WINDOW_CHARS", 2500)
    tokenizer = cutting("tekken-num3", "0111")
    words = spelled(tokenizer, tokenizer.encode("1" * length, add_special=False))
    assert words == ["1" * (length % 3)] * bool(length % 3) + ["111"] * (length // 3)


@pytest.mark.parametrize(("pre", "cause"), [("soprano", "'soprano' is not supported"), ("", "names no pre-tokenizer")])
def test_an_unknown_pre_tokenizer_is_refused(pre, cause):
    with pytest.raises(StartupError, match=cause):
        from_keys({"model": "gpt2", "pre": pre, "tokens": ["a", "aa"], "merges": ["a a"]})
