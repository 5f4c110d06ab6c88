"""The base class of the model families, whose defaults are those of a plain pre-norm decoder."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from warmslot.kernels.ops import Buffer
from warmslot.models.graph import Graph
from warmslot.models.loaders.gguf.config import GgufConfig
from warmslot.models.loaders.hf.config import HfConfig
from warmslot.models.spec import AttentionSpec, ModelSpec, MoeSpec

if TYPE_CHECKING:
    from warmslot.models.loaders.table import TensorTable


class Family(ABC):
    """Holds all that is particular to an architecture.

    A family's module imports `TensorTable` only for type checking, since `make gpu-check` runs without gguf.
    """

    architecture: ClassVar[str]  # GGUF's name for it
    hf_defaults: ClassVar[Mapping[str, Mapping[str, Any]]]  # for each model_type, transformers' values of absent keys
    hf_aliases: ClassVar[Mapping[str, str]] = {}  # older keys of config.json, with transformers' names for them
    hf_wrappers: ClassVar[Mapping[str, str]] = {}  # each vision model's model_type, with that of its text model
    hf_names: ClassVar[Mapping[str, str]] = {}  # GGUF's names for modules that `hf/tensors.py` lacks or names otherwise
    hf_skipped: ClassVar[tuple[str, ...]] = ()  # further top-level modules that are no part of the text model
    hf_quant_methods: ClassVar[tuple[str, ...]] = ()
    has_mtp_head: ClassVar[bool] = False
    convolves_ffn: ClassVar[bool] = False  # so even the last layer's FFN must see every row
    assistants: ClassVar[tuple[str, ...]] = ()  # the GGUF architecture and the model_types of its assistants
    is_tiled_in_gguf: ClassVar[bool] = False  # as `LinearAttentionSpec.is_tiled`
    rerank_prompt: ClassVar[str] = ""  # asks its rerankers for a yes or a no about a {query} and a {document}

    @abstractmethod
    def from_hf(self, config: HfConfig) -> ModelSpec: ...

    @abstractmethod
    def from_gguf(self, config: GgufConfig) -> ModelSpec: ...

    def plain_hf_name(self, name: str) -> str:
        """Rewrites a tensor's name into the usual form, in which `layers.N.` starts those of a block."""
        return name

    def arrange_hf(self, spec: ModelSpec, tensors: "TensorTable") -> None:
        """Turns a checkpoint's tensors, which already have GGUF's names, into those that the blocks ask for."""
        self.split_fused(spec, tensors)

    def arrange_gguf(self, spec: ModelSpec, tensors: "TensorTable") -> None:
        """Turns a GGUF file's tensors into those that the blocks ask for."""
        self.split_fused(spec, tensors)

    def split_fused(self, spec: ModelSpec, tensors: "TensorTable") -> None:
        """Splits the tensors in which a file of either format may have joined several projections."""
        for at, layer in spec.blocks.items():
            if isinstance(mixer := layer.mixer, AttentionSpec):
                queries, keys = mixer.heads * mixer.head_size, mixer.kv_heads * mixer.head_size
                tensors.split(at, "attn_qkv", {"attn_q": queries, "attn_k": keys, "attn_v": keys})
            if isinstance(ffn := layer.ffn, MoeSpec):
                parts = {"ffn_gate_exps": ffn.size, "ffn_up_exps": ffn.size}
                tensors.split(at, "ffn_gate_up_exps", parts, experts=ffn.count)

    def layer_inputs(self, g: Graph, stream: Buffer) -> Buffer:
        """Returns the inputs of all layers side by side, given the embeddings, if the spec has a `layer_input_size`."""
        raise NotImplementedError

    def after_embeddings(self, g: Graph, embedded: Buffer) -> Buffer:
        """Returns the residual stream before the first block."""
        return embedded

    def after_blocks(self, g: Graph, stream: Buffer) -> Buffer:
        """Returns the hidden states, in a buffer of their own."""
        return g.norm("output_norm", stream, Buffer(stream.width, stream.sampled_only))

    def mixer(self, g: Graph, stream: Buffer) -> None:
        """Adds the first half of a block to the residual stream. It is not called for a layer without a mixer."""
        g.project("attn_output", g.attention(g.norm("attn_norm", stream)), add_to=stream)

    def ffn(self, g: Graph, stream: Buffer) -> None:
        """Adds the second half. The last layers get only the sampled rows, unless the family `convolves_ffn`."""
        feed_forward = g.experts if isinstance(g.layer.ffn, MoeSpec) else g.mlp
        feed_forward(g.norm("ffn_norm", stream), stream)
