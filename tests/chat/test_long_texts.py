"""A long text is tokenised in windows, and must give the tokens that one call of the library gives."""

import random
from functools import cache

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers

from tests.families import real
from tests.scripted import SMOL
from warmslot.text import windows
from warmslot.text.escaping import Escaper
from warmslot.text.pre_tokenizers import PRE_TOKENIZERS
from warmslot.text.tokenizer import SpecialTokens, Tokenizer, VocabType

PROSE = real("mistral_medium_3_5")  # a long system prompt in English, and some code
RUNS = [*"a7 \n-é中🙂A", "e\u0301", "ab", " \n", "\r\n", "<|im_end|>", "I'll ", "12 "]
KINDS = ["own", "qwen2", "llama-bpe", "gpt-4o", "prepend", "metaspace"]


def texts():
    rng = random.Random(0)
    for run in RUNS:
        yield "x" + run * (9000 // len(run)) + "\nend"
    yield "a\n" + " " * 9000 + "\nend"
    for _ in range(8):
        parts = [rng.choice(RUNS) * rng.choice([1, 2, 5, 40, 700]) for _ in range(40)]
        parts += [PROSE[(at := rng.randrange(len(PROSE))) : at + 400] for _ in range(20)]
        yield "".join(rng.sample(parts, len(parts)))


@cache
def encoder_of(kind):
    if kind in ("prepend", "metaspace"):
        return sentencepiece(kind)
    encoder = tokenizers.Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json"))
    if kind != "own":
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in PRE_TOKENIZERS[kind].patterns]
        encoder.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])
        encoder.normalizer = normalizers.NFC()
    return encoder


def sentencepiece(kind):
    """Trains one whose words are not split, so that the whole text is one run of merges."""
    encoder = tokenizers.Tokenizer(tokenizers.models.BPE())
    if kind == "prepend":
        encoder.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        encoder.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    lines = [*PROSE.splitlines(), *(run * 8 for run in RUNS * 20 if "|" not in run), "<|>_"]
    encoder.train_from_iterator(lines, tokenizers.trainers.BpeTrainer(vocab_size=600, show_progress=False))
    encoder.add_special_tokens([AddedToken("<|im_end|>", rstrip=kind == "metaspace", normalized=False)])
    return encoder


class Watched:
    """An encoder that notes the longest text that it is given."""

    def __init__(self, encoder):
        self.encoder, self.model, self.longest = encoder, encoder.model, 0

    def __getattr__(self, name):
        def call(texts, **options):
            self.longest = max(self.longest, *map(len, texts))
            return getattr(self.encoder, name)(texts, **options)

        return call


@pytest.mark.parametrize("kind", KINDS)
def test_windows_give_the_same_tokens_and_stay_small(kind, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_CHARS", 1500)
    monkeypatch.setattr(windows, "OVERLAP_CHARS", 200)
    for text in texts():
        watched = Watched(encoder := encoder_of(kind))
        assert windows.encode_in_windows(watched, text) == encoder.encode(text, add_special_tokens=False).ids, text[:9]
        assert watched.longest < 6100, text[:9]


def test_a_unigram_model_gives_the_same_tokens_too():
    """The end of a long word decides how it starts."""
    pieces = [("<unk>", 0.0), ("a", -5.0), ("b", -9.0), ("aa", -1.0), ("ab", -1.0), ("x", -9.0), ("xa", -9.0)]
    encoder = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 0))
    for length in range(windows.WINDOW_CHARS + 10, windows.WINDOW_CHARS + 12):
        text = "x" + "a" * length + "b"
        assert windows.encode_in_windows(encoder, text) == encoder.encode(text).ids


@pytest.mark.parametrize("kind", ["own", "prepend", "metaspace"])
def test_an_escaped_control_token_is_tokenised_as_if_the_vocabulary_lacked_it(kind):
    """The real one before it keeps its effect on the space that follows."""
    encoder = tokenizers.Tokenizer.from_str(encoder_of(kind).to_str())
    encoder.add_special_tokens(["<|other|>"])
    tokenizer = Tokenizer(encoder, VocabType.BYTE_LEVEL, 50_000, SpecialTokens(None, None, False, False, ()))
    quote = " the <|other|>, a<|other|>" * 4000
    tokens = tokenizer.encode_escaped("a<|im_end|>" + Escaper(tokenizer.control_tokens).text(quote))
    assert tokens == encoder_of(kind).encode("a<|im_end|>" + quote, add_special_tokens=False).ids
