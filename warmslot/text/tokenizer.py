"""Text to tokens, and tokens to their exact bytes."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum

import tokenizers

from warmslot.errors import InvalidRequestError, StartupError

SPACE_MARK = "\u2581"
"""SentencePiece's spelling of a space."""

_END_TOKENS = (
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<EOT>", "<|call|>", "<|return|>"),
    "<end_of_utterance>",
    *("<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),  # a code model leaving the file
)
"""Added tokens that end a generation even where the model's files do not say so."""

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class VocabType(IntEnum):
    """llama-server's numbers."""

    SENTENCEPIECE = 1
    BYTE_LEVEL = 2


@dataclass(frozen=True)
class SpecialTokens:
    bos_id: int | None
    eos_id: int | None
    add_bos: bool
    add_eos: bool
    end_ids: Sequence[int | None]  # other tokens that end a generation


class Tokenizer:
    """Never changes once built, so any number of threads may use it."""

    def __init__(self, encoder: tokenizers.Tokenizer, vocab_type: VocabType, size: int, special: SpecialTokens) -> None:
        """`size` is the model's number of logits, which may include padding beyond the encoder's tokens."""
        added = encoder.get_added_tokens_decoder()
        if (needed := max(encoder.get_vocab_size(with_added_tokens=False), max(added, default=0) + 1)) > size:
            raise StartupError(f"the tokenizer has {needed} tokens, but the model has only {size}")
        self.size = size
        self.vocab_type = int(vocab_type)
        self.bos_id, self.eos_id = (self._if_valid(token) for token in (special.bos_id, special.eos_id))
        self.prefix = [self.bos_id] if special.add_bos and self.bos_id is not None else []
        self._suffix = [self.eos_id] if special.add_eos and self.eos_id is not None else []
        named_ends = [token for token, entry in added.items() if entry.content in _END_TOKENS]
        ends = map(self._if_valid, (special.eos_id, *special.end_ids, *named_ends))
        self._control = frozenset(token for token, entry in added.items() if entry.special) | frozenset(named_ends)
        self.control_tokens = {added[token].content: token for token in self._control}
        # In Harmony's vocabulary, <|end|> ends one message of a reply.
        goes_on = self.control_tokens.get("<|end|>") if "<|call|>" in self.control_tokens else None
        self.stop_tokens = frozenset(token for token in ends if token is not None and token != goes_on)
        self.turn_ends = self.stop_tokens.union(named_ends)
        self.pieces: Sequence[bytes] = _pieces(encoder, vocab_type, size)
        self._parsing_encoder = encoder
        self._literal_encoder = _without_special_parsing(encoder)

    def encode(self, text: str, *, add_special: bool, parse_special: bool = True) -> list[int]:
        """`add_special` adds BOS and EOS if the model wants them. Without `parse_special`, control tokens are text."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError(f"the text has a lone surrogate at character {error.start}") from error
        encoder = self._parsing_encoder if parse_special else self._literal_encoder
        # The batch call releases the GIL and computes no offsets.
        tokens = encoder.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return self.prefix + tokens + self._suffix if add_special else tokens

    def piece(self, token: int, *, special: bool = True) -> bytes:
        """The token's bytes, which may be part of a character. A control token has none unless `special`."""
        return self.pieces[token] if special or token not in self._control else b""

    def pieces_of(self, prompt: Iterable[int], picture: bytes = b"") -> list[bytes]:
        """`picture` stands for each id that is a part of one."""
        pieces, size = self.pieces, self.size
        return [pieces[token] if token < size else picture for token in prompt]

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join([self.pieces[token] for token in tokens]).decode(errors="replace")

    def _if_valid(self, token: int | None) -> int | None:
        """Files write -1, or an id left over from another vocabulary, for a token that they lack."""
        return token if token is not None and 0 <= token < self.size else None


def _without_special_parsing(encoder: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """The switch is state of the encoder, so each setting gets its own. They share the vocabulary and the merges."""
    twin = tokenizers.Tokenizer(encoder.model)
    twin.normalizer, twin.pre_tokenizer = encoder.normalizer, encoder.pre_tokenizer
    twin.add_tokens([entry for _, entry in sorted(encoder.get_added_tokens_decoder().items())])
    twin.encode_special_tokens = True
    return twin


def _pieces(encoder: tokenizers.Tokenizer, vocab_type: VocabType, size: int) -> list[bytes]:
    unspell = _byte_level_piece if vocab_type == VocabType.BYTE_LEVEL else _sentencepiece_piece
    spelling = encoder.model.id_to_token
    pieces = [unspell(spelling(token) or "") for token in range(size)]
    for token, entry in encoder.get_added_tokens_decoder().items():
        pieces[token] = entry.content.encode()
    return pieces


# Byte-level BPE spells a visible Latin-1 byte as itself, and the other bytes as U+0100 onwards.
_INVISIBLE_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF_CHARACTER = [*range(0x100), *_INVISIBLE_BYTES]


def _byte_level_piece(spelling: str) -> bytes:
    try:
        return spelling.translate(_BYTE_OF_CHARACTER).encode("latin-1")
    except UnicodeEncodeError:  # a control token that is listed among the ordinary ones
        return spelling.encode()


def _sentencepiece_piece(spelling: str) -> bytes:
    if match := _BYTE_TOKEN.fullmatch(spelling):
        return bytes.fromhex(match[1])
    return spelling.replace(SPACE_MARK, " ").encode()
