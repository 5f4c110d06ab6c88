"""What the engine needs to know of a model, whichever kind of file it came from."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.kv_format import KvFormat
from warmslot.kernels.kv_spec import RecurrentShape
from warmslot.kernels.weights import Weight
from warmslot.models.vision import VisionModel


@dataclass(frozen=True)
class MoeConfig:
    count: int
    used: int  # by a token
    size: int  # of one expert's hidden layer
    renormalises: bool = True  # these three as in `ops.Experts`
    limit: float = 0.0
    alpha: float = 1.0


@dataclass(frozen=True)
class DeltaConfig:
    """The gated delta-net layers of a hybrid model."""

    layers: tuple[int, ...]
    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    taps: int
    is_tiled: bool = False  # neighbouring value heads have different key heads, as in GGUF

    @property
    def shape(self) -> RecurrentShape:
        sizes = self.key_heads, self.key_size, self.value_heads, self.value_size, self.taps
        return RecurrentShape(len(self.layers), *sizes)

    @property
    def key_head_of(self) -> tuple[int, ...]:
        group = self.value_heads // self.key_heads
        return tuple(head % self.key_heads if self.is_tiled else head // group for head in range(self.value_heads))


@dataclass(frozen=True)
class ModelSpec:
    """A field with a default counts in a model's identity only if it has another value, so more can be added."""

    architecture: str  # GGUF's name for it
    layers: int
    hidden_size: int  # a multiple of 32, as are ffn_size and heads * head_size
    ffn_size: int  # beside experts, that of the shared one, or 0
    heads: int
    kv_heads: int
    head_size: int  # a multiple of 16
    vocab_size: int
    trained_context: int
    norm_eps: float
    rope_frequencies: tuple[float, ...]  # radians per position for each rotated pair of channels, scaling applied
    rope_gain: float  # multiplies cos and sin; YaRN's attention factor
    windows: tuple[int, ...]  # for each layer, how many positions a token sees, itself included; 0 for all
    has_rings: bool = False  # the layers with a window hold only that
    rope_axes: tuple[int, ...] = ()  # for each frequency, the coordinate of an image's token that it follows
    delta: DeltaConfig | None = None
    experts: MoeConfig | None = None
    kv_format: KvFormat = KvFormat()
    is_mtp_head: bool = False  # beside each token, it reads another model's hidden state after the token before

    @property
    def rotated_size(self) -> int:
        return 2 * len(self.rope_frequencies)

    def kind_of(self, layer: int) -> Literal["paged", "ring", "recurrent"]:
        if self.delta and layer in self.delta.layers:
            return "recurrent"
        return "ring" if self.has_rings and self.windows[layer] else "paged"


@dataclass(frozen=True)
class ModelWeights:
    """The tensors of `shapes.py`. Q and K rows are ordered so that RoPE pairs element i with i + rotated_size / 2.

    It is small and picklable: the front end reads a model's header once and hands this to the device.
    """

    spec: ModelSpec
    matrices: Mapping[str, Weight]  # a model with tied embeddings has no "output.weight"
    vectors: Mapping[str, NDArray[np.float32]]  # norms, biases and convolutions
    vision: VisionModel | None = None
    drafter: "ModelWeights | None" = None  # with as many tokens; an MTP head has some of these very matrices

    @property
    def nbytes(self) -> int:
        return sum(m.nbytes for m in self.matrices.values()) + sum(v.nbytes for v in self.vectors.values())

    def without(self, other: "ModelWeights") -> "ModelWeights":
        """Leaves out the matrices that it shares with the other."""
        shared = set(other.matrices.values())
        return replace(self, matrices={name: m for name, m in self.matrices.items() if m not in shared})
