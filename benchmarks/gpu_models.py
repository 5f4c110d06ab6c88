"""Makes random models of any size quickly, and drives an engine on them without a server."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from warmslot.engine.engine import Engine
from warmslot.engine.messages import Lease
from warmslot.kernels.interface import EngineLimits
from warmslot.kernels.layouts import BLOCK, LAYOUTS, WeightType, bytes_of
from warmslot.kernels.reference.comparisons.backend import random_codebook, random_weight
from warmslot.kernels.weights import Weight
from warmslot.loading.builder import load_engine
from warmslot.models.architecture import build_ops, expected_tensors, kv_shape
from warmslot.models.drafter_graphs import completed_head, head_spec
from warmslot.models.spec import (
    AttentionSpec,
    LayerSpec,
    LinearAttentionSpec,
    MlpSpec,
    ModelSpec,
    ModelWeights,
    MoeSpec,
    RopeSpec,
)
from warmslot.requests import EngineOutput, EngineRequest, SamplingParams
from warmslot.settings import Rank, Settings

_DISTINCT_BLOCKS = 65_537  # a prime, so that rows which repeat them still differ


def llama(layers: int, hidden: int, ffn: int, heads: int, kv_heads: int, head_size: int, vocab: int) -> ModelSpec:
    frequencies = tuple(500_000.0 ** -(np.arange(0, head_size, 2) / head_size))
    layer = LayerSpec(AttentionSpec(heads, kv_heads, head_size, RopeSpec(frequencies)), MlpSpec(ffn))
    return ModelSpec("llama", (layer,) * layers, hidden, vocab, 1 << 20, 1e-5)


def with_experts(spec: ModelSpec, experts: MoeSpec, architecture: str = "qwen3moe") -> ModelSpec:
    return replace(spec, architecture=architecture, layers=tuple(replace(each, ffn=experts) for each in spec.layers))


def as_hybrid(spec: ModelSpec, period: int, key_heads: int, value_heads: int, size: int) -> ModelSpec:
    """Makes it a Qwen3.5: every `period`-th layer has attention, which rotates a quarter of each head."""
    frequencies = spec.attention[0].rope.frequencies[::4]
    spec = spec.with_attention(rope=RopeSpec(frequencies, axes=tuple(pair % 3 for pair in range(len(frequencies)))))
    delta_net = LinearAttentionSpec(key_heads, size, value_heads, size, 4)
    layers = (replace(layer, mixer=delta_net) if at % period else layer for at, layer in enumerate(spec.layers, 1))
    return replace(spec, architecture="qwen35", layers=tuple(layers))


def _random_rows(kind: WeightType, rows: int, columns: int) -> NDArray[np.uint8]:
    """Returns rows that repeat a few random blocks."""
    block_columns = LAYOUTS[kind].columns if kind in LAYOUTS else BLOCK
    distinct_rows = min(rows, -(-_DISTINCT_BLOCKS * block_columns // columns))
    distinct, _ = random_weight(np.random.default_rng(0), kind, distinct_rows, columns).read_apart()
    blocks = distinct.reshape(-1, bytes_of(kind, block_columns))[:_DISTINCT_BLOCKS]
    return np.resize(blocks, (rows, distinct.shape[1]))


def _from_row(first: int, rows: int, read: Callable[[], NDArray[np.uint8]]) -> NDArray[np.uint8]:
    return read()[first:][:rows]


def _random_vector(name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
    if "norm" in name:
        return np.ones(shape, np.float32)
    values = np.random.default_rng(0).standard_normal(shape, np.float32) / np.float32(2)
    return -np.abs(values) if name.endswith("ssm_a") else values


def random_weights(spec: ModelSpec, kind: WeightType, is_shared: bool = True) -> ModelWeights:
    """Matrices of one shape are overlapping views of one array on the host. On a device each has memory of its own.

    Unless that array `is_shared`, each read makes it anew, and the weights can be sent to another process.
    """
    expected = expected_tensors(spec)
    shapes = {name: info.shape for name, info in expected.items() if info.is_required or name == "output.weight"}
    codebook = random_codebook(LAYOUTS[kind]) if kind in LAYOUTS else None
    made = cache(_random_rows) if is_shared else _random_rows

    def weight(first: int, shape: tuple[int, ...]) -> Weight:
        rows, columns = math.prod(shape[:-1]), shape[-1]
        read = partial(_from_row, first, rows, partial(made, kind, rows + len(shapes), columns))
        return Weight(kind, rows, columns, read, codebook=codebook)

    matrices = {name: weight(i, shape) for i, (name, shape) in enumerate(shapes.items()) if expected[name].is_matrix}
    vectors = {name: _random_vector(name, shape) for name, shape in shapes.items() if name not in matrices}
    return ModelWeights(spec, matrices, vectors)


def with_head(model: ModelWeights, kind: WeightType) -> ModelWeights:
    """Returns the model with an MTP head of random weights."""
    own = random_weights(head_spec(model.spec), kind)
    block = {name: matrix for name, matrix in own.matrices.items() if name.startswith("blk.")}
    return replace(model, drafter=completed_head(replace(own, matrices=block), model))


def random_prompt(spec: ModelSpec, length: int, seed: int = 0) -> list[int]:
    return np.random.default_rng(seed).integers(spec.vocab_size, size=length).tolist()


class Driver:
    """Drives an engine in place of the slot actors, and of clients that read every token at once."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._ids = itertools.count()
        self._leases: dict[int, Lease] = {}

    def begin(
        self,
        slot_id: int,
        prompt: list[int],
        tokens: int,
        cached: bool = False,
        logprobs: int | None = None,
        presence_penalty: float = 0,
    ) -> int:
        """Starts a request for up to this many tokens with the server's default sampler chain, and returns its id."""
        sampling = SamplingParams(seed=len(prompt), presence_penalty=presence_penalty)
        request = EngineRequest(next(self._ids), prompt, sampling, tokens, top_logprobs=logprobs, cache_prompt=cached)
        self._leases[slot_id] = Lease(slot_id, 0, request.id)
        self.engine.begin(self._leases[slot_id], request)
        self.engine.acknowledge(request.id, 1 << 30)
        return request.id

    def cancel(self, slot_id: int) -> None:
        self.engine.end(self._leases.pop(slot_id), 0)

    def outputs(self) -> Iterator[EngineOutput]:
        """Steps the engine for as long as its outputs are taken, or until every request has finished."""
        return itertools.chain.from_iterable(iter(self.engine.step, []))


@contextmanager
def driving(
    weights: ModelWeights, limits: EngineLimits, fast_prefill: bool = False, ram_mb: int = 0, tuning_s: float = 0
) -> Iterator[Driver]:
    """Given `tuning_s`, it first tunes the kernels for so long, as a server's first start does."""
    settings = Settings.of(device="cuda", fast_prefill=fast_prefill, cache_ram_mb=ram_mb)
    if tuning_s:
        from warmslot.kernels.cuda.tuning import tune

        choices = tune(build_ops(weights), kv_shape(weights.spec), limits, tuning_s)
        rank = Rank(range(len(weights.spec.layers)), choices=tuple(choices.items()))
        settings = settings.updated(ranks=(rank,))
    with closing(load_engine(weights, limits, settings)) as engine:
        yield Driver(engine)
