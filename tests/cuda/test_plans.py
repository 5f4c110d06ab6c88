"""The ways to launch a matmul or attention: none changes a bit, the defaults fill the GPU, and the tuner picks."""

from contextlib import closing

import numpy as np
import pytest

from benchmarks.gpu_models import llama, random_weights
from tests.cuda.parts import CUDA
from warmslot.kernels import ops
from warmslot.kernels.cuda import tuning
from warmslot.kernels.cuda.attention import launching, paged
from warmslot.kernels.cuda.attention.tiles import HEAD_CLASSES
from warmslot.kernels.cuda.kv_quant import attention as quantised
from warmslot.kernels.cuda.lowering import Lowering
from warmslot.kernels.cuda.matmul import plans
from warmslot.kernels.cuda.runner import CudaRunner
from warmslot.kernels.cuda.runtime import device, primitives, step_inputs, switches
from warmslot.kernels.cuda.runtime.choices import Choice
from warmslot.kernels.cuda.runtime.compiler import SIMULATED
from warmslot.kernels.cuda.runtime.step_inputs import DECODE, PREFILL
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.layouts import LAYOUTS
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.kernels.reference.comparisons import decoder, operations
from warmslot.kernels.reference.comparisons.backend import floats, random_weight
from warmslot.kernels.reference.comparisons.decoder import Shape
from warmslot.kernels.reference.comparisons.moe import Mixture
from warmslot.kernels.reference.comparisons.operations import Heads
from warmslot.kernels.sampler_io import SamplerInput
from warmslot.models.architecture import build_ops, kv_shape

IN_EVERY_TILE = ["q4_k", "iq4_xs", "iq1_s"] if SIMULATED else list(LAYOUTS)
"""The first has its sub-scales in its fragments, the second in its head, and the third has a codebook."""

LLAMA_8B, SMALL = llama(32, 4096, 14336, 32, 8, 128, 128_256), llama(1, 32, 32, 1, 1, 32, 32)


@pytest.fixture
def card(monkeypatch):
    def describe(multiprocessors, shared_kb):
        monkeypatch.setattr(device, "multiprocessors", lambda: multiprocessors)
        monkeypatch.setattr(device, "shared_bytes_per_block", lambda: shared_kb << 10)

    return describe


@pytest.fixture
def roomy(card):
    if SIMULATED:
        card(2, 227)


def first_rows_by_plan(kind, rows, columns, counts, is_wanted=lambda plan: True):
    rng, x, out = np.random.default_rng(0), ops.Buffer(columns), ops.Buffer(rows)
    op_list, values = [ops.Matmul(x, (random_weight(rng, kind, rows, columns),), out)], floats(rng, counts[-1], columns)
    found = {}
    with CUDA.references(op_list, operations.room_for(counts[-1])) as pair:
        lowering = pair.tested._lowering
        [(_, product)] = lowering.products
        for count in counts:
            for plan in filter(is_wanted, product.plans(count)):
                if plan not in found:
                    lowering.choices[product.choice_name(count)] = Choice(plan, 0, 0)
                    pair.tested._calls.cache_clear()
                    for kernel in product.kernels:
                        kernel.prepare()
                    pair.compare(operations.blank_batch(count), {x: values[:count]}, out, operations.F16_TOLERANCE)
                    found[plan] = pair.tested.read(out, 1).tobytes()
    return found


@pytest.mark.parametrize("kind", IN_EVERY_TILE)
def test_a_product_has_the_same_bits_in_every_tile(roomy, kind):
    found = first_rows_by_plan(kind, 19, 256 if SIMULATED else 4352, (1, 9, 65))
    assert {plan.tile for plan in found} >= {plans.SMALL, plans.MEDIUM, plans.LARGE} and len(set(found.values())) == 1


def test_a_block_that_adds_its_own_splits_gives_the_bits_of_separate_partials(roomy):
    """The product has a whole tile of each size, and an edge."""
    found = first_rows_by_plan("q4_0", 260, 288, (1, 128), lambda plan: plan.has_all_buffers and plan.tile != 1)
    assert {plan.partials for plan in found} == {1, 2} and len(found) == 6 and len(set(found.values())) == 1


@pytest.mark.parametrize("size", [16, 128, 144, 512])
def test_attention_has_the_same_bits_in_both_kernels_under_every_plan(roomy, monkeypatch, size):
    rng, found = np.random.default_rng(0), []
    op_list, kv, qkv, out = operations.attention_ops(rng, Heads(7, 1, size))
    blob, values = (
        floats(rng, PAGE_TOKENS * kv.token_bytes // 2).astype(np.float16).tobytes(),
        floats(rng, 10, qkv.width),
    )
    for kind in DECODE, PREFILL:
        monkeypatch.setattr(step_inputs, "MAX_DECODE_TOKENS", 0 if kind == PREFILL else 64)
        kernel = launching.f16_kernel(size, kind)
        for plan in kernel.plans()[:: 1 + (kind == DECODE)]:
            choices = {f"{kernel.kernel.name}, 7 heads on 1": Choice(plan, 0, 0)}
            with closing(CudaRunner(op_list, kv, EngineLimits(10, 1, 128, 2), choices=choices)) as runner:
                assert choices.keys() <= runner._lowering.attentions.keys()
                runner.write_rows(1, 0, blob)
                runner.write(qkv, values)
                runner.run([SequenceChunk([0] * 10, 60, [1, 0])])
                found.append(runner.read(out, 10).tobytes())
    assert len(found) >= 2 + 2 * SIMULATED and len(set(found)) == 1


@pytest.mark.skipif(not SIMULATED, reason="it counts calls of the simulator's mma")
@pytest.mark.parametrize("size", [256, 512])
@pytest.mark.parametrize("most_decoded", [0, 64], ids=["prefill", "decode"])
def test_no_product_of_a_wide_head_is_computed_twice(monkeypatch, size, most_decoded):
    """One token has 128 queries and 64 keys. An mma takes 16 queries, 8 keys and 16 channels, of scores or values."""
    calls, mma = [], primitives.mma_f16
    monkeypatch.setattr(primitives, "mma_f16", lambda *operands: calls.append(None) or mma(*operands))
    monkeypatch.setattr(step_inputs, "MAX_DECODE_TOKENS", most_decoded)
    qkv, out = ops.Buffer(130 * size), ops.Buffer(128 * size)
    op_list, kv = [ops.Attention(qkv, 0, 128, out)], KvShape.uniform(1, 1, size)
    with closing(CudaRunner(op_list, kv, EngineLimits(1, 1, 64, 1))) as runner:
        runner.run([SequenceChunk([0], 63, [0])])
    assert len(calls) == 2 * (128 // 16) * (64 // 8) * (size // 16)


@pytest.mark.parametrize("heads", HEAD_CLASSES, ids=str)
def test_attention_fits_64_kb_and_decodes_with_eight_warps_in_99(card, heads):
    card(128, 99)
    assert launching.f16_kernel(heads.size, DECODE).plans()[0].resident * paged.BLOCK_WARPS[DECODE] >= 8
    assert launching.f16_kernel(heads.size, PREFILL).plans()[0].buffers == 2
    for kind in DECODE, PREFILL:
        widest = [quantised.variant(heads, kind, each, each, "f16", False) for each in ("q8_0", "kvarn8")]
        assert max(each.kernel.shared_bytes for each in [launching.f16_kernel(heads.size, kind), *widest]) <= 64 << 10


def products_of_8b(choices):
    model = build_ops(random_weights(LLAMA_8B, "q4_k")), kv_shape(LLAMA_8B), EngineLimits(2048, 4, 4096, 1)
    lowering = Lowering(*model, False, device.without_memory, {}, choices=choices)
    return [product for op, product in lowering.products if not op.out.sampled_only]


def test_splits_follow_the_number_of_blocks(card):
    """The down projection has 16 blocks of the widest tile for each 128 tokens."""
    card(132, 227)
    down = products_of_8b({})[3]
    assert down.plan(256) == (plans.WIDE, 1, 4) and down.plan(1024) == (plans.WIDE, 1, 2)
    card(32, 99)
    assert products_of_8b({})[3].plan(256) == (plans.WIDE, 1, 2)


def test_steps_are_sized_in_whole_waves_or_by_the_tuners_times(card):
    card(132, 227)
    products = products_of_8b({})
    sizes = plans.step_sizes(products, {})
    assert {512, 1024, 2048} <= set(sizes) and 1152 not in sizes
    seconds = {size: size * (1 if size in (128, 640) else 2) for size in plans.batch_sizes(2048)}
    timed = {each.choice_name(size): Choice((), seconds[size], 0) for each in products for size in seconds}
    assert plans.step_sizes(products, timed) == [128, 640]


def test_a_recorded_plan_that_does_not_suit_is_ignored(card):
    card(132, 227)
    default = (down := products_of_8b({})[3]).plan(8)
    for recorded, expected in ((0, 0, 2), (0, 0, 2)), ((0, 1, 9), default), ((), default):
        assert products_of_8b({down.choice_name(8): Choice(recorded, 0, 0)})[3].plan(8) == expected


def test_the_plainest_tiles_change_no_bit(monkeypatch):
    mixture = Mixture(("q4_0", "q4_0", "q4_0"), 2, 1, 32, 32)
    op_list, kv, logits = decoder.decoder_ops(Shape("q4_0", Heads(2, 1, 16), 32, 32, 2, mixture=mixture))
    found = []
    for value in "0", "1":
        monkeypatch.setenv(switches.PLAIN_TILES, value)
        with closing(CudaRunner(op_list, kv, EngineLimits(16, 1, 16, 1))) as runner:
            runner.run([SequenceChunk(range(16), 0, [0], SamplerInput())])
            found.append((runner.read(logits, 1).tobytes(), {kernel.name for kernel in runner._lowering.kernels}))
    assert found[0][0] == found[1][0] and found[0][1] - found[1][1] == {"matmul q4_0 32", "expert_matmul q4_0 64"}


def test_the_doctor_notices_a_plan_with_other_bits(monkeypatch):
    weight, multiply = random_weight(np.random.default_rng(0), "q4_0", 16, 32), plans.Product.multiply
    tuning.require_equal_plans(weight, 64)

    def faulty(product, part, x, tokens, out, stride):
        multiply(product, part, x, tokens, out, stride)
        if product.plan(tokens).tile == plans.LARGE:
            out[:1].add_(1e-6)

    monkeypatch.setenv(switches.NO_GRAPHS, "1")
    monkeypatch.setattr(plans.Product, "multiply", faulty)
    with pytest.raises(AssertionError, match=r"64 tokens get other bits from Plan\(tile=2"):
        tuning.require_equal_plans(weight, 64)


def small_model():
    return build_ops(random_weights(SMALL, "q4_0")), kv_shape(SMALL), EngineLimits(9, 1, 64, 1)


def test_the_tuner_takes_the_fastest_plan_of_those_with_the_defaults_output(roomy, monkeypatch):
    launched, multiply = [], plans.Product.multiply
    seconds = {(1, 1, 1): 1.0, (1, 0, 1): 0.1, (0, 1, 1): 0.5, (0, 0, 1): 0.49}

    def faulty(product, part, x, tokens, *others):
        launched.append(plan := product.plan(tokens))
        if plan != (1, 0, 1):
            multiply(product, part, x, tokens, *others)

    monkeypatch.setattr(plans.Product, "multiply", faulty)
    monkeypatch.setattr(tuning, "seconds_of", lambda run, repeats: seconds[launched[-1]] if launched else 1.0)
    choices = tuning.tune(*small_model())
    assert choices.keys() == tuning.choice_names(*small_model()) and any("attend" in name for name in choices)
    assert choices["matmul q4_0:96 x 32, 32 tokens"] == Choice((0, 0, 1), 0.49, 1.0)
    assert choices["matmul q4_0:96 x 32, 8 tokens"] == Choice((0, 1, 1), 0.5, 0.5)  # the other gains too little


def test_the_tuner_shares_its_time_among_the_shapes(monkeypatch):
    clock = [0.0]

    def fastest(*_):
        clock[0] += 1
        return Choice((), 1, 1)

    monkeypatch.setattr(tuning._Bench, "fastest", fastest)
    monkeypatch.setattr(tuning, "time", type("Time", (), {"monotonic": lambda: clock[0]}))
    op_list, kv, _ = small_model()
    model = op_list, kv, EngineLimits(2048, 1, 64, 1)
    found = tuning.tune(*model, seconds=12)
    assert clock[0] <= 13 and {name.split(",")[0] for name in found} == {
        name.split(",")[0] for name in tuning.choice_names(*model)
    }
