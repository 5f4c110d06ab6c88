"""Random models of any size, made in a moment, and an engine to run them on without a server."""

import itertools
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache

import numpy as np
from numpy.typing import NDArray

from warmslot.engine.engine import Engine
from warmslot.engine.leases import Lease
from warmslot.engine.loading import load_engine
from warmslot.jobs import Job, Output, Sampling
from warmslot.kernels.interface import Capacity
from warmslot.kernels.weights import BLOCK, Weight, WeightType
from warmslot.models.config import ModelConfig, ModelWeights
from warmslot.settings import Settings

_DISTINCT_BLOCKS = 65_537  # a prime, so that rows which repeat them still differ


def llama(layers: int, hidden: int, ffn: int, heads: int, kv_heads: int, head_size: int, vocab: int) -> ModelConfig:
    frequencies = tuple(500_000.0 ** -(np.arange(0, head_size, 2) / head_size))
    sizes = layers, hidden, ffn, heads, kv_heads, head_size, vocab
    return ModelConfig("llama", *sizes, 1 << 20, 1e-5, frequencies, 1.0, (0,) * layers)


def _random_blocks(kind: WeightType, deviation: float) -> NDArray[np.uint8]:
    rng = np.random.default_rng(0)
    if kind == "bf16":
        values = rng.standard_normal((_DISTINCT_BLOCKS, BLOCK), np.float32) * np.float32(deviation)
        return (values.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
    assert kind == "q4_0"
    scales = rng.choice([-1, 1], (_DISTINCT_BLOCKS, 1)) * deviation / 4.6  # of evenly spread nibbles
    nibbles = rng.integers(256, size=(_DISTINCT_BLOCKS, BLOCK // 2), dtype=np.uint8)
    return np.hstack([scales.astype(np.float16).view(np.uint8), nibbles])


def random_weights(config: ModelConfig, kind: WeightType) -> ModelWeights:
    """Matrices of one shape are overlapping views of one array on the host. On a device each has memory of its own."""
    hidden, ffn, queries, keys = config.hidden_size, config.ffn_size, config.heads, config.kv_heads
    queries, keys = queries * config.head_size, keys * config.head_size
    block = {"attn_q": (queries, hidden), "attn_k": (keys, hidden), "attn_v": (keys, hidden)}
    block |= {"attn_output": (hidden, queries), "ffn_gate": (ffn, hidden), "ffn_up": (ffn, hidden)}
    block |= {"ffn_down": (hidden, ffn)}
    shapes = dict.fromkeys(["token_embd", "output"], (config.vocab_size, hidden))
    shapes |= {f"blk.{layer}.{name}": shape for layer in range(config.layers) for name, shape in block.items()}

    @cache
    def rows_of(rows: int, columns: int) -> NDArray[np.uint8]:
        blocks = _random_blocks(kind, columns**-0.5)
        return np.resize(blocks, (rows + len(shapes), columns // BLOCK * blocks.shape[1]))

    def weight(first: int, rows: int, columns: int) -> Weight:
        return Weight(kind, rows, columns, lambda: rows_of(rows, columns)[first : first + rows])

    matrices = {f"{name}.weight": weight(first, *shape) for first, (name, shape) in enumerate(shapes.items())}
    norms = ["output_norm", *(f"blk.{i}.{part}_norm" for i in range(config.layers) for part in ("attn", "ffn"))]
    return ModelWeights(config, matrices, {f"{name}.weight": np.ones(hidden, np.float32) for name in norms})


def random_prompt(config: ModelConfig, length: int, seed: int = 0) -> list[int]:
    return np.random.default_rng(seed).integers(config.vocab_size, size=length).tolist()


class Driver:
    """Plays the slots, and readers who never lag."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._ids = itertools.count()
        self._leases: dict[int, Lease] = {}

    def begin(
        self, slot_id: int, prompt: list[int], max_tokens: int, cached: bool = False, logprobs: int | None = None
    ) -> int:
        """Answers with the job's id. It samples with the server's default chain."""
        job = Job(
            next(self._ids), prompt, Sampling(seed=len(prompt)), max_tokens, top_logprobs=logprobs, cache_prompt=cached
        )
        self._leases[slot_id] = Lease(slot_id, 0, job.id)
        self.engine.begin(self._leases[slot_id], job)
        self.engine.acknowledge(job.id, 1 << 30)
        return job.id

    def cancel(self, slot_id: int) -> None:
        self.engine.end(self._leases.pop(slot_id), 0)

    def outputs(self) -> Iterator[Output]:
        """Steps the engine for as long as they are taken, or until every job has finished."""
        return itertools.chain.from_iterable(iter(self.engine.step, []))


@contextmanager
def driving(weights: ModelWeights, capacity: Capacity, fast_prefill: bool = False, ram_mb: int = 0) -> Iterator[Driver]:
    settings = Settings(device="cuda", fast_prefill=fast_prefill, cache_ram_mb=ram_mb)
    with closing(load_engine(weights, capacity, settings)) as engine:
        yield Driver(engine)
