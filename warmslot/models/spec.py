"""Describes a model in the same terms whichever file format it came from: its layers, and its weights.

The names of the specs' fields enter the digests in users' files, as `identity.stored_description` explains. A field
may be added if it has a default, and none may be renamed.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.kv_format import KvFormat
from warmslot.kernels.kv_spec import RecurrentShape
from warmslot.kernels.layouts import BLOCK
from warmslot.kernels.ops import UNSCALED, NgramHashing, QueryScale
from warmslot.kernels.ranks.spans import Spans, cpu_spans, gpu_spans
from warmslot.kernels.weights import Weight
from warmslot.models.vision import VisionModel

KvKind = Literal["full", "sliding", "shared", "recurrent", "none"]


@dataclass(frozen=True)
class RopeSpec:
    frequencies: tuple[float, ...]  # radians per position for each rotated pair of channels, with scaling applied
    gain: float = 1.0  # YaRN's attention factor, which multiplies cos and sin
    axes: tuple[int, ...] = ()  # for each frequency, the coordinate of an image's token that it follows


NO_ROPE = RopeSpec((0.0,) * 8)
"""The RoPE of a layer without positions. It turns the fewest channels that the kernels take, by an angle of 0."""


@dataclass(frozen=True)
class IndexerSpec:
    """Chooses the tokens of sparse attention, as `ops.SelectTokens` says. Its keys take a paged layer of their own."""

    heads: int
    head_size: int
    group_size: int
    groups: int


@dataclass(frozen=True)
class LatentSpec:
    """Latent attention (MLA) keeps one row for all heads: the key's rotated channels, and then the latent.

    That row is the layer's one KV head. Each query is multiplied into the latent's space, and each result out of it.
    """

    rank: int  # the latent's width
    query_rank: int  # that of the queries' own latent, or 0
    key_size: int  # the channels of a head's key that are not rotated
    value_size: int


@dataclass(frozen=True)
class RelativeSpec:
    """Attention without RoPE, whose scores get a bias by distance. Queries and keys are clipped in length."""

    size: int  # of the vector with which a head weighs the biases
    extent: int  # the distances that have a bias
    limit: float  # that vector's greatest length
    query_limit: float
    growth: float = 0.0  # this field and the next are those of `ops.ClipLength`, for the queries and that vector
    period: int = 1


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_size: int
    rope: RopeSpec
    window: int = 0  # how many positions a token sees, itself included; 0 for all
    keeps_window_only: bool = False  # with a window, the layer uses the sliding-window cache instead of pages
    kv_source: int | None = None  # an earlier layer whose keys and values it reads, computing none of its own
    query_scale: float = 1.0  # multiplies the usual 1 / sqrt(head_size)
    temperature: QueryScale = UNSCALED  # a further scale of the queries, which grows with their position
    values_from_keys: bool = False  # the file has one projection for both
    indexer: IndexerSpec | None = None
    latent: LatentSpec | None = None
    relative: RelativeSpec | None = None


@dataclass(frozen=True)
class LinearAttentionSpec:
    """A gated delta-net layer or a Mamba-2 layer, which has a recurrent state instead of keys and values."""

    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    taps: int  # the length of the convolution
    is_tiled: bool = False  # neighbouring value heads have different key heads, as in GGUF
    has_sigmoid_gate: bool = False
    is_mamba: bool = False  # its key heads are Mamba's groups, and `key_size` is the size of its state
    norm_eps: float = 0.0  # of Mamba's own norm

    def shape(self, layers: int = 1) -> RecurrentShape:
        sizes = self.key_heads, self.key_size, self.value_heads, self.value_size, self.taps
        return RecurrentShape(layers, *sizes, self.is_mamba)


@dataclass(frozen=True)
class MlpSpec:
    size: int  # the width of the hidden layer


@dataclass(frozen=True)
class SigmoidSpec:
    """Routing as `ops.SigmoidRouting` describes it."""

    scale: float = 1.0  # multiplies every expert's weight
    groups: int = 1
    used_groups: int = 1


@dataclass(frozen=True)
class MoeSpec:
    count: int
    used: int  # the experts that one token goes through
    size: int  # the width of one expert's hidden layer
    shared_size: int = 0  # the same width of an expert that every token goes through, if there is one
    renormalises: bool = True  # `ops.Experts` defines this field and the next three
    limit: float = 0.0
    alpha: float = 1.0
    caps: tuple[float, float] | None = None
    sigmoid: SigmoidSpec | None = None  # without it, the weights are a softmax
    latent_size: int = 0  # the width of the experts' input and output, if that is not the model's


@dataclass(frozen=True)
class LayerSpec:
    """One block of the decoder: a mixer, which looks at earlier tokens, and then a feed-forward network."""

    mixer: AttentionSpec | LinearAttentionSpec | None
    ffn: MlpSpec | MoeSpec | None
    history_width: int = 0  # the channels of all its convolutions, but for that of linear attention
    block: int | None = None  # the N of its tensors' "blk.N.", if the model runs some of them several times

    @property
    def kv(self) -> KvKind:
        """Says what the layer keeps of a sequence."""
        if not isinstance(self.mixer, AttentionSpec):
            return "recurrent" if self.mixer else "none"
        if self.mixer.kv_source is not None:
            return "shared"
        return "sliding" if self.mixer.window and self.mixer.keeps_window_only else "full"


def attention_layers(attention: AttentionSpec, ffn: MlpSpec | MoeSpec, windows: Iterable[int]) -> list[LayerSpec]:
    """Returns layers that differ only in their windows."""
    return [LayerSpec(replace(attention, window=window), ffn) for window in windows]


@dataclass(frozen=True)
class AssistantSpec:
    """What an assistant has beyond its layers, each of whose `kv_source` is a layer of the target."""

    target: "ModelSpec"
    clusters: int = 0  # unless it is 0, the vocabulary has this many equal parts, each with a centroid
    used_clusters: int = 0  # only the tokens of this many, whose centroids score highest, get logits


@dataclass(frozen=True)
class EncoderSpec:
    """What a model has whose tokens see each other in both directions, also within a window."""

    token_types: int = 0  # how many kinds of text it can tell apart in one input
    position_offset: int = 0  # the rows of the stored position embeddings that come before that of position 0


@dataclass(frozen=True)
class StreamsSpec:
    """A model may carry several residual streams side by side, which its family mixes for each half of a block."""

    count: int = 1
    rank: int = 0  # that of the matrices from which the gates of the mixing come
    segment_blocks: int = 0  # if the blocks take turns in adding to the streams, how many add to each


@dataclass(frozen=True)
class NgramSpec:
    """A table of embeddings for hashed n-grams, which stays on disk, and the layer that reads it."""

    layer: int
    rows: int
    row_size: int
    taps: int  # of the layer's convolution
    hashing: NgramHashing


@dataclass(frozen=True)
class ModelSpec:
    architecture: str  # GGUF's name for the family
    layers: tuple[LayerSpec, ...]
    hidden_size: int
    vocab_size: int
    trained_context: int
    norm_eps: float
    embedding_scale: float = 1.0
    logit_scale: float = 1.0  # multiplies the logits, before any cap
    logit_cap: float = 0.0  # unless it is 0, logits become cap * tanh(logit / cap)
    kv_format: KvFormat = KvFormat()
    is_mtp_head: bool = False  # beside each token, it reads another model's hidden state after the token before
    layer_input_size: int = 0  # the width of an input that each layer gets for each token, beside the residual stream
    image_stand_in: int = 0  # the token that an image's rows look up in the table of those inputs
    deepstack_layers: int = 0  # the first layers, after each of which an image's rows add further features
    assistant: AssistantSpec | None = None  # it only drafts, from another model's KV and hidden state
    encoder: EncoderSpec | None = None  # it generates nothing, and keeps no KV between steps
    streams: StreamsSpec = StreamsSpec()
    history_tokens: int = 0  # how far back its convolutions and n-grams look
    ngrams: NgramSpec | None = None

    @property
    def attention(self) -> dict[int, AttentionSpec]:
        """Maps the index of each attention layer to its mixer."""
        return {at: layer.mixer for at, layer in enumerate(self.layers) if isinstance(layer.mixer, AttentionSpec)}

    @property
    def experts(self) -> MoeSpec | None:
        """Returns the experts of the first layer that has any."""
        return next((layer.ffn for layer in self.layers if isinstance(layer.ffn, MoeSpec)), None)

    @property
    def blocks(self) -> dict[int, LayerSpec]:
        """Maps the number of each block of tensors to a layer that runs it."""
        return {self.block_of(at): layer for at, layer in enumerate(self.layers)}

    def block_of(self, layer: int) -> int:
        return layer if (block := self.layers[layer].block) is None else block

    @property
    def stream_width(self) -> int:
        return self.hidden_size * self.streams.count

    @property
    def passed_width(self) -> int:
        """The width of the rows that one device passes to the next: the residual stream, then every layer's input."""
        return self.stream_width + len(self.layers) * self.layer_input_size

    def layers_with(self, kv: KvKind, among: range | None = None) -> list[int]:
        return [at for at, layer in enumerate(self.layers) if layer.kv == kv and (among is None or at in among)]

    def split_points(self) -> list[int]:
        """Lists where a device's layers may start or stop, so that none is parted from weights or KV that it reads.

        The layers that read an image's features or the tokens themselves stay on the first device.
        """
        if self.encoder:
            return [0, len(self.layers)]
        sources = {at: each.kv_source for at, each in self.attention.items() if each.kv_source is not None}
        blocks = [self.block_of(at) for at in range(len(self.layers))]
        sources |= {at: first for at, block in enumerate(blocks) if (first := blocks.index(block)) < at}
        leading = max(self.deepstack_layers, self.ngrams.layer + 1 if self.ngrams else 0)
        cuts = (cut for cut in range(len(self.layers) + 1) if not 0 < cut < leading)
        return [cut for cut in cuts if not any(sources[at] < cut <= at for at in sources)]

    def with_attention(self, **changes: Any) -> "ModelSpec":
        """Returns a copy in which every attention layer has these fields changed."""
        changed = {at: replace(self.layers[at], mixer=replace(each, **changes)) for at, each in self.attention.items()}
        return replace(self, layers=tuple(changed.get(at, layer) for at, layer in enumerate(self.layers)))


ReadPair = Callable[[], tuple[NDArray[np.float32], NDArray[np.float32]]]


class DenseLayer(NamedTuple):
    rows: int
    read: ReadPair  # the weight and the bias
    activation: Literal["", "tanh", "sigmoid"] = ""


class PoolingHeads(NamedTuple):
    """The layers that a pooled vector goes through."""

    projection: tuple[DenseLayer, ...] = ()  # for an embedding
    classifier: tuple[DenseLayer, ...] = ()  # for a reranker's score, which is one number


class LowRankChange(NamedTuple):
    rank: int
    read: ReadPair  # as in `kernels/low_rank.py`


class Adapter(NamedTuple):
    """A LoRA adapter."""

    digest: bytes  # of its values, whichever file holds them
    changes: Mapping[str, LowRankChange]  # by the name of the matrix
    nbytes: int


class Shard(NamedTuple):
    """Marks weights as one rank's part of a tensor-parallel model. Their spec counts only that rank's heads."""

    rank: int
    ranks: int
    whole: Mapping[str, Weight]  # the matrices of the unsplit model
    is_on_gpu: bool

    @property
    def is_last(self) -> bool:
        """The last rank also computes all that comes before the blocks and after them."""
        return self.rank == self.ranks - 1

    def spans(self, names: Sequence[str]) -> Spans:
        """Returns the spans in which the unsplit model multiplies by these matrices."""
        rows, columns = sum(self.whole[name].rows for name in names), self.whole[names[0]].columns
        return gpu_spans(rows, columns) if self.is_on_gpu else cpu_spans(columns)

    def spans_by_rank(self, name: str) -> list[Spans]:
        """Divides a matrix's spans among the ranks. The list is empty unless each would get a branch of the tree."""
        each, rest = divmod(len(spans := self.spans([name])), self.ranks)
        parts = [spans[each * rank : each * (rank + 1)] for rank in range(self.ranks)]
        return parts if not rest and all(map(sum, parts)) else []

    def part_of(self, width: int) -> range:
        """Returns the rank's columns of a row that is gathered. Only the last rank's part can be shorter."""
        size = -(-width // (self.ranks * BLOCK)) * BLOCK
        return range(width)[size * self.rank : size * (self.rank + 1)]


@dataclass(frozen=True)
class ModelWeights:
    """A model's tensors under GGUF's names. Q and K rows are ordered so that RoPE pairs the two halves of its channels.

    It is small and picklable: the front end reads a model's header once and hands this to the device.
    """

    spec: ModelSpec
    matrices: Mapping[str, Weight]  # a model with tied embeddings has no "output.weight"
    vectors: Mapping[str, NDArray[np.float32]]  # norms, biases and convolutions
    vision: VisionModel | None = None
    drafter: "ModelWeights | None" = None  # it has the same vocabulary size; an MTP head shares some of the matrices
    heads: PoolingHeads = PoolingHeads()  # noqa: RUF009 (it is immutable)
    adapters: tuple[Adapter, ...] = ()
    shard: Shard | None = None

    @property
    def nbytes(self) -> int:
        own = sum(m.nbytes for m in self.matrices.values()) + sum(v.nbytes for v in self.vectors.values())
        return own + sum(adapter.nbytes for adapter in self.adapters)

    @property
    def has_assistant(self) -> bool:
        return bool(self.drafter and self.drafter.spec.assistant)

    def without(self, other: "ModelWeights") -> "ModelWeights":
        """Leaves out the matrices that it shares with the other."""
        shared = set(other.matrices.values())
        return replace(self, matrices={name: m for name, m in self.matrices.items() if m not in shared})
