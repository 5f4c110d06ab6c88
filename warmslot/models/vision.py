"""Describes a vision encoder without holding its weights, so that it is small and picklable."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from warmslot.models.image_layouts import Layout

if TYPE_CHECKING:  # the engine runs without gguf
    from warmslot.models.loaders.tensors import Tensor

_ROWS_A_PATCH = 6  # f32 rows of the tower's width: the residual, Q, K and V, and the positions while they are scaled
_SPARE_BYTES = 256 << 20  # for a block's weights in f32, the pieces in work, and the libraries

TwoWay = Literal["none", "window", "all"]
"""Names the layers of the text model in which the tokens of an image see its later tokens too."""


@dataclass(frozen=True)
class VisionTower:
    """A vision transformer, and a projector that makes one row of each square of patches."""

    family: str  # GGUF's name for the projector
    layers: int
    width: int
    heads: int
    patch: int  # the side of a patch, in pixels
    merge: int  # the side of a square of patches that becomes one token
    eps: float
    mean: tuple[float, float, float]
    deviation: tuple[float, float, float]
    two_way: TwoWay = "none"
    has_silu: bool = False  # its blocks' MLP has SiLU in place of GELU
    deepstack: tuple[int, ...] = ()  # the blocks after which further features are taken, which lengthen each row


@dataclass(frozen=True)
class VisionModel:
    tower: VisionTower
    layout: Layout
    tensors: Mapping[str, "Tensor"]  # under GGUF's names
    opening_token: int | None  # None: its images have no opening marker
    pad_token: int
    digest: bytes  # it covers the tower and its weights

    def is_two_way(self, window: int) -> bool:
        """Says whether a layer of the text model that has this window, or 0 for none, sees a whole image."""
        return self.tower.two_way == "all" or (self.tower.two_way == "window" and window > 0)

    @property
    def two_way_tokens(self) -> int:
        """The most tokens that one step must take together, because they see each other."""
        return 0 if self.tower.two_way == "none" else self.layout.most_tokens

    @property
    def nbytes(self) -> int:
        """The memory that the encoder needs on its device, with room to work."""
        weights = sum(math.prod(t.shape) * (4 if t.type.name == "F32" else 2) for t in self.tensors.values())
        patches = self.layout.most_tokens * self.tower.merge**2
        return weights + patches * _ROWS_A_PATCH * 4 * self.tower.width + _SPARE_BYTES
