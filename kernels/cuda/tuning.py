"""Times the ways to launch a model's matmuls and attention on this GPU, and finds the fastest that changes no bit."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import torch

from warmslot.kernels import ops
from warmslot.kernels.cuda.attention.launching import AttentionKernel
from warmslot.kernels.cuda.lowering import Lowering
from warmslot.kernels.cuda.matmul.plans import FEW_TOKENS, Product, batch_sizes
from warmslot.kernels.cuda.runtime import device
from warmslot.kernels.cuda.runtime.choices import Choice
from warmslot.kernels.cuda.runtime.step_inputs import DECODE
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.layouts import WeightType
from warmslot.kernels.paging import PAGE_TOKENS, pages_for
from warmslot.kernels.ranks.spans import Spans
from warmslot.kernels.weights import Weight

LEAST_GAIN = 0.03
"""A plan must be this much faster than the default, so that noise does not choose."""

STREAMED_BYTES = 192 << 20
"""A matmul is timed on so many bytes of the model's matrices of its shape, since a step finds none in the L2 cache."""

MOST_MATRICES, MOST_STREAMS, MOST_ATTENDED_TOKENS = 16, 16, 4096

_NO_KV = KvShape.uniform(1, 1, 16)

Trials = Iterator[tuple[str, Choice]]


def choice_names(op_list: Sequence[ops.Op], kv: KvShape, limits: EngineLimits) -> set[str]:
    model = Lowering(op_list, kv, limits, False, device.without_memory, {})
    names = {each.choice_name(size) for _, each in model.products for size in batch_sizes(each.most_tokens)}
    return names | {name for name, (op, kernel) in model.attentions.items() if _is_tuned(op, kernel)}


def _is_tuned(op: ops.Attention, kernel: AttentionKernel) -> bool:
    """The trials run plain attention in f16."""
    is_plain = not (op.is_sparse or op.relative or kernel.heads.latent_size)
    return is_plain and kernel.more is None and len(kernel.plans()) > 1


def tune(
    op_list: Sequence[ops.Op], kv: KvShape, limits: EngineLimits, seconds: float = math.inf, repeats: int = 3
) -> dict[str, Choice]:
    """Returns a choice for each shape and size of batch that it got to. Each shape has an equal part of the time."""
    end, model = time.monotonic() + seconds, Lowering(op_list, kv, limits, False, device.without_memory, {})
    alike = defaultdict(list)
    for op, product in model.products:
        alike[product.name].append((op, product))
    attentions = [(name, op, kernel) for name, (op, kernel) in model.attentions.items() if _is_tuned(op, kernel)]
    shapes = [partial(_attention_trials, *each, kv, limits) for each in attentions]
    shapes += [partial(_matmul_trials, each) for each in alike.values()]
    choices = {}
    for done, trials in enumerate(shapes):
        now = time.monotonic()
        for name, choice in trials(repeats) if now < end else ():
            choices[name] = choice
            if time.monotonic() > now + (end - now) / (len(shapes) - done):
                break
    return choices


def seconds_of(run: Callable[[], object], repeats: int) -> float:
    """Returns the shortest of some runs, by the device's clock. They are queued at once, so that it never idles."""
    run()
    events = [device.Event()]
    for _ in range(repeats):
        run()
        events.append(device.Event())
    events[-1].wait()
    return min(end.seconds_since(start) for start, end in pairwise(events))


class _Bench:
    """Runs a few operations on random input, under one plan after another."""

    def __init__(self, op_list: Sequence[ops.Op], kv: KvShape, limits: EngineLimits, x: ops.Buffer, out: ops.Buffer):
        self.lowering = lowering = Lowering(op_list, kv, limits, False, device.zeros, {})
        self._out, self._count = lowering.storage.rows(out)[:, : out.width], len(op_list)
        lowering.storage.rows(x)[:, : x.width].normal_()
        for kernel in lowering.kernels:
            kernel.prepare()

    def step(self, batch: Sequence[SequenceChunk]) -> Callable[[], None]:
        device.Event().wait()  # a kernel may read its weights before the work ahead of it has ended
        [run] = self.lowering.calls(self.lowering.load(batch))
        return run

    def output(self, name: str, plan: tuple[int, ...], batch: Sequence[SequenceChunk]) -> torch.Tensor:
        """Leaves the plan as the choice of that name, and returns the bits of the rows that it computes."""
        self.lowering.choices[name] = Choice(plan, 0, 0)
        for _, product in self.lowering.products[:1]:
            for kernel in product.kernels:
                kernel.prepare()
        for memory in self._out, *self.lowering.storage.scratch.values():
            memory.fill_(math.nan)  # so that a plan cannot pass with what the one before has left
        self.step(batch)()
        return self._out[: self.lowering.loaded.rows].clone().view(torch.int32)

    def fastest(
        self, name: str, plans: Sequence[tuple[int, ...]], batch: Sequence[SequenceChunk], repeats: int
    ) -> Choice:
        """Times the plans whose output equals that of the first, which is the default."""
        times, expected = {}, None
        for plan in plans:
            found = self.output(name, plan, batch)
            expected = found if expected is None else expected
            if torch.equal(found, expected):
                times[plan] = seconds_of(self.step(batch), repeats) / self._count
        best, default = min(times, key=times.__getitem__), plans[0]
        chosen = best if times[best] < (1 - LEAST_GAIN) * times[default] else default
        return Choice(tuple(chosen), times[chosen], times[default])


def _matmul_bench(all_weights: Sequence[tuple[Weight, ...]], most_tokens: int, spans: Spans = ()) -> _Bench:
    x, out = ops.Buffer(all_weights[0][0].columns), ops.Buffer(sum(weight.rows for weight in all_weights[0]))
    op_list = [ops.Matmul(x, weights, out, spans=spans) for weights in all_weights]
    return _Bench(op_list, _NO_KV, EngineLimits(most_tokens, 1, most_tokens, 1), x, out)


def _rows(count: int) -> list[SequenceChunk]:
    return [SequenceChunk([0] * count, 0, [0] * pages_for(count))]


def _matmul_trials(alike: Sequence[tuple[ops.Matmul, Product]], repeats: int) -> Trials:
    """Takes the sizes that are powers of two first, in case time runs out."""
    most_tokens = max(product.most_tokens for _, product in alike)
    count = min(-(-STREAMED_BYTES // sum(part.data.nbytes for part in alike[0][1].parts)), MOST_MATRICES)
    bench = _matmul_bench([op.weights for op, _ in alike[:count]], most_tokens, alike[0][0].spans)
    bench.lowering.storage.upload(False)
    _, product = bench.lowering.products[0]
    for size in sorted(batch_sizes(most_tokens), key=lambda size: size.bit_count() > 1):
        name = product.choice_name(size)
        yield name, bench.fastest(name, product.plans(size), _rows(min(size, most_tokens)), repeats)


def require_equal_plans(weight: Weight, most_tokens: int) -> None:
    """Raises unless every plan gives a row the same bits, since a model's shapes may choose any."""
    bench = _matmul_bench([(weight,)], most_tokens)
    bench.lowering.storage.upload(False)
    (_, product), expected = bench.lowering.products[0], None
    for tokens in most_tokens, *FEW_TOKENS:
        for plan in product.plans(tokens):
            found = bench.output(product.choice_name(tokens), plan, _rows(tokens))
            expected = found if expected is None else expected
            if not torch.equal(found, expected[:tokens]):
                raise AssertionError(f"{tokens} tokens get other bits from {plan}")


def _attention_trials(
    name: str, op: ops.Attention, kernel: AttentionKernel, kv: KvShape, limits: EngineLimits, repeats: int
) -> Trials:
    streams = min(limits.sequences, MOST_STREAMS) if kernel.kind == DECODE else 1
    length, layer = (
        min(limits.context_tokens, MOST_ATTENDED_TOKENS),
        KvShape.uniform(1, *kv.heads(op.layer, op.sliding)),
    )
    tokens, pages = 1 if kernel.kind == DECODE else min(limits.batch_tokens, length), pages_for(length)
    qkv, out = ops.Buffer(op.qkv.width), ops.Buffer(op.out.width)
    sizes = replace(limits, sequences=streams, context_tokens=length, pages=streams * pages, states=0, draft_tokens=0)
    bench = _Bench([ops.Attention(qkv, 0, op.heads, out)], layer, sizes, qkv, out)
    blob = np.random.default_rng(0).standard_normal(PAGE_TOKENS * layer.token_bytes // 2).astype(np.float16)
    bench.lowering.pool.write_rows(0, 0, blob.tobytes(), 0)
    for page in range(1, sizes.pages):
        bench.lowering.pool.copy_page(0, page)
    batch = [SequenceChunk([0] * tokens, length - tokens, range(i * pages, (i + 1) * pages)) for i in range(streams)]
    yield name, bench.fastest(name, kernel.plans(), batch, repeats)


def bandwidths(rows: int, columns: int, repeats: int = 5) -> dict[str, float]:
    """Returns the bytes a second that a copy moves, and that a matmul of one token reads in such a matrix."""
    source, target = (device.zeros(rows, columns, dtype=torch.float16) for _ in range(2))
    found = {"copy": 2 * source.nbytes / seconds_of(partial(target.copy_, source), repeats)}
    kind: WeightType
    for kind in "f16", "q4_k":
        bench = _matmul_bench([(Weight(kind, rows, columns, lambda: np.zeros(0, np.uint8)),)], 1)  # it stays zeros
        [packed] = bench.lowering.storage.weights.values()
        found[f"matmul {kind}"] = packed.data.nbytes / seconds_of(bench.step(_rows(1)), repeats)
    return found
