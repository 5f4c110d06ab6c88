"""The shape of a model's KV cache and of its sequences' states, and the sizes that follow from it."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from warmslot.kernels.interface import EngineLimits
from warmslot.kernels.kv_format import KvFormat, row_bytes
from warmslot.kernels.paging import PAGE_TOKENS, pages_for


@dataclass(frozen=True)
class RecurrentShape:
    """The sizes of a model's layers of linear attention, which are all alike."""

    layers: int = 0
    key_heads: int = 0
    key_size: int = 0  # a multiple of 16, as is value_size
    value_heads: int = 0
    value_size: int = 0
    taps: int = 1  # the length of the convolution
    is_mamba: bool = False  # the layers follow Mamba-2's rule, and not the gated delta rule

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def input_floats(self) -> int:
        """The width of `LinearAttention.x`."""
        return self.channels + self.value_heads * (self.value_size + 2 - self.is_mamba)

    @property
    def layer_floats(self) -> int:
        return (self.taps - 1) * self.channels + self.value_heads * self.key_size * self.value_size


@dataclass(frozen=True)
class HistoryShape:
    """A sequence keeps a row of float32 for each of its last `tokens`, with the inputs of all its convolutions."""

    tokens: int = 0
    width: int = 0
    has_tokens: bool = False  # in a blob, each row starts with the token itself

    @property
    def row_floats(self) -> int:
        return self.has_tokens + self.width

    @property
    def blob_bytes(self) -> int:
        return 4 * self.tokens * self.row_floats

    def capacity(self, limits: EngineLimits) -> int:
        """Returns the rows that a device holds for a state."""
        return self.tokens and self.tokens + limits.draft_tokens


class KvHeads(NamedTuple):
    """The KV geometry of one layer."""

    kv_heads: int
    head_size: int


@dataclass(frozen=True)
class KvGroup:
    """Consecutive layers with the same geometry, whose KV can be handled as one array."""

    first_layer: int
    layers: int
    kv_heads: int
    head_size: int
    format: KvFormat
    offset: int  # the bytes that earlier groups take in each token of a blob
    has_values: bool = True

    @property
    def layer_slice(self) -> slice:
        return slice(self.first_layer, self.first_layer + self.layers)

    @property
    def row_bytes(self) -> tuple[int, int]:
        """The sizes of the key and of the value of one head of one token."""
        values = row_bytes(self.format.values, self.head_size, False) * self.has_values
        return row_bytes(self.format.keys, self.head_size, True), values

    @property
    def token_bytes(self) -> int:
        return self.layers * self.kv_heads * sum(self.row_bytes)

    @property
    def page_bytes(self) -> int:
        return PAGE_TOKENS * self.token_bytes


@dataclass(frozen=True)
class KvShape:
    """Says what each layer keeps of a sequence. A layer that shares another's KV, or has none, is not listed.

    A page holds the keys and values of every paged layer in one piece, so it can be copied or shared as a unit.
    All else is the sequence's *state*, which cannot be rewound: the recurrent layers' memory, the history, the
    sliding-window cache, which holds little more than the window in f16, and the exact tail of quantised KV.
    """

    paged: tuple[KvHeads, ...] = ()  # the layers that keep every token in pages
    sliding: tuple[KvHeads, ...] = ()  # the layers in the sliding-window cache
    window: int = 0  # how many positions a token sees in the sliding-window cache, itself included
    recurrent: RecurrentShape = RecurrentShape()
    format: KvFormat = KvFormat()  # how the paged layers are stored
    is_borrowed: bool = False  # the pages and states are those of another runner, and are only read
    keys_only: frozenset[int] = frozenset()  # the paged layers without values, which are in f16 whatever the format
    history: HistoryShape = HistoryShape()

    @staticmethod
    def uniform(
        layers: int,
        kv_heads: int,
        head_size: int,
        sliding_layers: int = 0,
        window: int = 0,
        recurrent: RecurrentShape = RecurrentShape(),
        format: KvFormat = KvFormat(),
    ) -> "KvShape":
        """Returns a shape in which all layers have the same heads. `layers` counts the paged ones."""
        heads = (KvHeads(kv_heads, head_size),)
        return KvShape(heads * layers, heads * sliding_layers, window, recurrent, format)

    def borrowed(self) -> "KvShape":
        """Returns the shape for a runner that attends to this KV from a token which is not in it.

        That token goes in a chunk one position early, so that the last one it sees is the last one stored. The window
        and the tail are therefore one token shorter, and start where they would for its true position.
        """
        shorter = replace(self.format, tail_tokens=max(0, self.format.tail_tokens - 1))
        return replace(self, window=max(0, self.window - 1), format=shorter, is_borrowed=True)

    def is_keys_only(self, layer: int, sliding: bool) -> bool:
        """Tells whether a layer stores no values. One in the sliding-window cache always does store them."""
        return not sliding and layer in self.keys_only

    def heads(self, layer: int, sliding: bool = False) -> KvHeads:
        return (self.sliding if sliding else self.paged)[layer]

    @cached_property
    def groups(self) -> tuple[KvGroup, ...]:
        """The paged layers, in the order of a blob."""
        groups, first_layer, offset = [], 0, 0
        for (heads, has_values), alike in groupby((own, at not in self.keys_only) for at, own in enumerate(self.paged)):
            own_format = self.format if has_values else KvFormat()
            groups.append(group := KvGroup(first_layer, len(list(alike)), *heads, own_format, offset, has_values))
            first_layer, offset = first_layer + group.layers, offset + group.token_bytes
        return tuple(groups)

    def group_of(self, layer: int) -> KvGroup:
        return next(group for group in self.groups if layer < group.layer_slice.stop)

    @cached_property
    def token_bytes(self) -> int:
        return sum(group.token_bytes for group in self.groups)

    @property
    def page_bytes(self) -> int:
        return PAGE_TOKENS * self.token_bytes

    @cached_property
    def has_state(self) -> bool:
        return bool(self.recurrent.layers or self.history.tokens or self.rings)

    @cached_property
    def window_ring(self) -> "RingShape":
        """The sliding-window cache."""
        return RingShape(KvShape(self.sliding), window=self.window)

    @cached_property
    def tail_ring(self) -> "RingShape":
        """The exact tail of the paged layers. It has no layers unless the format has a tail."""
        layers, floats = self.paged if self.format.tail_tokens else (), self.format.tail_type
        return RingShape(
            KvShape(layers, format=KvFormat(floats, floats), keys_only=self.keys_only), tail_of=self.format
        )

    @property
    def rings(self) -> list["RingShape"]:
        """The rings that have any layers, in the order of a state's blob."""
        return [ring for ring in (self.window_ring, self.tail_ring) if ring.pages.paged]

    @property
    def recurrent_bytes(self) -> int:
        return 4 * self.recurrent.layers * self.recurrent.layer_floats

    @property
    def float_bytes(self) -> int:
        """The size of the float32 with which a state's blob starts."""
        return self.recurrent_bytes + self.history.blob_bytes

    def state_blob_bytes(self, position: int) -> int:
        return self.float_bytes + sum(ring.blob_bytes(position) for ring in self.rings)

    def largest_state_blob_bytes(self, context_tokens: int) -> int:
        """Tries the last few positions, because a tail is longest just before some tokens leave it."""
        return max(map(self.state_blob_bytes, range(max(0, context_tokens - self.format.grain), context_tokens + 1)))

    def states_bytes(self, limits: EngineLimits) -> int:
        """Returns the device memory that all states take if none shares a page with another."""
        in_rings = sum(ring.pool_pages(limits) * ring.pages.page_bytes for ring in self.rings)
        drafts = limits.sequences * limits.draft_tokens * 4 * self.recurrent.layers * self.recurrent.input_floats
        history = 4 * self.history.capacity(limits) * self.history.width
        return limits.states * (self.recurrent_bytes + history) + in_rings + drafts


@dataclass(frozen=True)
class RingShape:
    """A *ring* holds the newest tokens of each state in pages of its own, which `rings.py` reuses as tokens leave.

    It serves as the sliding-window cache if `window` is set, and otherwise as the exact tail of quantised KV.
    """

    pages: KvShape
    window: int = 0
    tail_of: KvFormat = KvFormat()

    def kept(self, position: int) -> tuple[range, ...]:
        """Returns the earlier tokens that the token at `position` reads from the ring."""
        if self.window:
            return (range(max(0, position - self.window + 1), position),)
        return range(min(position, self.tail_of.first_tokens)), range(self.tail_of.tail_start(position), position)

    def kept_tokens(self, position: int) -> int:
        return sum(map(len, self.kept(position)))

    def blob_bytes(self, position: int) -> int:
        return self.kept_tokens(position) * self.pages.token_bytes

    def state_pages(self, draft_tokens: int = 0) -> int:
        """Returns the most pages that one state holds between steps."""
        if self.window:
            return pages_for(self.window + draft_tokens) + 1
        return pages_for(self.tail_of.first_tokens + self.tail_of.tail_tokens + self.tail_of.grain + draft_tokens)

    def pool_pages(self, limits: EngineLimits) -> int:
        if not self.pages.paged:
            return 0
        of_step = pages_for(limits.batch_tokens) + 2 * limits.sequences
        return max(1, limits.states) * self.state_pages(limits.draft_tokens) + of_step
