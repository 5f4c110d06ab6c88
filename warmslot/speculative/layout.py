"""Where a drafter's KV lies in the images of its target. The functions take a shape without a drafter too."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from warmslot.kernels.interface import Capacity, Image, KvShape
from warmslot.kernels.split import apart

HIDDEN_TYPE = "<f4"
_NO_LAYERS = KvShape(0, 0, 0)


@dataclass(frozen=True)
class DraftedKv(KvShape):
    """The target's layers and format, with the sizes of both: it is what the cache sees, and no backend's shape.

    A token's row is the target's and then the drafter's. A state's image is the target's, the drafter's, and the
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

    def state_image_bytes(self, position: int) -> int:
        return super().state_image_bytes(position) + self.drafter.state_image_bytes(position) + 4 * self.hidden_size

    def states_bytes(self, capacity: Capacity) -> int:
        return super().states_bytes(capacity) + self.drafter.states_bytes(drafter_capacity(self.drafter, capacity))


class Part(NamedTuple):
    kv: KvShape  # as its backend has it
    image: Image


def drafter_capacity(drafter: KvShape, capacity: Capacity) -> Capacity:
    """Each sequence gets one more state, to draft on. Without states, a draft is a token like any other."""
    if not drafter.has_state:
        return replace(capacity, states=0, draft_tokens=0)
    return replace(capacity, states=capacity.states + capacity.sequences)


def row_parts(kv: KvShape, image: Image) -> list[Part]:
    """Of some tokens' rows, the target's first. `split.side_by_side` joins them again."""
    if not isinstance(kv, DraftedKv):
        return [Part(kv, image)]
    shapes = kv.target, kv.drafter
    return list(map(Part, shapes, apart(image, [shape.token_bytes for shape in shapes])))


def state_parts(kv: KvShape, image: Image, position: int) -> tuple[list[Part], Image]:
    """Of a state, the target's first, and then the hidden state in f32. They follow each other in the image."""
    rest, parts = memoryview(image), []
    for shape in (kv.target, kv.drafter) if isinstance(kv, DraftedKv) else (kv,):
        size = shape.state_image_bytes(position)
        parts.append(Part(shape, rest[:size]))
        rest = rest[size:]
    return parts, rest
