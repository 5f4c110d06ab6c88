"""BERT, RoBERTa and XLM-RoBERTa, which GGUF counts as one architecture, and nomic's variant with RoPE and a gated MLP.

All are encoders with a layer norm after each half of a block.
"""

import re
from typing import TYPE_CHECKING

from warmslot.errors import StartupError
from warmslot.kernels.ops import Buffer
from warmslot.models.family import Family
from warmslot.models.graph import Graph
from warmslot.models.loaders.gguf.config import GgufConfig
from warmslot.models.loaders.hf.config import HfConfig
from warmslot.models.spec import NO_ROPE, EncoderSpec, LayerSpec, MlpSpec, ModelSpec, RopeSpec

if TYPE_CHECKING:
    from warmslot.models.loaders.table import TensorTable

_DEFAULTS = {"type_vocab_size": 2, "layer_norm_eps": 1e-12}
_POSITION, _TOKEN_TYPE = range(2)  # the axes of a token's coordinates


class Bert(Family):
    architecture = "bert"
    hf_defaults = {"bert": _DEFAULTS} | dict.fromkeys(("roberta", "xlm-roberta"), _DEFAULTS | {"pad_token_id": 1})
    hf_names = {
        "embeddings.word_embeddings": "token_embd",
        "embeddings.position_embeddings": "position_embd",
        "embeddings.token_type_embeddings": "token_types",
        "embeddings.LayerNorm": "token_embd_norm",
        "attention.self.query": "attn_q",
        "attention.self.key": "attn_k",
        "attention.self.value": "attn_v",
        "attention.output.dense": "attn_output",
        "attention.output.LayerNorm": "attn_output_norm",
        "intermediate.dense": "ffn_up",
        "output.dense": "ffn_down",
        "output.LayerNorm": "layer_output_norm",
        "pooler.dense": "cls",
        "classifier": "cls.output",
        "classifier.dense": "cls",
        "classifier.out_proj": "cls.output",
    }
    hf_skipped = ("cls", "lm_head")  # the heads of pretraining

    def plain_hf_name(self, name: str) -> str:
        name = re.sub(r"^(bert\.|roberta\.)?(encoder\.)?", "", name)
        return re.sub(r"^layer\.", "layers.", name).replace(".gamma", ".weight").replace(".beta", ".bias")

    def from_hf(self, config: HfConfig) -> ModelSpec:
        config.require_activation(names=("gelu",))
        if config.flag("is_decoder") or config.text("position_embedding_type", "absolute") != "absolute":
            raise StartupError("only encoders with absolute position embeddings are supported in this family")
        offset = 0 if config.model_type == "bert" else config.index("pad_token_id") + 1
        encoder = EncoderSpec(config.count("type_vocab_size"), offset)
        return _spec(config, NO_ROPE, config.size("intermediate_size"), "layer_norm_eps", encoder)

    def from_gguf(self, config: GgufConfig) -> ModelSpec:
        rope = config.rope() if self.architecture != "bert" else NO_ROPE
        encoder = EncoderSpec(config.tensor_rows("token_types.weight"))
        return _spec(config, rope, config.size("feed_forward_length"), "attention.layer_norm_epsilon", encoder)

    def split_fused(self, spec: ModelSpec, tensors: "TensorTable") -> None:
        assert spec.encoder
        positions = slice(spec.encoder.position_offset, spec.encoder.position_offset + spec.trained_context)
        tensors.convert(r"position_embd\.weight", lambda table: table[positions])
        tensors.as_one_row("token_types.weight")
        super().split_fused(spec, tensors)

    def after_embeddings(self, g: Graph, embedded: Buffer) -> Buffer:
        assert g.spec.encoder
        if g.spec.encoder.token_types:
            g.add(g.by_coordinate("token_types", g.spec.encoder.token_types, _TOKEN_TYPE), to=embedded)
        if g.spec.attention[0].rope == NO_ROPE:
            g.add(g.by_coordinate("position_embd", g.spec.trained_context, _POSITION), to=embedded)
        g.layer_norm("token_embd_norm", embedded)
        return embedded

    def mixer(self, g: Graph, stream: Buffer) -> None:
        g.project("attn_output", g.attention(stream), add_to=stream)
        g.layer_norm("attn_output_norm", stream)

    def ffn(self, g: Graph, stream: Buffer) -> None:
        g.mlp(stream, stream, "gelu")
        g.layer_norm("layer_output_norm", stream)

    def after_blocks(self, g: Graph, stream: Buffer) -> Buffer:
        return stream


class NomicBert(Bert):
    architecture = "nomic-bert"
    hf_defaults = {"nomic_bert": _DEFAULTS | {"max_position_embeddings": 2048, "default_theta": 1000.0}}
    hf_aliases = {
        "n_embd": "hidden_size",
        "n_head": "num_attention_heads",
        "n_layer": "num_hidden_layers",
        "n_inner": "intermediate_size",
        "layer_norm_epsilon": "layer_norm_eps",
        "rotary_emb_base": "default_theta",
    }
    hf_names = Bert.hf_names | {
        "emb_ln": "token_embd_norm",
        "attn.Wqkv": "attn_qkv",
        "attn.out_proj": "attn_output",
        "mlp.fc11": "ffn_up",
        "mlp.fc12": "ffn_gate",
        "mlp.fc2": "ffn_down",
        "norm1": "attn_output_norm",
        "norm2": "layer_output_norm",
    }

    def from_hf(self, config: HfConfig) -> ModelSpec:
        config.require_activation("activation_function", ("swiglu",))
        variants = "prenorm", "causal", "rotary_emb_interleaved", "rotary_emb_scale_base", "moe_every_n_layers"
        if found := [key for key in variants if config.values.get(key)]:
            raise StartupError(f"models with {found[0]} are not supported")
        if config.number("rotary_emb_fraction", 1) != 1:
            raise StartupError("models with a rotary_emb_fraction other than 1 are not supported")
        encoder = EncoderSpec(config.index("type_vocab_size"))
        return _spec(config, config.rope(), config.mlp().size, "layer_norm_eps", encoder)

    def ffn(self, g: Graph, stream: Buffer) -> None:
        g.mlp(stream, add_to=stream)
        g.layer_norm("layer_output_norm", stream)


def _spec(config: HfConfig | GgufConfig, rope: RopeSpec, size: int, eps_key: str, encoder: EncoderSpec) -> ModelSpec:
    return config.spec(
        [LayerSpec(config.attention(rope), MlpSpec(size))] * config.layer_count, eps_key, encoder=encoder
    )
