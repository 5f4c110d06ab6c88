"""Where a drafter's KV lies in the blobs of its target. The functions take a shape without a drafter too."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from warmslot.kernels.interface import EngineLimits, KvBlob, KvShape
from warmslot.kernels.split import apart

HIDDEN_TYPE = "<f4"
_NO_LAYERS = KvShape(0, 0, 0)


@dataclass(frozen=True)
class DraftedKv(KvShape):
    """The target's layers and format, with the sizes of both: it is what the cache sees, and no backend's shape.

    A token's row is the target's and then the drafter's. A state's blob is the target's, the drafter's, and the
    target's last hidden state if an MTP head reads that.
    """

    drafter: KvShape = _NO_LAYERS  # whose format has no tail
    hidden_size: int = 0

    @classmethod
    def of(cls, target: KvShape, drafter: KvShape, hidden_size: int) -> "DraftedKv":
        return cls(**vars(target), drafter=drafter, hidden_size=hidden_size)

    @property
    def target(self) -> KvShape:
        return KvShape(**{name: getattr(self, name) for name in KvShape.__dataclass_fields__})

    @property
    def has_state(self) -> bool:
        return super().has_state or self.drafter.has_state or bool(self.hidden_size)

    @property
    def token_bytes(self) -> int:
        return super().token_bytes + self.drafter.token_bytes

    def state_blob_bytes(self, position: int) -> int:
        return super().state_blob_bytes(position) + self.drafter.state_blob_bytes(position) + 4 * self.hidden_size

    def states_bytes(self, limits: EngineLimits) -> int:
        return super().states_bytes(limits) + self.drafter.states_bytes(drafter_limits(self.drafter, limits))


class Part(NamedTuple):
    kv: KvShape  # as its backend has it
    blob: KvBlob


def drafter_limits(drafter: KvShape, limits: EngineLimits) -> EngineLimits:
    """Each sequence gets one more state, to draft on. Without states, a draft is a token like any other."""
    if not drafter.has_state:
        return replace(limits, states=0, draft_tokens=0)
    return replace(limits, states=limits.states + limits.sequences)


def row_parts(kv: KvShape, blob: KvBlob) -> list[Part]:
    """Of some tokens' rows, the target's first. `split.side_by_side` joins them again."""
    if not isinstance(kv, DraftedKv):
        return [Part(kv, blob)]
    shapes = kv.target, kv.drafter
    return list(map(Part, shapes, apart(blob, [shape.token_bytes for shape in shapes])))


def state_parts(kv: KvShape, blob: KvBlob, position: int) -> tuple[list[Part], KvBlob]:
    """Of a state, the target's first, and then the hidden state in f32. They follow each other in the blob."""
    rest, parts = memoryview(blob), []
    for shape in (kv.target, kv.drafter) if isinstance(kv, DraftedKv) else (kv,):
        size = shape.state_blob_bytes(position)
        parts.append(Part(shape, rest[:size]))
        rest = rest[size:]
    return parts, rest
