"""Measures the CUDA engine on random weights in the shapes of real models, beside its peers, against its targets."""

import argparse
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from statistics import median
from typing import NamedTuple

import numpy as np
import torch

from benchmarks import gpu_peers
from benchmarks.gpu_models import Driver, as_hybrid, driving, llama, random_prompt, random_weights, with_experts
from warmslot.kernels import ops
from warmslot.kernels.cuda.runner import CudaRunner
from warmslot.kernels.cuda.runtime.device import DEVICE
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.kv_format import KvFormat
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.layouts import WeightType
from warmslot.kernels.paging import pages_for
from warmslot.kernels.sampler_io import SamplerInput
from warmslot.loading.builder import GPU_BATCH_TOKENS
from warmslot.loading.gpu import driver_release, open_gpu
from warmslot.models.architecture import build_ops, kv_shape
from warmslot.models.spec import ModelSpec, ModelWeights, MoeSpec


class Sizes(NamedTuple):
    model: ModelSpec = llama(32, 4096, 14336, 32, 8, 128, 128_256)
    streams: int = 32
    prompt_tokens: int = 64  # the length of each stream's prompt
    reply_tokens: int = 128
    attended_tokens: int = 8192
    attention_layers: int = 8
    prefill_tokens: int = 32_768
    batch_tokens: int = GPU_BATCH_TOKENS
    copy_bytes: int = 2 << 30
    repeats: int = 3
    hybrid: ModelSpec = as_hybrid(llama(64, 5120, 17408, 24, 4, 256, 248_320), 4, 16, 48, 128)
    mixture: ModelSpec = with_experts(llama(48, 2048, 0, 32, 4, 128, 151_936), MoeSpec(128, 8, 768))
    kv_formats: tuple[KvFormat, ...] = (KvFormat.of("q8_0", "q8_0"), KvFormat.of("kvarn4", "kvarn4", 1024))
    draft_tokens: int = 3
    mixture_type: WeightType = "q4_k"
    tuning_s: float = 20


TOY = Sizes(llama(1, 32, 32, 1, 1, 32, 32), 2, 1, 2, 3, 1, 3, 4, 1 << 16, 1)._replace(
    hybrid=as_hybrid(llama(2, 32, 32, 1, 1, 32, 32), 2, 1, 1, 32),
    mixture=with_experts(llama(1, 32, 0, 1, 1, 32, 32), MoeSpec(2, 1, 32)),
    kv_formats=(KvFormat.of("q8_0", "q4_0", 1),),
    draft_tokens=1,
    tuning_s=1,
    mixture_type="q4_1",  # its rows are too short for a superblock
)


class Row(NamedTuple):
    work: str
    measured: str
    ratio: float
    peer: str
    target: float

    def __str__(self) -> str:
        verdict = "met" if self.ratio >= self.target else "missed"
        return f"| {self.work} | {self.measured} | {self.ratio:.2f} of {self.peer} | {self.target:g} | {verdict} |"


def decode_rate(driver: Driver, sizes: Sizes, streams: int, presence_penalty: float = 0) -> float:
    """Returns all streams' tokens/s from the step in which the last began to reply. The host's work counts."""
    rates = []
    for _ in range(sizes.repeats + 1):
        for slot_id in range(streams):
            driver.begin(
                slot_id, random_prompt(sizes.model, sizes.prompt_tokens, slot_id), -1, presence_penalty=presence_penalty
            )
        while sum(output.token is not None for output in driver.engine.step()) < streams:
            pass
        started_at = time.perf_counter()
        tokens = sum(len(driver.engine.step()) for _ in range(sizes.reply_tokens))
        rates.append(tokens / (time.perf_counter() - started_at))
        assert tokens == streams * sizes.reply_tokens
        for slot_id in range(streams):
            driver.cancel(slot_id)
    return median(rates[1:])


def prefill_rate(driver: Driver, sizes: Sizes) -> float:
    """Returns the prompt's tokens/s, measured up to the first token of the reply."""
    prompt = random_prompt(sizes.model, sizes.prefill_tokens)

    def read() -> None:
        driver.begin(0, prompt, 1)
        *_, last = driver.outputs()
        assert last.token is not None and not last.cached_tokens

    return len(prompt) / gpu_peers.median_seconds(read, sizes.repeats)


def bytes_per_token(weights: ModelWeights, sizes: Sizes) -> float:
    """Returns the fewest bytes that one stream's step must move.

    That counts no embeddings, only the experts in use, the average KV, and a state both read and written.
    """
    kv, idle_bytes = kv_shape(weights.spec), float(weights.matrices["token_embd.weight"].nbytes)
    if experts := weights.spec.experts:
        expert_bytes = sum(matrix.nbytes for name, matrix in weights.matrices.items() if "_exps." in name)
        idle_bytes += expert_bytes * (1 - experts.used / experts.count)
    kv_bytes = (sizes.prompt_tokens + sizes.reply_tokens / 2) * kv.token_bytes
    return weights.nbytes - idle_bytes + kv_bytes + 2 * kv.recurrent_bytes


def attention_seconds(sizes: Sizes, kv_format: KvFormat) -> float:
    """Times decode attention by the device's clock. Unlike torch's figure, it includes RoPE and the KV write."""
    attention, length, rng = sizes.model.attention[0], sizes.attended_tokens, np.random.default_rng(0)
    qkv = ops.Buffer((attention.heads + 2 * attention.kv_heads) * attention.head_size)
    angles, out = ops.Buffer(attention.head_size), ops.Buffer(attention.heads * attention.head_size)
    op_list: list[ops.Op] = [ops.RopeAngles(np.array(attention.rope.frequencies, np.float32), 1.0, angles)]
    for layer in range(sizes.attention_layers):
        op_list += ops.RopeStore(qkv, angles, layer, attention.heads), ops.Attention(qkv, layer, attention.heads, out)
    limits = EngineLimits(sizes.batch_tokens, sizes.streams, length, sizes.streams * pages_for(length))
    tables = rng.permutation(limits.pages).reshape(sizes.streams, -1).tolist()
    noise = rng.standard_normal((sizes.batch_tokens, qkv.width), np.float32)
    kv = KvShape.uniform(sizes.attention_layers, attention.kv_heads, attention.head_size, format=kv_format)
    limits = replace(limits, states=sizes.streams * kv.has_state)
    with closing(CudaRunner(op_list, kv, limits)) as runner:
        for state, pages in enumerate(tables):
            for position in range(0, length, sizes.batch_tokens):
                runner.write(qkv, noise)
                tokens = [0] * min(sizes.batch_tokens, length - position)
                runner.run([SequenceChunk(tokens, position, pages, state=state)])
        seconds = []
        for _ in range(3 * sizes.repeats):
            runner.run([SequenceChunk([0], length - 2, pages, state=state) for state, pages in enumerate(tables)])
            seconds.append(runner.last_step_s)
    return median(seconds[1:])


def attention_rows(sizes: Sizes, bandwidth: float) -> Iterator[Row]:
    attention, layers = sizes.model.attention[0], sizes.attention_layers
    streams, length = sizes.streams, sizes.attended_tokens
    kv_bytes = layers * streams * length * 2 * attention.kv_heads * attention.head_size * 2
    plain_s = attention_seconds(sizes, KvFormat())
    fused_s = gpu_peers.attention_seconds(attention, layers, streams, length, sizes.repeats, DEVICE)
    ours, fused = kv_bytes / plain_s, kv_bytes / fused_s
    work, measured = f"Attention, {streams} sequences of {length:,} tokens", f"{ours / 1e9:,.0f} GB/s"
    yield Row(work, measured, ours / bandwidth, "copy bandwidth", 0.75)
    yield Row(work, measured, ours / fused, f"torch's fused attention ({fused / 1e9:,.0f} GB/s)", 1)
    for kv_format in sizes.kv_formats:
        quantised_s = attention_seconds(sizes, kv_format)
        yield Row(f"{work}, {kv_format}", f"{quantised_s * 1e3:,.2f} ms", plain_s / quantised_s, "the speed of f16", 1)


def eager_rates(sizes: Sizes) -> tuple[float, float]:
    """Returns eager torch's tokens/s in prefill and in decoding one stream."""
    context_tokens = max(sizes.prefill_tokens, sizes.prompt_tokens + sizes.reply_tokens)
    eager = gpu_peers.EagerLlama(random_weights(sizes.model, "bf16"), context_tokens, DEVICE)
    prompt = torch.tensor(random_prompt(sizes.model, sizes.prefill_tokens), device=DEVICE)
    prefill_s = gpu_peers.fused_seconds(lambda: eager.logits(prompt, 0), sizes.repeats)
    decode_s = gpu_peers.median_seconds(lambda: eager.decode(sizes.prompt_tokens, sizes.reply_tokens), sizes.repeats)
    return sizes.prefill_tokens / prefill_s, sizes.reply_tokens / decode_s


def model_rows(sizes: Sizes, bandwidth: float) -> Iterator[Row]:
    eager_prefill, eager_decode = eager_rates(sizes)
    # The first stream runs ahead by at most a step for each token that the others have to read.
    stream_tokens = (sizes.streams + 1) * sizes.prompt_tokens + sizes.reply_tokens + 3
    context_tokens = max(sizes.prefill_tokens + 1, stream_tokens)
    pages = max(pages_for(context_tokens), sizes.streams * pages_for(stream_tokens))
    limits = EngineLimits(sizes.batch_tokens, sizes.streams, context_tokens, pages)

    def prefill_row(driver: Driver, name: str, target: float) -> Row:
        rate, peer = prefill_rate(driver, sizes), f"torch in bf16 ({eager_prefill:,.0f} tokens/s)"
        work = f"Prefill of {sizes.prefill_tokens:,} tokens, {name}"
        return Row(work, f"{rate:,.0f} tokens/s", rate / eager_prefill, peer, target)

    for kind, name, share in ("bf16", "bf16", 0.8), ("q4_0", "Q4_0", 0.8):
        weights = random_weights(sizes.model, kind)
        with driving(weights, limits, tuning_s=sizes.tuning_s) as driver:
            one, many = decode_rate(driver, sizes, 1), decode_rate(driver, sizes, sizes.streams)
            work, measured = f"One stream, {name}", f"{one:,.1f} tokens/s"
            yield Row(work, measured, one * bytes_per_token(weights, sizes) / bandwidth, "copy bandwidth", share)
            if kind == "bf16":
                yield Row(work, measured, one / eager_decode, f"eager torch ({eager_decode:,.1f} tokens/s)", 1.5)
            yield Row(f"{sizes.streams} streams, {name}", f"{many:,.0f} tokens/s", many / one, "one stream", 20)
            if kind == "q4_0":
                rate = decode_rate(driver, sizes, sizes.streams, presence_penalty=1.5)
                work = f"{sizes.streams} streams with a presence penalty, {name}"
                yield Row(work, f"{rate:,.0f} tokens/s", rate / many, "the speed without", 0.95)
            yield prefill_row(driver, name, 0.5)
        with driving(weights, limits, fast_prefill=True) as driver:
            yield prefill_row(driver, f"{name}, --fast-prefill", 0.85)


def family_rows(sizes: Sizes, bandwidth: float) -> Iterator[Row]:
    context_tokens = 2 * sizes.prompt_tokens + sizes.reply_tokens + 3
    families: list[tuple[str, ModelSpec, WeightType]] = [
        ("27B hybrid, IQ4_NL", sizes.hybrid, "iq4_nl"),
        ("30B-A3B, Q4_K", sizes.mixture, sizes.mixture_type),
    ]
    for name, spec, kind in families:
        weights, states = random_weights(spec, kind), int(kv_shape(spec).has_state)
        limits = EngineLimits(sizes.batch_tokens, 1, context_tokens, pages_for(context_tokens), states)
        with driving(weights, limits, tuning_s=sizes.tuning_s) as driver:
            rate = decode_rate(driver, sizes._replace(model=spec), 1)
        ratio = rate * bytes_per_token(weights, sizes) / bandwidth
        yield Row(f"One stream, {name}", f"{rate:,.1f} tokens/s", ratio, "copy bandwidth", 0.5)


def draft_rows(sizes: Sizes, bandwidth: float) -> Iterator[Row]:
    """Times steps by the device's clock. Every draft is accepted, so the recurrent layers replay them all."""
    weights, most, steps = random_weights(sizes.hybrid, "iq4_nl"), sizes.draft_tokens, 2 * sizes.repeats
    context_tokens = steps * (most + 2)
    limits, seconds = EngineLimits(1 + most, 1, context_tokens, pages_for(context_tokens), 1, most), []
    with closing(CudaRunner(build_ops(weights), kv_shape(sizes.hybrid), limits)) as runner:
        position, pages = 0, range(limits.pages)
        for drafts in [0] * steps + [most] * steps:
            checks = [SamplerInput()] * drafts
            runner.run([SequenceChunk([1] * (1 + drafts), position, pages, SamplerInput(), checks=checks)])
            position += 1 + drafts
            seconds.append(runner.last_step_s)
    plain_s, checking_s = median(seconds[1:steps]), median(seconds[steps + 1 :])
    work, measured = f"A step that checks {most} drafts, 27B hybrid, IQ4_NL", f"{checking_s * 1e3:,.2f} ms"
    yield Row(work, measured, plain_s / checking_s, "the speed of one without", 0.85)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="sizes for the simulator, whose figures mean nothing")
    sizes = TOY if parser.parse_args().toy else Sizes()
    gpu = open_gpu()
    bandwidth = gpu_peers.copy_bytes_per_s(sizes.copy_bytes, sizes.repeats, DEVICE)
    print(f"{gpu.name}; driver {driver_release()}; torch {torch.__version__}; a copy moves {bandwidth / 1e9:,.0f} GB/s")
    print("\n| Work | Measured | Ratio | Target on an H100 | |\n|---|---|---|---|---|", flush=True)
    for rows in attention_rows, model_rows, family_rows, draft_rows:
        for row in rows(sizes, bandwidth):
            print(row, flush=True)


if __name__ == "__main__":
    main()
