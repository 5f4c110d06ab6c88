"""How the paged layers' keys and values are stored, and which of them a token sees exactly."""

from dataclasses import dataclass
from typing import Literal

from warmslot.kernels.paging import PAGE_TOKENS

FloatType = Literal["f16", "bf16"]
KvType = Literal["f16", "bf16", "q8_0", "q4_0", "kvarn2", "kvarn3", "kvarn4", "kvarn5", "kvarn6", "kvarn7", "kvarn8"]

GROUP_TOKENS = 2 * PAGE_TOKENS
"""The number of tokens that KVarN quantises together, as a *group*."""

MIN_GROUPED_HEAD_SIZE = 64
BLOCK_CHANNELS = 32
"""The number of channels that share a scale in q8_0 and q4_0."""


def is_quantised(kind: KvType) -> bool:
    return kind not in ("f16", "bf16")


def is_grouped(kind: KvType) -> bool:
    return kind.startswith("kvarn")


def code_bits(kind: KvType) -> int:
    return int(kind.strip("kvarnqbf").removesuffix("_0"))


def row_bytes(kind: KvType, head_size: int, is_key: bool) -> int:
    """Returns the size of one head of one token in a blob. `kv_codec.py` has the layouts."""
    factors = 0
    if is_grouped(kind):
        per_token, per_channel = (1, 2) if is_key else (2, 1)
        factors = per_token + -(-per_channel * head_size // GROUP_TOKENS)
    elif is_quantised(kind):
        factors = head_size // BLOCK_CHANNELS
    return head_size * code_bits(kind) // 8 + 2 * factors


@dataclass(frozen=True)
class KvFormat:
    """The types of the keys and of the values, and the *tail*: the newest tokens, which are also kept as floats.

    A quantised side is stored after a Hadamard rotation, in the tail too. Queries are then rotated like the keys, and
    attention's result over rotated values is rotated again, which undoes it.

    A float or block type is written to the token's own row of its page. A group's rows depend on all its tokens, and a
    page must not depend on later ones, so they lie a page late: group g in pages 2g + 1 and 2g + 2. Each of the two is
    written from the tail by the step that computes that page's last token. Pages 0 to 2 hold zeros instead.
    """

    keys: KvType = "f16"
    values: KvType = "f16"
    tail_tokens: int = 0  # a multiple of `grain`, and at least that with groups; 0 unless a side is quantised
    tail_type: FloatType = "f16"

    @classmethod
    def of(cls, keys: KvType, values: KvType, tail_tokens: int = 0, tail_type: FloatType | None = None) -> "KvFormat":
        """Returns a format with the tail rounded up, and without the settings that have no effect."""
        bare = cls(keys, values)
        tail_tokens = max(-(-tail_tokens // bare.grain) * bare.grain, bare.first_tokens)
        if not tail_tokens or not (is_quantised(keys) or is_quantised(values)):
            return bare
        return cls(keys, values, tail_tokens, tail_type or ("f16" if bare.has_groups else "bf16"))

    def __str__(self) -> str:
        tail = f" with {self.tail_tokens} tokens of {self.tail_type}" if self.tail_tokens else ""
        return (self.keys if self.keys == self.values else f"{self.keys}/{self.values}") + tail

    @property
    def types(self) -> tuple[KvType, KvType]:
        return self.keys, self.values

    @property
    def has_groups(self) -> bool:
        return is_grouped(self.keys) or is_grouped(self.values)

    @property
    def grain(self) -> int:
        """How many tokens leave the tail at once."""
        return GROUP_TOKENS if self.has_groups else PAGE_TOKENS

    @property
    def first_tokens(self) -> int:
        """How many of a sequence's first tokens never leave the tail."""
        return GROUP_TOKENS if self.has_groups else 0

    def tail_start(self, position: int) -> int:
        """The token at `position` reads those from `first_tokens` up to here from pages, and the rest from the tail."""
        if not self.tail_tokens:
            return position + 1
        return max(self.first_tokens, (position - self.tail_tokens) // self.grain * self.grain)
