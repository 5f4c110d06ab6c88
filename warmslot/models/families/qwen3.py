"""Qwen3, dense or with experts. It norms each query and key head."""

from warmslot.errors import StartupError
from warmslot.kernels.ops import Buffer
from warmslot.models.families.qwen2 import Qwen2, switched_windows
from warmslot.models.graph import Graph
from warmslot.models.loaders.gguf.config import GgufConfig
from warmslot.models.loaders.hf.config import HfConfig
from warmslot.models.spec import LayerSpec, ModelSpec, attention_layers


def refuse_dense_layers(config: HfConfig) -> None:
    if config.items("mlp_only_layers", int) or config.index("decoder_sparse_step", 1) != 1:
        raise StartupError(
            "dense layers among those with experts (mlp_only_layers, decoder_sparse_step) are not supported"
        )


class Qwen3(Qwen2):
    architecture = "qwen3"
    hf_defaults = {"qwen3": {**Qwen2.hf_defaults["qwen2"], "head_dim": 128}}
    hf_names = {"score": "cls.output"}
    rerank_prompt = (  # as Qwen3-Reranker was trained
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
        'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
        "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
        "<Query>: {query}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )

    def mixer(self, g: Graph, stream: Buffer) -> None:
        g.project("attn_output", g.attention(g.norm("attn_norm", stream), head_norms=True), add_to=stream)


class Qwen3Moe(Qwen3):
    architecture = "qwen3moe"
    hf_defaults = {"qwen3_moe": Qwen2.hf_defaults["qwen2"]}

    def from_hf(self, config: HfConfig) -> ModelSpec:
        refuse_dense_layers(config)
        config.require_activation()
        experts = config.experts(renormalises=config.flag("norm_topk_prob"))
        return config.spec(attention_layers(config.attention(), experts, switched_windows(config, first=0)))

    def from_gguf(self, config: GgufConfig) -> ModelSpec:
        return config.spec([LayerSpec(config.attention(), config.experts())] * config.layer_count)
