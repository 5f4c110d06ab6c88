"""What the families with Mamba-2 layers share. To the kernels such a layer is linear attention."""

import math
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from warmslot.errors import StartupError
from warmslot.kernels.ops import Buffer
from warmslot.models.families.llama import Llama
from warmslot.models.graph import Graph
from warmslot.models.loaders.gguf.config import GgufConfig
from warmslot.models.loaders.hf.config import HfConfig
from warmslot.models.spec import LinearAttentionSpec, ModelSpec

if TYPE_CHECKING:
    from warmslot.models.loaders.table import TensorTable

_MODULES = {
    "in_proj": "ssm_in",
    "conv1d": "ssm_conv1d",
    "dt": "ssm_dt",
    "A_log": "ssm_a",
    "D": "ssm_d",
    "norm": "ssm_norm",
    "out_proj": "ssm_out",
}


def mamba_names(module: str) -> dict[str, str]:
    return {f"{module}.{part}": name for part, name in _MODULES.items()}


def hf_mamba(
    config: HfConfig, groups: int, state_size: int, heads: int, head_size: int, taps: int, eps: float
) -> LinearAttentionSpec:
    if config.values.get("time_step_limit", [0, math.inf]) not in (
        [0, math.inf],
        [0, {"__float__": "Infinity"}],
        [0, None],
    ):
        raise StartupError("Mamba layers with a time_step_limit are not supported")
    return LinearAttentionSpec(groups, state_size, heads, head_size, taps, is_mamba=True, norm_eps=eps)


def gguf_mamba(config: GgufConfig, eps: float) -> LinearAttentionSpec:
    groups, state_size, heads, taps = (
        config.count(f"ssm.{key}") for key in ("group_count", "state_size", "time_step_rank", "conv_kernel")
    )
    return LinearAttentionSpec(
        groups, state_size, heads, config.size("ssm.inner_size") // heads, taps, is_mamba=True, norm_eps=eps
    )


class WithMamba(Llama):
    """The base of the families in which some of Llama's mixers may be Mamba-2."""

    def arrange_hf(self, spec: ModelSpec, tensors: "TensorTable") -> None:
        """Gives a checkpoint's small tensors the names and values that they have in GGUF."""
        for name in ".ssm_a", ".ssm_d":
            tensors.rename(f"{name}.weight", name)
        tensors.convert(r"\.ssm_a$", lambda log_rate: -np.exp(log_rate))
        tensors.convert(r"ssm_conv1d\.weight$", lambda taps: taps.reshape(len(taps), -1))
        super().arrange_hf(spec, tensors)

    def split_fused(self, spec: ModelSpec, tensors: "TensorTable") -> None:
        """Mamba's channels are x, B and C. The kernels take C, B and x, as the queries, the keys and the values."""
        tensors.convert(r"\.(ssm_a|ssm_d|ssm_norm\.weight)$", np.ravel)
        for at, layer in enumerate(spec.layers):
            if isinstance(own := layer.mixer, LinearAttentionSpec):
                values, keys = own.value_heads * own.value_size, own.key_heads * own.key_size
                parts = {"attn_gate": values, "x": values, "b": keys, "c": keys, "ssm_alpha": own.value_heads}
                tensors.split(at, "ssm_in", parts)
                tensors.join(at, "cbx", "attn_qkv")
                tensors.convert(rf"blk\.{at}\.ssm_conv1d\.", partial(_in_our_order, values, keys))
        super().split_fused(spec, tensors)

    def mixer(self, g: Graph, stream: Buffer) -> None:
        if g.layer.kv == "recurrent":
            g.project("ssm_out", g.linear_attention(g.norm("attn_norm", stream)), add_to=stream)
        else:
            super().mixer(g, stream)


def _in_our_order(values: int, keys: int, channels: NDArray) -> NDArray:
    return np.concatenate(np.split(channels, [values, values + keys])[::-1])
