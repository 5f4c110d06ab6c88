"""Builds a tokenizer from the vocabulary inside a GGUF file."""

import msgspec
import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, normalizers
from tokenizers.models import BPE

from warmslot.errors import StartupError
from warmslot.text.pre_tokenizers import PrependScheme, PreTokenizer, pre_tokenizer_named
from warmslot.text.tokenizer import END_TOKENS, SHOWN_TOKENS, SPACE_MARK, SpecialTokens, Tokenizer, VocabType
from warmslot.text.tokenizer_words import unigram, wordpiece


class GgufVocabulary(msgspec.Struct):
    """The metadata keys under tokenizer.ggml."""

    model: str
    tokens: list[str]
    pre: str = ""
    token_type: list[int] = []
    scores: list[float] = []
    merges: list[str] = []
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eos_token_ids: list[int] = []  # Ollama writes this
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool | None = None  # of SentencePiece
    prepend_scheme: PrependScheme = msgspec.field(default="never", name="metaspace.prepend_scheme")  # of BPE
    suppress_tokens: list[int] = []
    unknown_token_id: int | None = None
    fim_pre_token_id: int | None = None
    fim_suf_token_id: int | None = None
    fim_mid_token_id: int | None = None
    fim_rep_token_id: int | None = None
    fim_sep_token_id: int | None = None
    cls_token_id: int | None = None
    separator_id: int | None = msgspec.field(default=None, name="seperator_token_id")
    lowercase: bool = msgspec.field(default=True, name="normalizer.lowercase")
    strip_accents: bool | None = msgspec.field(default=None, name="normalizer.strip_accents")
    precompiled_charsmap: list[int] = []

    def __post_init__(self) -> None:
        """Resets the keys that the tokenizer model does not use, so that equal tokenizers have equal keys."""
        if self.model == "gemma4":
            self.pre, self.add_bos_token = "gemma4", True  # it needs BOS, although its first files said otherwise
        if self.model == "llama":
            self.pre, self.prepend_scheme = "", "never"
            if self.add_space_prefix is None:  # Gemma adds none, which Google's own files do not say
                self.add_space_prefix = "<start_of_turn>" not in self.tokens
        else:
            self.add_space_prefix = True


_AROUND_IMAGES = ("<start_of_image>", "<end_of_image>", "<|image>", "<image|>")
_IS_CONTROL: dict[int, bool] = {TokenType.CONTROL: True, TokenType.UNKNOWN: True, TokenType.USER_DEFINED: False}
"""The types of token that are matched whole, before the text is cut into words."""
_ALWAYS_CONTROL = {"<start_of_turn>", "<|turn>", *_AROUND_IMAGES, *END_TOKENS, *SHOWN_TOKENS} - {"</s>"}
"""Control tokens that llama.cpp's converter may give another type, as it does if tokenizer_config.json omits them."""
_OF_PHI3 = {"<|end|>", "<|placeholder1|>"}  # only its vocabulary has both
_KEEPING_SPACE = ("<unk>", "<s>", "<|endoftext|>")
"""Phi-3's other added tokens swallow the whitespace that follows them, which GGUF does not record."""


def tokenizer_from_gguf(vocabulary: GgufVocabulary) -> Tokenizer:
    tokens = vocabulary.tokens
    types = vocabulary.token_type or [TokenType.NORMAL] * len(tokens)
    if len(types) != len(tokens):
        raise StartupError(f"the vocabulary has {len(tokens)} tokens and {len(types)} token types")
    types = [TokenType.CONTROL if text in _ALWAYS_CONTROL else kind for text, kind in zip(tokens, types, strict=True)]
    unused = int(TokenType.UNUSED)
    ids = {text: token for token, text in enumerate(tokens) if types[token] != unused}
    bos_id, eos_id = vocabulary.bos_token_id, vocabulary.eos_token_id
    match vocabulary.model:
        case "gpt2" | "gemma4":
            pre = pre_tokenizer_named(vocabulary.pre)
            encoder, adds_bos = _bpe(ids, vocabulary, pre), pre.adds_bos
            vocab_type = VocabType.BYTE_LEVEL if pre.is_byte_level else VocabType.SENTENCEPIECE
        case "llama":
            encoder = _sentencepiece(ids, types, vocabulary)
            vocab_type, adds_bos = VocabType.SENTENCEPIECE, True
            bos_id, eos_id = 1 if bos_id is None else bos_id, 2 if eos_id is None else eos_id
        case "bert":
            control = {text for text, token in ids.items() if types[token] in _IS_CONTROL}
            unknown = next((text for text, token in ids.items() if token == vocabulary.unknown_token_id), "[UNK]")
            encoder = wordpiece(ids, control, unknown, vocabulary.lowercase, vocabulary.strip_accents)
            encoder.add_tokens(_added_tokens(tokens, types))
            first = _first_given(vocabulary.cls_token_id, ids.get("[CLS]"), bos_id)
            last = _first_given(vocabulary.separator_id, ids.get("[SEP]"), eos_id)
            return Tokenizer(encoder, VocabType.WORDPIECE, len(tokens), SpecialTokens(first, last, True, True, ()))
        case "t5":
            charsmap = bytes(byte & 0xFF for byte in vocabulary.precompiled_charsmap)
            encoder = unigram(tokens, vocabulary.scores, ids.get("<unk>", vocabulary.unknown_token_id or 0), charsmap)
            vocab_type, adds_bos = VocabType.UNIGRAM, False
        case other:
            supported = "gpt2, llama, gemma4, bert, t5"
            raise StartupError(f"the tokenizer model {other!r} is not supported (supported: {supported})")
    encoder.add_tokens(_added_tokens(tokens, types))
    add_bos = adds_bos if vocabulary.add_bos_token is None else vocabulary.add_bos_token
    end_ids = (vocabulary.eot_token_id, vocabulary.eom_token_id, *vocabulary.eos_token_ids)
    infill = {
        "prefix": vocabulary.fim_pre_token_id,
        "suffix": vocabulary.fim_suf_token_id,
        "middle": vocabulary.fim_mid_token_id,
        "repository": vocabulary.fim_rep_token_id,
        "file": vocabulary.fim_sep_token_id,
    }
    special = SpecialTokens(
        bos_id, eos_id, add_bos, vocabulary.add_eos_token, end_ids, suppressed=vocabulary.suppress_tokens, infill=infill
    )
    return Tokenizer(encoder, vocab_type, len(tokens), special)


def _first_given(*ids: int | None) -> int | None:
    return next((token for token in ids if token is not None), None)


def _added_tokens(tokens: list[str], types: list[int]) -> list[AddedToken]:
    whole = {text: _IS_CONTROL[kind] for text, kind in zip(tokens, types, strict=True) if kind in _IS_CONTROL}
    strips = whole.keys() >= _OF_PHI3
    return [
        AddedToken(text, special=is_control, normalized=False, rstrip=strips and text not in _KEEPING_SPACE)
        for text, is_control in whole.items()
    ]


def _bpe(ids: dict[str, int], vocabulary: GgufVocabulary, pre: PreTokenizer) -> tokenizers.Tokenizer:
    if not vocabulary.merges:
        raise StartupError("the vocabulary has no merges")
    pairs = [merge.partition(" ")[::2] for merge in vocabulary.merges]
    try:
        model = BPE(ids, pairs, byte_fallback=not pre.is_byte_level)
    except Exception as error:  # the library raises nothing narrower
        raise StartupError(f"the vocabulary is damaged: {error}") from error
    encoder = tokenizers.Tokenizer(model)
    pre.install(encoder, vocabulary.prepend_scheme)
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
