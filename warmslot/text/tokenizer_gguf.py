"""Builds a tokenizer from the vocabulary inside a GGUF file."""

from dataclasses import dataclass

import msgspec
import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers
from tokenizers.models import BPE

from warmslot.errors import StartupError
from warmslot.text.tokenizer import SPACE_MARK, SpecialTokens, Tokenizer, VocabType


class GgufVocabulary(msgspec.Struct):
    """The metadata keys under tokenizer.ggml."""

    model: str
    tokens: list[str]
    pre: str = "default"
    token_type: list[int] = []
    scores: list[float] = []
    merges: list[str] = []
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool = True


@dataclass(frozen=True)
class _PreTokenizer:
    """The pre-tokenizer of a family of byte-level vocabularies, which cuts text into words. GGUF stores its name."""

    patterns: tuple[str, ...]  # applied in turn
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges would make of it
    adds_bos: bool = False


_CONTRACTION = r"'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2_WORDS = rf"{_CONTRACTION}| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|{_SPACES}"


def _llama3_words(digits: int) -> str:
    return rf"(?i:{_CONTRACTION})|{_LEAD}\p{{L}}+|\p{{N}}{{1,{digits}}}|{_SYMBOLS}[\r\n]*|\s*[\r\n]+|{_SPACES}"


def _cased_words(digits: int, ending: str = "") -> str:
    words = rf"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{{1,{digits}}}|{_SYMBOLS}[\r\n/]*|\s*[\r\n]+|{_SPACES}"


_QWEN35_WORDS = (  # Qwen2's, but combining marks count as letters
    rf"(?i:{_CONTRACTION})|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|{_SPACES}"
)

_PRE_TOKENIZERS = {
    name: pre
    for names, pre in (
        (("gpt-2", "phi-2"), _PreTokenizer((_GPT2_WORDS,))),
        (("smollm",), _PreTokenizer((r"\p{N}", _GPT2_WORDS))),
        (("qwen2", "deepseek-r1-qwen", "megrez"), _PreTokenizer((_llama3_words(1),))),
        (("smaug-bpe",), _PreTokenizer((_llama3_words(3),))),
        (("llama-bpe", "llama3", "llama-v3", "falcon3"), _PreTokenizer((_llama3_words(3),), True, True)),
        (("tekken", "pixtral"), _PreTokenizer((_cased_words(1),), True, True)),
        (("qwen35",), _PreTokenizer((_QWEN35_WORDS,))),
        (("gpt-4o",), _PreTokenizer((_cased_words(3, f"(?i:{_CONTRACTION})?"),))),
    )
    for name in names
}
_IS_CONTROL: dict[int, bool] = {TokenType.CONTROL: True, TokenType.UNKNOWN: True, TokenType.USER_DEFINED: False}
"""The types of token that are matched whole, before the text is cut into words."""
_TURN_MARKERS = ("<start_of_turn>", "<end_of_turn>")
"""Gemma's control tokens, which llama.cpp's converter calls normal if tokenizer_config.json does not list them."""


def tokenizer_from_gguf(vocabulary: GgufVocabulary) -> Tokenizer:
    tokens = vocabulary.tokens
    types = vocabulary.token_type or [TokenType.NORMAL] * len(tokens)
    if len(types) != len(tokens):
        raise StartupError(f"the vocabulary has {len(tokens)} tokens and {len(types)} token types")
    types = [TokenType.CONTROL if text in _TURN_MARKERS else kind for text, kind in zip(tokens, types, strict=True)]
    unused = int(TokenType.UNUSED)
    ids = {text: token for token, text in enumerate(tokens) if types[token] != unused}
    bos_id, eos_id = vocabulary.bos_token_id, vocabulary.eos_token_id
    match vocabulary.model:
        case "gpt2":
            if not (pre := _PRE_TOKENIZERS.get(vocabulary.pre)):
                supported = ", ".join(_PRE_TOKENIZERS)
                raise StartupError(f"the pre-tokenizer {vocabulary.pre!r} is not supported (supported: {supported})")
            encoder = _byte_level(ids, vocabulary.merges, pre)
            vocab_type, adds_bos = VocabType.BYTE_LEVEL, pre.adds_bos
        case "llama":
            encoder = _sentencepiece(ids, types, vocabulary)
            vocab_type, adds_bos = VocabType.SENTENCEPIECE, True
            bos_id, eos_id = 1 if bos_id is None else bos_id, 2 if eos_id is None else eos_id
        case other:
            raise StartupError(f"the tokenizer model {other!r} is not supported (supported: gpt2, llama)")
    whole = [(text, _IS_CONTROL[kind]) for text, kind in zip(tokens, types, strict=True) if kind in _IS_CONTROL]
    encoder.add_tokens([AddedToken(text, special=is_control, normalized=False) for text, is_control in whole])
    add_bos = adds_bos if vocabulary.add_bos_token is None else vocabulary.add_bos_token
    end_ids = (vocabulary.eot_token_id, vocabulary.eom_token_id)
    special = SpecialTokens(bos_id, eos_id, add_bos, vocabulary.add_eos_token, end_ids)
    return Tokenizer(encoder, vocab_type, len(tokens), special)


def _byte_level(ids: dict[str, int], merges: list[str], pre: _PreTokenizer) -> tokenizers.Tokenizer:
    if not merges:
        raise StartupError("the vocabulary has no merges")
    pairs = [merge.partition(" ")[::2] for merge in merges]
    try:
        encoder = tokenizers.Tokenizer(BPE(ids, pairs, ignore_merges=pre.whole_words))
    except Exception as error:  # the library raises nothing narrower
        raise StartupError(f"the vocabulary is damaged: {error}") from error
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.patterns]
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    encoder.pre_tokenizer = pre_tokenizers.Sequence([*splits, spelling])
    return encoder


def _sentencepiece(ids: dict[str, int], types: list[int], vocabulary: GgufVocabulary) -> tokenizers.Tokenizer:
    """Builds SentencePiece as BPE: each cut of a token is a merge, ranked by the token's score."""
    scores = vocabulary.scores
    if len(scores) != len(vocabulary.tokens):
        raise StartupError(f"the vocabulary has {len(vocabulary.tokens)} tokens and {len(scores)} scores")
    control = {text for text, token in ids.items() if _IS_CONTROL.get(types[token])}  # no text may merge into these
    merges = [
        (text[:cut], text[cut:])
        for text in sorted(ids, key=lambda text: (-scores[ids[text]], -len(text)))
        if text not in control
        for cut in range(len(text) - 1, 0, -1)
        if text[:cut] in ids and text[cut:] in ids
    ]
    encoder = tokenizers.Tokenizer(BPE(ids, merges, byte_fallback=True))
    prefix = [normalizers.Prepend(SPACE_MARK)] if vocabulary.add_space_prefix else []
    encoder.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE_MARK)])
    return encoder
