"""A tokenizer's vocabulary, in a form that is cheap to send to another process and to keep there."""

from typing import TYPE_CHECKING, NamedTuple, Self

import msgpack

if TYPE_CHECKING:
    from warmslot.text.tokenizer import Tokenizer


class Vocabulary(NamedTuple):
    packed_pieces: bytes  # a msgpack array of each token's bytes
    special_tokens: frozenset[int]  # these add no text to a reply, so a grammar matches them only as `<[id]>`

    @classmethod
    def of(cls, tokenizer: "Tokenizer") -> Self:
        return cls(msgpack.packb(tokenizer.pieces), tokenizer.stop_tokens.union(tokenizer.control_tokens.values()))

    def pieces(self) -> list[bytes]:
        return list(msgpack.unpackb(self.packed_pieces))
