"""Encodes text as tokens, and gives each token's exact bytes."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum

import tokenizers
from tokenizers import AddedToken, normalizers

from warmslot.errors import InvalidRequestError, StartupError
from warmslot.text.escaping import MARK, Escaper, unescaped
from warmslot.text.infill import InfillTokens
from warmslot.text.turns import TurnCache, encode_by_turns, turn_cuts
from warmslot.text.windows import encode_in_windows

SPACE_MARK = "\u2581"
"""SentencePiece's spelling of a space."""

END_TOKENS = (
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<EOT>", "<|call|>", "<|return|>"),
    *("<end_of_utterance>", "<turn|>", "<|tool_response>"),
    *("<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),  # a code model leaving the file
)
"""Added tokens that end a generation even where the model's files do not say so."""

SHOWN_TOKENS = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>')
"""Gemma 4's markup. These are control tokens, yet a plain completion shows them, so that its client can parse it."""

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class VocabType(IntEnum):
    """The ways to spell tokens, numbered as llama-server reports the kinds of vocabulary that use them."""

    SENTENCEPIECE = 1
    BYTE_LEVEL = 2
    WORDPIECE = 3
    UNIGRAM = 4


@dataclass(frozen=True)
class SpecialTokens:
    bos_id: int | None
    eos_id: int | None
    add_bos: bool
    add_eos: bool
    end_ids: Sequence[int | None]  # other tokens that end a generation
    prefix: Sequence[int] = ()  # what a post-processor puts before a text; it takes the place of `add_bos`
    suffix: Sequence[int] = ()  # what it puts after a text; it takes the place of `add_eos`
    suppressed: Sequence[int] = ()  # tokens that the model must never sample
    infill: Mapping[str, int | None] = field(default_factory=dict)  # by the names in `InfillTokens`


class Tokenizer:
    """A model's tokenizer. It never changes once built, so any number of threads may use it."""

    def __init__(self, encoder: tokenizers.Tokenizer, vocab_type: VocabType, size: int, special: SpecialTokens) -> None:
        """`size` is the model's number of logits, which may include padding beyond the encoder's tokens."""
        added = encoder.get_added_tokens_decoder()
        if (needed := max(encoder.get_vocab_size(with_added_tokens=False), max(added, default=0) + 1)) > size:
            raise StartupError(f"the tokenizer has {needed} tokens, but the model has only {size}")
        self.size = size
        self.vocab_type = int(vocab_type)
        self.bos_id, self.eos_id = (self._if_valid(token) for token in (special.bos_id, special.eos_id))
        self.prefix = list(special.prefix) or ([self.bos_id] if special.add_bos and self.bos_id is not None else [])
        self._suffix = list(special.suffix) or ([self.eos_id] if special.add_eos and self.eos_id is not None else [])
        if any(token >= size for token in (*special.prefix, *special.suffix)):
            raise StartupError(f"the tokenizer's post-processor adds a token that is not among the model's {size}")
        is_gemma = any(encoder.token_to_id(end) is not None for end in ("<end_of_turn>", "<turn|>"))
        end_texts = set(END_TOKENS) - {"</s>"} if is_gemma else END_TOKENS  # there, </s> is an HTML tag
        named_ends = [token for token, entry in added.items() if entry.content in end_texts]
        ends = map(self._if_valid, (special.eos_id, *special.end_ids, *named_ends))
        self._control = frozenset(token for token, entry in added.items() if entry.special) | frozenset(named_ends)
        self.control_tokens = {added[token].content: token for token in self._control}
        self._hidden = frozenset(token for text, token in self.control_tokens.items() if text not in SHOWN_TOKENS)
        self.suppressed = sorted({token for token in special.suppressed if 0 <= token < size})
        # In Harmony's vocabulary, <|end|> ends one message of a reply.
        goes_on = self.control_tokens.get("<|end|>") if "<|call|>" in self.control_tokens else None
        self.stop_tokens = frozenset(token for token in ends if token is not None and token != goes_on)
        self.turn_ends = self.stop_tokens.union(named_ends)
        self.pieces: Sequence[bytes] = _pieces(encoder, vocab_type, size)
        stated = {name: self._if_valid(token) for name, token in special.infill.items()}
        self.infill = InfillTokens.find(stated, encoder.token_to_id)
        self.escaper = Escaper(self.control_tokens)
        self._encoder, self._cuts = encoder, turn_cuts(added, self.turn_ends)
        self._unescaping_encoder = _unescaping(encoder, self._control)

    def encode(self, text: str, *, add_special: bool, parse_special: bool = True) -> list[int]:
        """`add_special` adds BOS and EOS if the model wants them. Without `parse_special`, control tokens are text."""
        _require_whole_characters(text)
        if parse_special:
            tokens = encode_in_windows(self._encoder, text)
        else:
            tokens = self.encode_escaped(self.escaper.text(text))
        return self.prefix + tokens + self._suffix if add_special else tokens

    def encode_pair(self, first: str, second: str) -> tuple[list[int], int]:
        """Joins two texts as an encoder was trained on them. Also returns how many tokens have the second type."""
        one, other = (
            self.encode(text, add_special=False, parse_special=False) + self._suffix for text in (first, second)
        )
        if self.vocab_type == VocabType.WORDPIECE:
            return self.prefix + one + other, len(other)
        return self.prefix + one + self._suffix + other, 0

    def encode_escaped(self, text: str, cache: TurnCache | None = None) -> list[int]:
        """Tokenises a chat's prompt, in which the control tokens that an `Escaper` has marked are text."""
        plain = unescaped(text)
        is_plain = len(plain) == len(text) or self.escaper.count(plain) == self.escaper.count(text)
        encoder, name, text = (self._encoder, b"p", plain) if is_plain else (self._unescaping_encoder, b"e", text)
        _require_whole_characters(text)
        if cache is None:
            return encode_in_windows(encoder, text)
        return encode_by_turns(encoder, name, text, self._cuts, cache)

    def piece(self, token: int, *, special: bool = True) -> bytes:
        """Returns the token's bytes, which may be part of a character. Most control tokens need `special` for any."""
        return self.pieces[token] if special or token not in self._hidden else b""

    def pieces_of(self, prompt: Iterable[int], image: bytes = b"") -> list[bytes]:
        """Returns each token's bytes, and `image` for each id that stands for a part of an image."""
        pieces, size = self.pieces, self.size
        return [pieces[token] if token < size else image for token in prompt]

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join([self.pieces[token] for token in tokens]).decode(errors="replace")

    def _if_valid(self, token: int | None) -> int | None:
        """Returns None for -1 or an id from another vocabulary, which files write for a token that they lack."""
        return token if token is not None and 0 <= token < self.size else None


def _require_whole_characters(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(f"the text has a lone surrogate at character {error.start}") from error


def _unescaping(encoder: tokenizers.Tokenizer, control: frozenset[int]) -> tokenizers.Tokenizer:
    """Builds an encoder that drops the marks once it has matched the control tokens. It shares the other's model."""
    clone = tokenizers.Tokenizer(encoder.model)
    steps = [] if encoder.normalizer is None else [encoder.normalizer]
    clone.normalizer = normalizers.Sequence([normalizers.Replace(MARK, ""), *steps])
    clone.pre_tokenizer = encoder.pre_tokenizer
    added = sorted(encoder.get_added_tokens_decoder().items())
    clone.add_tokens([_matched_first(entry) if token in control else entry for token, entry in added])
    return clone


def _matched_first(entry: AddedToken) -> AddedToken:
    """Returns a control token that is matched before the normaliser drops the marks."""
    edges = {"single_word": entry.single_word, "lstrip": entry.lstrip, "rstrip": entry.rstrip}
    return AddedToken(entry.content, **edges, normalized=False, special=True)


def _pieces(encoder: tokenizers.Tokenizer, vocab_type: VocabType, size: int) -> list[bytes]:
    others = {VocabType.BYTE_LEVEL: _byte_level_piece, VocabType.WORDPIECE: _word_piece}
    unspell = others.get(vocab_type, _sentencepiece_piece)
    spelling = encoder.model.id_to_token
    pieces = [unspell(spelling(token) or "") for token in range(size)]
    for token, entry in encoder.get_added_tokens_decoder().items():
        is_spelled = vocab_type == VocabType.SENTENCEPIECE and not entry.special  # such as a run of spaces
        pieces[token] = (entry.content.replace(SPACE_MARK, " ") if is_spelled else entry.content).encode()
    return pieces


# Byte-level BPE spells a visible Latin-1 byte as itself, and the other bytes as U+0100 onwards.
_INVISIBLE_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF_CHARACTER = [*range(0x100), *_INVISIBLE_BYTES]
_CHARACTER_OF_BYTE = {byte: character for character, byte in enumerate(_BYTE_OF_CHARACTER)}


def byte_level_spelling(piece: bytes) -> str:
    return piece.decode("latin-1").translate(_CHARACTER_OF_BYTE)


def _byte_level_piece(spelling: str) -> bytes:
    try:
        return spelling.translate(_BYTE_OF_CHARACTER).encode("latin-1")
    except UnicodeEncodeError:  # a control token that is listed among the ordinary ones
        return spelling.encode()


def _word_piece(spelling: str) -> bytes:
    return (spelling[2:] if spelling.startswith("##") else f" {spelling}").encode()


def _sentencepiece_piece(spelling: str) -> bytes:
    if match := _BYTE_TOKEN.fullmatch(spelling):
        return bytes.fromhex(match[1])
    return spelling.replace(SPACE_MARK, " ").encode()
