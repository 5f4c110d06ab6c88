"""The baselines for the CUDA kernels: a memory copy, the same model in eager torch, and torch's fused attention."""

import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from statistics import median

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from warmslot.models.spec import AttentionSpec, ModelWeights


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    """Times the work by the host's clock, up to the end of what it queued. A warm-up call is not counted."""
    seconds = []
    for _ in range(repeats + 1):
        started_at = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started_at)
    return median(seconds[1:])


def fused_seconds(work: Callable[[], object], repeats: int) -> float:
    """Times the work with whichever of torch's fused attention kernels is quickest at it."""
    seconds = []
    for backend in SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION:
        with sdpa_kernel(backend), warnings.catch_warnings(action="ignore"), suppress(RuntimeError):  # unsuited
            seconds.append(median_seconds(work, repeats))
    if not seconds:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return median_seconds(work, repeats)  # raises the cause
    return min(seconds)


def copy_bytes_per_s(size: int, repeats: int, device: torch.device) -> float:
    """Measures a copy's bandwidth, counting both the bytes read and the bytes written."""
    source = torch.randint(256, (size,), dtype=torch.uint8, device=device)
    target, copies = torch.empty_like(source), 16
    return 2 * size * copies / median_seconds(lambda: [target.copy_(source) for _ in range(copies)], repeats)


def attention_seconds(
    attention: AttentionSpec, layers: int, sequences: int, length: int, repeats: int, device: torch.device
) -> float:
    """Times one query of each sequence over unpaged f16 keys and values, in each of the layers."""

    def noise(heads: int, tokens: int) -> torch.Tensor:
        return torch.randn(sequences, heads, tokens, attention.head_size, dtype=torch.float16, device=device)

    queries = noise(attention.heads, 1)
    caches = [(noise(attention.kv_heads, length), noise(attention.kv_heads, length)) for _ in range(layers)]
    attend = functional.scaled_dot_product_attention
    return fused_seconds(lambda: [attend(queries, *cache, enable_gqa=True) for cache in caches], repeats)


class EagerLlama:
    """A Llama in eager torch and bf16, with stacked projections and a KV cache that is allocated once."""

    def __init__(self, weights: ModelWeights, context_tokens: int, device: torch.device) -> None:
        def matrix(*names: str) -> torch.Tensor:
            parts = (torch.from_numpy(weights.matrices[f"{name}.weight"].read()) for name in names)
            return torch.cat([part.to(device).view(torch.bfloat16) for part in parts])

        self._attention = attention = weights.spec.attention[0]
        self._eps, layers = weights.spec.norm_eps, len(weights.spec.layers)
        self._norms = {name: torch.tensor(v).to(device, torch.bfloat16) for name, v in weights.vectors.items()}
        self._embeddings, self._head = matrix("token_embd"), matrix("output")
        groups = ["attn_q", "attn_k", "attn_v"], ["attn_output"], ["ffn_gate", "ffn_up"], ["ffn_down"]
        self._blocks = [[matrix(*(f"blk.{i}.{n}" for n in names)) for names in groups] for i in range(layers)]
        shape = layers, 2, 1, attention.kv_heads, context_tokens, attention.head_size
        self._cache = torch.zeros(shape, dtype=torch.bfloat16, device=device)
        angles = torch.arange(context_tokens)[:, None] * torch.tensor(attention.rope.frequencies)
        self._cos = torch.cat([angles.cos(), angles.cos()], 1).to(device, torch.bfloat16)
        self._sin = torch.cat([-angles.sin(), angles.sin()], 1).to(device, torch.bfloat16)

    @torch.inference_mode()
    def logits(self, tokens: torch.Tensor, position: int) -> torch.Tensor:
        """Returns the last token's logits. Several tokens at once must begin the sequence."""
        x = self._embeddings[tokens]
        for layer, (qkv, output, gate_up, down) in enumerate(self._blocks):
            heads = functional.linear(self._norm(x, f"blk.{layer}.attn_norm"), qkv)
            x = x + functional.linear(self._attend(heads, layer, position), output)
            gate, up = functional.linear(self._norm(x, f"blk.{layer}.ffn_norm"), gate_up).chunk(2, -1)
            x = x + functional.linear(functional.silu(gate) * up, down)
        return functional.linear(self._norm(x[-1:], "output_norm"), self._head)[0]

    def decode(self, position: int, count: int) -> None:
        """Decodes greedily after what the cache holds. The host sees each token, as a server must."""
        token = self._head.new_zeros(1, dtype=torch.int64)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # cuDNN would make a plan for each new length
            for offset in range(count):
                token = self.logits(token, position + offset).argmax()[None]
                token.item()

    def _norm(self, x: torch.Tensor, name: str) -> torch.Tensor:
        return functional.rms_norm(x, x.shape[-1:], self._norms[f"{name}.weight"], self._eps)

    def _attend(self, qkv: torch.Tensor, layer: int, position: int) -> torch.Tensor:
        attention, end = self._attention, position + len(qkv)
        heads = qkv.unflatten(1, (-1, attention.head_size)).transpose(0, 1)[None]
        turning, values = heads.split([attention.heads + attention.kv_heads, attention.kv_heads], 1)
        turned = (
            turning * self._cos[position:end] + turning.roll(attention.head_size // 2, -1) * self._sin[position:end]
        )
        queries, keys = turned.split([attention.heads, attention.kv_heads], 1)
        all_keys, all_values = self._cache[layer, :, :, :, :end]
        all_keys[:, :, position:], all_values[:, :, position:] = keys, values
        mixed = functional.scaled_dot_product_attention(
            queries, all_keys, all_values, is_causal=len(qkv) > 1, enable_gqa=True
        )
        return mixed[0].transpose(0, 1).flatten(1)
