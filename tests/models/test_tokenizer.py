from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
from gguf import TokenType
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.models.support import edit_json, load
from tests.tiny_models import write_gguf, write_tiny_model
from warmslot.errors import InvalidRequestError
from warmslot.text.tokenizer import SpecialTokens, Tokenizer
from warmslot.text.tokenizer_gguf import GgufVocabulary, tokenizer_from_gguf
from warmslot.text.tokenizer_json import parse_tokenizer_json

TEXTS = st.lists(st.text(max_size=6) | st.sampled_from([" the", "  ", "\r\n", "123", "'s", "<|im_end|>"])).map("".join)


@pytest.fixture(scope="module")
def from_json(original):
    return load(original).tokenizer


@pytest.fixture(scope="module")
def from_gguf(original, tmp_path_factory):
    return load(write_gguf(original, tmp_path_factory.mktemp("gguf") / "m.gguf")).tokenizer


@settings(derandomize=True, deadline=None, database=None)
@given(text=TEXTS, parse_special=st.booleans())
def test_both_sources_agree_and_pieces_add_up_to_the_text(from_json, from_gguf, text, parse_special):
    tokens = from_json.encode(text, add_special=True, parse_special=parse_special)
    assert from_gguf.encode(text, add_special=True, parse_special=parse_special) == tokens
    assert b"".join(map(from_gguf.piece, tokens)) == text.encode()
    assert from_json.decode(tokens) == text


def test_every_byte_has_its_piece(from_json):
    assert {from_json.piece(token) for token in range(from_json.size)} >= {bytes([byte]) for byte in range(256)}


def test_threads_with_different_settings_do_not_disturb_each_other(from_json):
    def encode(parse_special):
        return from_json.encode("hello<|im_end|>" * 300, add_special=False, parse_special=parse_special)

    alone = {switch: encode(switch) for switch in (False, True)}
    assert 2 in alone[True] and 2 not in alone[False]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(encode, [False, True] * 100)) == [alone[False], alone[True]] * 100


def test_a_lone_surrogate_is_the_requests_fault(from_json):
    with pytest.raises(InvalidRequestError, match="lone surrogate at character 2"):
        from_json.encode("ab\ud83d", add_special=False)


def test_added_tokens_and_padding(tmp_path):
    folder = write_tiny_model(tmp_path, vocab_size=352)
    encoder = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    encoder.add_tokens(["<think>é", "<|fim_pad|>"])
    encoder.enable_truncation(2)
    encoder.enable_padding(length=50)
    encoder.save(str(folder / "tokenizer.json"))
    edit_json(folder / "generation_config.json", eos_token_id=[2, 77])
    tokenizer = load(folder).tokenizer

    assert tokenizer.encode("<think>é<|fim_pad|><|im_start|>", add_special=True) == [320, 321, 1]
    literal = tokenizer.encode("<think>é<|fim_pad|>", add_special=True, parse_special=False)
    assert literal[0] == 320 and 321 not in literal
    assert [tokenizer.piece(token, special=False) for token in (1, 320, 321)] == [b"", "<think>é".encode(), b""]
    assert (tokenizer.size, tokenizer.piece(351)) == (352, b"")
    assert tokenizer.stop_tokens == {0, 2, 77, 321}


@pytest.mark.parametrize("source", ["post-processor", "tokenizer_config.json", "gguf"])
def test_a_model_that_wants_bos_gets_exactly_one(folder, tmp_path, source):
    assert load(folder).encode_chat("<|im_end|>") == [2]
    if source == "post-processor":
        encoder = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        encoder.post_processor = tokenizers.processors.TemplateProcessing("B $A", special_tokens=[("B", 1)])
        encoder.save(str(folder / "tokenizer.json"))
    elif source == "gguf":
        folder = write_gguf(folder, tmp_path / "m.gguf", metadata={"tokenizer.ggml.pre": "llama-bpe"})
    else:
        edit_json(folder / source, add_bos_token=True, bos_token={"content": "<|im_start|>", "lstrip": False})
    model = load(folder)
    assert model.tokenizer.encode("<|im_end|>", add_special=True) == [1, 2]
    assert model.tokenizer.encode("<|im_end|>", add_special=False) == [2]
    assert model.encode_chat("<|im_end|>") == model.encode_chat("<|im_start|><|im_end|>") == [1, 2]


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", ["I", "'", "LL", " camelCase", " 12345", "!", "\n", "/", "x"]),
        ("smollm", ["I", "'", "LL", " camelCase", " ", *"12345", "!", "\n", "/", "x"]),
        ("qwen2", ["I", "'LL", " camelCase", " ", *"12345", "!\n", "/x"]),
        ("llama-bpe", ["I", "'LL", " camelCase", " ", "123", "45", "!\n", "/x"]),
        ("tekken", ["I", "'LL", " camel", "Case", " ", *"12345", "!\n/", "x"]),
        ("gpt-4o", ["I'LL", " camel", "Case", " ", "123", "45", "!\n/", "x"]),
        ("qwen2", ["e", "\u0301s", "!\u0301"]),
        ("qwen35", ["e\u0301s", "!\u0301", " I", "'LL", " camelCase", " ", *"12", "!\n", "/x"]),
    ],
)
def test_how_each_family_cuts_words(pre, words):
    """Every stretch of the text is a token here, so merging stops only at the edges of words."""
    text = "".join(words)
    [(spelled, _)] = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)
    stretches = sorted({spelled[start:end] for end in range(len(spelled) + 1) for start in range(end)})
    merges = [f"{token[:cut]} {token[cut:]}" for token in stretches for cut in range(1, len(token))]
    tokenizer = tokenizer_from_gguf(GgufVocabulary("gpt2", stretches, pre=pre, merges=merges))
    assert [tokenizer.decode([token]) for token in tokenizer.encode(text, add_special=False)] == words


def test_harmony_ends_a_reply_at_return_or_call_but_not_at_the_end_of_a_message():
    control = [f"<|{name}|>" for name in ("start", "channel", "message", "constrain", "end", "call", "return")]
    types = [TokenType.CONTROL] * len(control) + [TokenType.NORMAL] * 2
    keys = {"pre": "gpt-4o", "token_type": types, "merges": ["a a"], "eos_token_id": 6, "eot_token_id": 4}
    tokenizer = tokenizer_from_gguf(GgufVocabulary("gpt2", [*control, "a", "aa"], **keys))
    assert tokenizer.encode("".join(control) + "aa", add_special=True) == [*range(7), 8]
    assert (tokenizer.stop_tokens, tokenizer.control_tokens.keys()) == ({5, 6}, set(control))


SCORES = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "ab": -2.0, "bc": -1.0, "▁a": -3.0}
SENTENCEPIECE_TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *SCORES]


def sentencepiece_from_gguf():
    types = [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, *[TokenType.BYTE] * 256, *[TokenType.NORMAL] * len(SCORES)]
    scores = [SCORES.get(token, 0.0) for token in SENTENCEPIECE_TOKENS]
    return tokenizer_from_gguf(GgufVocabulary("llama", SENTENCEPIECE_TOKENS, token_type=types, scores=scores))


def sentencepiece_from_json():
    ids = {text: token for token, text in enumerate(SENTENCEPIECE_TOKENS)}
    encoder = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [("b", "c"), ("a", "b"), ("▁", "a")], byte_fallback=True))
    encoder.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(split=False)
    encoder.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback(), tokenizers.decoders.Fuse()])
    encoder.add_special_tokens(SENTENCEPIECE_TOKENS[:3])
    return Tokenizer(*parse_tokenizer_json(encoder.to_str(), len(ids)), len(ids), SpecialTokens(1, 2, True, False, ()))


@pytest.mark.parametrize("build", [sentencepiece_from_gguf, sentencepiece_from_json])
def test_sentencepiece_merges_by_score_and_falls_back_on_bytes(build):
    tokenizer = build()
    pieces = [tokenizer.piece(token) for token in tokenizer.encode("abc é</s>ab", add_special=True)]
    assert pieces == [b"<s>", b" a", b"bc", b" ", b"\xc3", b"\xa9", b"</s>", b" ", b"ab"]
    assert (tokenizer.vocab_type, tokenizer.stop_tokens) == (1, {2})
