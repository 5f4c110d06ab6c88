"""Builds the two kinds of tokenizer that only encoders use, from the lists that a GGUF file has."""

from collections.abc import Collection, Sequence

import tokenizers
from tokenizers import normalizers, pre_tokenizers
from tokenizers.models import Unigram, WordPiece

from warmslot.errors import StartupError
from warmslot.text.tokenizer import SPACE_MARK


def wordpiece(
    ids: dict[str, int], control: Collection[str], unknown: str, lowercase: bool, strip_accents: bool | None
) -> tokenizers.Tokenizer:
    """GGUF marks the pieces that start a word, whereas WordPiece marks those that go on with one."""

    def spelling(text: str) -> str:
        return text if text in control else text[1:] if text.startswith(SPACE_MARK) else f"##{text}"

    vocabulary = {spelling(text): token for text, token in ids.items()}
    if spelling(unknown) not in vocabulary:
        raise StartupError("the vocabulary is damaged: it has no token for unknown words")
    encoder = tokenizers.Tokenizer(WordPiece(vocabulary, unk_token=spelling(unknown), max_input_chars_per_word=100))
    encoder.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
    encoder.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return encoder


def unigram(tokens: Sequence[str], scores: Sequence[float], unknown_id: int, charsmap: bytes) -> tokenizers.Tokenizer:
    try:
        encoder = tokenizers.Tokenizer(Unigram(list(zip(tokens, scores, strict=True)), unknown_id, False))
        if charsmap:
            encoder.normalizer = normalizers.Precompiled(charsmap)
    except Exception as error:  # the library raises nothing narrower
        raise StartupError(f"the vocabulary is damaged: {error}") from error
    encoder.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    return encoder
