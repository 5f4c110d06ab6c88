"""What the runner launches, allocates and waits for."""

import random
import threading
from collections import Counter
from contextlib import closing
from dataclasses import replace
from unittest.mock import Mock

import pytest

from benchmarks.gpu_models import llama, random_weights, with_experts
from tests.cuda.parts import FAST
from warmslot.doctor.preflight import preflight
from warmslot.errors import StartupError
from warmslot.kernels import ops
from warmslot.kernels.cuda import fast_prefill
from warmslot.kernels.cuda.runner import MOST_GRAPHS, CudaRunner, device_bytes
from warmslot.kernels.cuda.runtime import device, step_inputs, switches
from warmslot.kernels.cuda.runtime.kernel import Kernel
from warmslot.kernels.errors import DeviceLostError
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.kv_format import KvFormat
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.reference.comparisons import decoder, operations
from warmslot.kernels.reference.comparisons.decoder import Shape
from warmslot.kernels.reference.comparisons.operations import Heads
from warmslot.kernels.sampler_io import SamplerInput
from warmslot.loading import gpu
from warmslot.loading.builder import gpu_memory, plan_limits
from warmslot.models.architecture import build_ops, kv_shape
from warmslot.models.spec import MoeSpec
from warmslot.settings import Settings

SMALL, LLAMA_8B = llama(3, 64, 96, 4, 2, 16, 50), llama(32, 4096, 14336, 32, 8, 128, 128_256)
needs_flash_attention = pytest.mark.skipif(not device.is_ampere_or_newer(), reason="torch has none for sm_75")


def small_runner(limits, **options):
    return CudaRunner(build_ops(random_weights(SMALL, "q4_0")), kv_shape(SMALL), limits, **options)


@pytest.fixture
def launched(monkeypatch):
    """Collects the kernels that are launched, and runs none of them."""
    kernels = []
    monkeypatch.setattr(Kernel, "launch", lambda kernel, *_, **__: kernels.append(kernel))
    monkeypatch.setattr(device, "capture", lambda launches: launches)
    return kernels


def test_a_decoder_block_is_ten_launches(launched):
    with closing(small_runner(EngineLimits(8, 2, 64, 2))) as runner:
        runner.run([SequenceChunk([1], 0, [0], SamplerInput())])
    names = Counter(kernel.function.__name__ for kernel in launched)
    block = Counter(rms_norm=2, matmul=4, rope_store=1, attend=1, merge_partials=1, act_and_mul=1)
    ends = Counter(
        list_work=1, embed=1, rope_angles=1, copy_rows=2, rms_norm=1, matmul=1, _copy_logits=1, _sample_rows=1
    )
    assert names == sum([block] * len(SMALL.layers), ends)


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("most_tokens", [8, 9, 64, 65, 300])
def test_no_step_needs_a_kernel_that_was_not_compiled_at_the_start(launched, monkeypatch, most_tokens, fast):
    prepared = set()
    monkeypatch.setattr(Kernel, "prepare", lambda kernel: prepared.add(kernel))
    with closing(small_runner(EngineLimits(most_tokens, 2, 320, 5), fast_prefill=fast)) as runner:
        for tokens in {1, most_tokens // 8, most_tokens}:
            runner.run([SequenceChunk([1] * tokens, 0, range(5), SamplerInput())])
    assert set(launched) <= prepared


def test_every_batch_replays_one_of_few_graphs_that_is_little_larger():
    inputs, graphs = step_inputs.StepInputs(EngineLimits(2048, 100, 4096, 100), 20, device.zeros), set()
    for count in range(1, 101):
        decoding = [SequenceChunk([0], 4095, [0] * 64, SamplerInput())] * count
        graphs.add(step := inputs.padded(inputs.load(decoding)))
        assert count <= step.sampled_rows <= step.rows < min(2 * count, count + 16)
        assert inputs.work[step_inputs.DECODE] == count * 32 <= step.decode_items
        for tokens in range(65, 1900, 97):
            graphs.add(step := inputs.padded(inputs.load([*decoding[1:], SequenceChunk([0] * tokens, 0, [0] * 64)])))
            assert (
                0 <= step.rows - (count - 1 + tokens) < 128 and count <= step.chunks and count <= step.sampled_rows + 1
            )
    assert len(graphs) <= MOST_GRAPHS


def test_a_shape_of_step_is_captured_once_and_experts_on_the_host_only_cut_its_graph(launched, monkeypatch):
    captured, computed = [], []
    monkeypatch.setattr(device, "capture", lambda launches: captured.append(launches) or launches)
    spec = with_experts(SMALL, MoeSpec(2, 1, 32))
    op_list = [
        replace(op, on_host=True) if isinstance(op, ops.Experts) else op
        for op in build_ops(random_weights(spec, "q4_0"))
    ]
    with closing(CudaRunner(op_list, kv_shape(spec), EngineLimits(128, 2, 256, 5))) as runner:
        monkeypatch.setattr(runner._lowering.host, "compute", lambda op, x, scores: computed.append(len(x)) or x)
        for tokens in 70, 100:
            runner.run([SequenceChunk([1], 0, [0], SamplerInput()), SequenceChunk([1] * tokens, 0, [1, 2])])
    assert len(captured) == len(spec.layers) + 1 and {71, 101} <= set(computed) <= {1, 71, 101}


def test_a_step_sends_only_what_has_changed_in_its_page_tables(monkeypatch):
    monkeypatch.setenv(switches.NO_GRAPHS, "1")  # a graph's replay would not reach the launch that fails
    sent, upload = [], device.upload
    monkeypatch.setattr(device, "upload", lambda target, words: sent.append(len(words)) or upload(target, words))
    tables, rng = [list(range(1000)), list(range(1000, 2000))], random.Random(0)
    with closing(CudaRunner([], KvShape.uniform(1, 1, 16), EngineLimits(2, 2, 1 << 17, 1))) as runner:

        def sent_pages(order):
            positions = [rng.randrange(64 * len(tables[state])) for state in order]
            runner.run(
                [SequenceChunk([7], at, tables[state], state=state) for at, state in zip(positions, order, strict=True)]
            )
            inputs = runner._lowering.inputs
            work, rows = inputs.work.tolist(), inputs.rows.view(-1, step_inputs.ROW_FIELDS).tolist()
            for index, (at, state) in enumerate(zip(positions, order, strict=True)):
                table = work[step_inputs.FIRST_CHUNK + index * step_inputs.CHUNK_FIELDS + 3]
                assert work[table:][: len(tables[state])] == tables[state]
                assert rows[index][:3] == [7, at, tables[state][at // 64]]
            return sent[-1] - (9 + len(order) * (step_inputs.CHUNK_FIELDS + 1))

        assert [sent_pages([0, 1]), sent_pages([1, 0]), sent_pages([1])] == [2000, 0, 0]
        tables[0].append(5)
        tables[1][-1] = 6
        assert sent_pages([0, 1]) == 3
        tables[1][3] = 8
        with monkeypatch.context() as patches, pytest.raises(MemoryError):
            patches.setattr(Kernel, "launch", Mock(side_effect=MemoryError))
            sent_pages([1])
        assert sent_pages([1]) == 1000


@pytest.mark.parametrize(
    "kv_format", [KvFormat(), KvFormat.of("q8_0", "q4_0"), KvFormat.of("kvarn4", "kvarn4")], ids=str
)
@pytest.mark.parametrize("count", [7, 64])
def test_an_evicted_page_is_read_without_waiting_and_may_be_overwritten_at_once(monkeypatch, kv_format, count):
    kv, waiters, wait = KvShape.uniform(2, 2, 64, format=kv_format), set(), device.Event.wait
    with closing(CudaRunner([], kv, EngineLimits(1, 1, 64, 1, int(kv.has_state)))) as runner:
        runner.write_rows(0, 0, random.Random(0).randbytes(64 * kv.token_bytes))
        expected = runner.read_rows(0, count)
        monkeypatch.setattr(device.Event, "wait", lambda event: waiters.add(threading.get_ident()) or wait(event))
        blob = runner.queue_read(0, count)
        runner.write_rows(0, 0, bytes(64 * kv.token_bytes))
        assert len(blob) == len(expected) and blob.result() == expected
        assert waiters and threading.get_ident() not in waiters


@pytest.mark.parametrize("fast", [False, True])
def test_device_bytes_is_what_is_allocated(launched, monkeypatch, fast):
    tensors, zeros, limits = [], device.zeros, EngineLimits(300, 3, 1000, 7)
    monkeypatch.setattr(
        device, "zeros", lambda *shape, dtype: tensors.append(zeros(*shape, dtype=dtype)) or tensors[-1]
    )
    small_runner(limits, fast_prefill=fast).close()
    expected = device_bytes(build_ops(random_weights(SMALL, "q4_0")), kv_shape(SMALL), limits, fast)
    assert sum(tensor.nbytes for tensor in tensors) == expected + limits.pages * kv_shape(SMALL).page_bytes


def test_a_large_model_is_sized_for_the_free_memory_or_refused_with_both_sizes():
    weights, settings = random_weights(LLAMA_8B, "bf16"), Settings.of(device="cuda", slots=32)
    memory = gpu_memory(weights, settings, 80 * 10**9)
    limits = plan_limits(weights, settings, memory)
    assert 45e9 < limits.pages * kv_shape(LLAMA_8B).page_bytes < 52e9 and memory.working_bytes(limits) < 3e9
    with pytest.raises(StartupError, match=r"not enough GPU memory: 1[78]\.\d GB needed .* 16\.0 GB available"):
        plan_limits(weights, settings, gpu_memory(weights, settings, 16 * 10**9))


def test_a_gpu_that_cannot_take_the_model_or_be_opened_is_unusable_in_one_line(monkeypatch):
    def fail():
        raise RuntimeError("CUDA error: out of memory\nand much advice")

    monkeypatch.setattr(gpu, "is_simulated", lambda: True)  # so that no driver is asked
    weights, settings = random_weights(llama(1, 32, 32, 1, 1, 544, 32), "bf16"), Settings.of(device="cuda")
    with pytest.raises(gpu.UnusableGpuError, match="heads of at most 512 values, not 544"):
        preflight(weights, settings)
    monkeypatch.setattr(device, "describe", fail)
    with pytest.raises(gpu.UnusableGpuError, match=r"cannot be opened \(CUDA error: out of memory\)"):
        preflight(weights, settings)


def test_reading_a_page_waits_for_its_last_write_and_for_no_other(launched, monkeypatch):
    with closing(small_runner(EngineLimits(8, 2, 192, 5))) as runner:
        waited, wait = [], device.Event.wait
        monkeypatch.setattr(device.Event, "wait", lambda event: waited.append(event) or wait(event))

        def waits_of(page):
            waited.clear()
            runner.read_rows(page, 1)
            return list(waited)

        runner.submit([SequenceChunk([1, 2], 127, [0, 1, 2])])
        runner.submit([SequenceChunk([1], 129, [0, 1, 2])])
        runner.copy_page(2, 3)
        runner.write_rows(4, 0, bytes(kv_shape(SMALL).token_bytes))
        found = [waits_of(page) for page in range(5)]
        waited.clear()
        runner.collect(), runner.collect()
        assert found[:3] == [[], waited[:1], waited[1:]] and len({*found[2], *found[3], *found[4]}) == 3


def test_an_error_after_which_the_gpu_fails_again_is_its_loss(launched, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("an illegal memory access\nand much advice")

    with closing(small_runner(EngineLimits(8, 2, 64, 1))) as runner:
        monkeypatch.setattr(Kernel, "launch", fail)
        with pytest.raises(RuntimeError, match=r"^an illegal"):
            runner.run([SequenceChunk([1], 0, [0])])
        monkeypatch.setattr(device.Event, "wait", fail)
        with pytest.raises(DeviceLostError, match=r"the GPU has failed \(an illegal memory access\)"):
            runner.run([SequenceChunk([1], 0, [0])])


def test_rows_past_the_end_of_a_page_are_refused():
    kv = KvShape.uniform(1, 1, 16)
    runner = CudaRunner([ops.ActAndMul(ops.Buffer(64), ops.Buffer(32))], kv, EngineLimits(1, 1, 1, 2))
    with closing(runner), pytest.raises(ValueError, match="2 rows from row 63 on do not lie in a page"):
        runner.write_rows(0, 63, bytes(2 * kv.token_bytes))


@pytest.fixture
def torch_calls(monkeypatch):
    """Makes --fast-prefill take over at three tokens, with room for two tiles of 96 columns."""
    calls = Counter()
    monkeypatch.setattr(fast_prefill, "LEAST_ROWS", 3)
    monkeypatch.setattr(fast_prefill, "UNPACKED_BYTES", 2 * 16 * 96 * 2)
    monkeypatch.setattr(step_inputs, "MAX_DECODE_TOKENS", 2)
    for name in "multiply", "attend_causally":
        function = getattr(device, name)
        monkeypatch.setattr(device, name, lambda *given, f=function, name=name: calls.update([name]) or f(*given))
    return calls


@pytest.mark.parametrize("kind", ["f16", "bf16", "q8_0", "q4_0"])
def test_quick_fast_prefill_multiplies_in_slices(torch_calls, kind):
    operations.matmul(FAST, [(kind, 70), ("f16", 5)], 96, [3, 1], adds=True)
    assert torch_calls == {"multiply": 3 + 1}


@needs_flash_attention
def test_quick_fast_prefill_attends_beside_decoding_and_within_a_window(torch_calls):
    operations.attention(FAST, Heads(4, 2, 16, window=68), [(62, 1), (4, 3), (3, 1)])
    assert torch_calls == {"attend_causally": 3}


@needs_flash_attention
@pytest.mark.parametrize("kind", ["bf16", "q4_0"])
def test_a_decoder_with_fast_prefill_matches_its_reference(torch_calls, kind):
    decoder.matches_reference(FAST, Shape(kind, Heads(2, 1, 16), 32, 32, layers=1), 3)
    assert torch_calls == {"multiply": 2, "attend_causally": 1}


def test_fast_prefill_has_bounded_scratch_and_other_numerics(launched):
    op_list, kv, limits = (
        build_ops(random_weights(LLAMA_8B, "q4_0")),
        kv_shape(LLAMA_8B),
        EngineLimits(2048, 512, 8192, 1),
    )
    assert 0 < device_bytes(op_list, kv, limits, True) - device_bytes(op_list, kv, limits) <= 256 << 20
    assert len({small_runner(EngineLimits(1, 1, 1, 1), fast_prefill=fast).numerics for fast in (False, True)}) == 2
