"""Says where a drafter's KV lies in its target's blobs. The functions also take a shape without a drafter."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

from warmslot.kernels.interface import EngineLimits, KvBlob
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.split import split_layers

HIDDEN_TYPE = "<f4"


@dataclass(frozen=True)
class DraftedKv(KvShape):
    """The shape that the cache sees, and no backend: the target's layers and format, with the sizes of both.

    A token's row is the target's and then the drafter's. A state's blob is the target's, the drafter's, and the
    target's last hidden state if an MTP head reads that.
    """

    drafter: KvShape = field(default_factory=KvShape)  # its format has no tail
    hidden_size: int = 0

    @classmethod
    def of(cls, target: KvShape, drafter: KvShape, hidden_size: int) -> "DraftedKv":
        return cls(**_own_fields(target), drafter=drafter, hidden_size=hidden_size)

    @cached_property
    def target(self) -> KvShape:
        return KvShape(**_own_fields(self))

    @property
    def has_state(self) -> bool:
        return self.target.has_state or self.drafter.has_state or bool(self.hidden_size)

    @property
    def token_bytes(self) -> int:
        return sum(group.token_bytes for group in self.groups) + self.drafter.token_bytes

    def state_blob_bytes(self, position: int) -> int:
        return super().state_blob_bytes(position) + self.drafter.state_blob_bytes(position) + 4 * self.hidden_size

    def states_bytes(self, limits: EngineLimits) -> int:
        return super().states_bytes(limits) + self.drafter.states_bytes(drafter_limits(self.drafter, limits))


def _own_fields(kv: KvShape) -> dict[str, Any]:
    return {each.name: getattr(kv, each.name) for each in fields(KvShape)}


class Part(NamedTuple):
    kv: KvShape  # the shape that the part's own runner has
    blob: KvBlob


def drafter_limits(drafter: KvShape, limits: EngineLimits) -> EngineLimits:
    """Gives each sequence one more state to draft on. A drafter without states takes drafts as ordinary tokens."""
    if not drafter.has_state:
        return replace(limits, states=0, draft_tokens=0, scored_tokens=0)
    return replace(limits, states=limits.states + limits.sequences, scored_tokens=0)


def row_parts(kv: KvShape, blob: KvBlob) -> list[Part]:
    """Splits a blob of tokens into the target's part and the drafter's. `split.join_layers` joins them again."""
    if not isinstance(kv, DraftedKv):
        return [Part(kv, blob)]
    shapes = kv.target, kv.drafter
    return list(map(Part, shapes, split_layers(blob, [shape.token_bytes for shape in shapes])))


def state_parts(kv: KvShape, blob: KvBlob, position: int) -> tuple[list[Part], KvBlob]:
    """Splits a state's blob into the target's part, the drafter's part, and the hidden state in f32."""
    rest, parts = memoryview(blob), []
    for shape in (kv.target, kv.drafter) if isinstance(kv, DraftedKv) else (kv,):
        size = shape.state_blob_bytes(position)
        parts.append(Part(shape, rest[:size]))
        rest = rest[size:]
    return parts, rest
