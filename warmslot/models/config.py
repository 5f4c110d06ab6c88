"""What the engine needs to know of a model, whichever kind of file it came from."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.weights import Weight
from warmslot.vision.model import VisionModel


@dataclass(frozen=True)
class ModelConfig:
    architecture: str  # GGUF's name for it
    layers: int
    hidden_size: int  # a multiple of 32, as are ffn_size and heads * head_size
    ffn_size: int
    heads: int
    kv_heads: int
    head_size: int  # a multiple of 16
    vocab_size: int
    trained_context: int
    norm_eps: float
    rope_frequencies: tuple[float, ...]  # radians per position for each of head_size / 2 pairs, scaling applied
    rope_gain: float  # multiplies cos and sin; YaRN's attention factor
    windows: tuple[int, ...]  # for each layer, how many positions a token sees, itself included; 0 for all


@dataclass(frozen=True)
class ModelWeights:
    """Tensors under GGUF's names. Q and K rows are ordered so that RoPE pairs element i with i + head_size / 2.

    It is small and picklable: the front end reads a model's header once and hands this to the device.
    """

    config: ModelConfig
    matrices: Mapping[str, Weight]  # a model with tied embeddings has no "output.weight"
    vectors: Mapping[str, NDArray[np.float32]]  # norms and biases
    vision: VisionModel | None = None

    @property
    def nbytes(self) -> int:
        return sum(m.nbytes for m in self.matrices.values()) + sum(v.nbytes for v in self.vectors.values())
