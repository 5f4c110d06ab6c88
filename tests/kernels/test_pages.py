"""KV on its way out of the pool and into it, on the CPU and in its reference."""

from contextlib import closing

import numpy as np
import pytest

from tests.kernels.parts import floats
from warmslot.kernels import ops
from warmslot.kernels.cpu.runner import CpuRunner
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.reference.runner import ReferenceRunner

SHAPES = [KvShape.uniform(2, 1, 16), KvShape.uniform(3, 2, 80)]


class Rig:
    """Each layer has frequencies of its own, for fewer channels each, and a gain that a shift must not apply again."""

    def __init__(self, backend, kv):
        self.rng, self.kv = np.random.default_rng(0), kv
        self.inputs, runner = {}, []
        for layer, (kv_heads, head_size) in enumerate(kv.paged):
            qkv, angles = ops.Buffer(3 * kv_heads * head_size), ops.Buffer(head_size - 6 * layer)
            self.inputs[qkv] = floats(self.rng, 64, qkv.width)
            frequencies = self.rng.random(angles.width // 2, np.float32)
            runner += ops.RopeAngles(frequencies, 1.3, angles), ops.RopeStore(qkv, angles, layer, kv_heads)
        is_cpu = backend == "cpu"
        self.runner = CpuRunner(runner, kv, EngineLimits(64, 1, 1024, 4), 1) if is_cpu else ReferenceRunner(runner, kv)

    def compute(self, page, position, count):
        for qkv, values in self.inputs.items():
            self.runner.write(qkv, values[:count])
        self.runner.run([SequenceChunk([0] * count, position, [page] * 16)])

    def rows(self, page):
        blob = self.runner.read_rows(page, 64)
        return np.frombuffer(blob, "<f2").reshape(64, len(self.kv.paged), 2, *self.kv.paged[0])

    def noise(self, count):
        return self.rng.bytes(count * self.kv.token_bytes)

    def close(self):
        self.runner.close()


@pytest.fixture(params=[(backend, kv) for backend in ("cpu", "reference") for kv in SHAPES], ids=str)
def rig(request):
    with closing(Rig(*request.param)) as rig:
        yield rig


@pytest.mark.parametrize("kv", SHAPES)
def test_blobs_are_alike_on_both_backends(kv):
    with closing(Rig("cpu", kv)) as cpu, closing(Rig("reference", kv)) as reference:
        for rig in cpu, reference:
            rig.compute(2, 64, 64)
        np.testing.assert_allclose(cpu.rows(2), reference.rows(2), rtol=1e-3, atol=1e-5)
        for layer, qkv in enumerate(cpu.inputs.values()):
            values = qkv.reshape(64, 3, *kv.paged[layer])[:, 2].astype(np.float16)
            np.testing.assert_array_equal(cpu.rows(2)[:, layer, 1], values)
        assert cpu.runner.numerics != reference.runner.numerics


def test_rows_keep_every_bit_and_leave_the_others_alone(rig):
    size, expected = rig.kv.token_bytes, bytearray(64 * rig.kv.token_bytes)
    for offset, count in [(0, 64), (0, 1), (63, 1), (5, 37), (16, 32), (9, 0), (1, 63)]:
        expected[offset * size : (offset + count) * size] = blob = rig.noise(count)
        rig.runner.write_rows(1, offset, memoryview(blob))
        for length in 0, 1, 17, 64:
            assert rig.runner.read_rows(1, length) == expected[: length * size]
    assert not rig.rows(0).any() and not rig.rows(2).any()


def test_a_copied_page_is_independent(rig):
    blob = rig.noise(64)
    rig.runner.write_rows(3, 0, blob)
    rig.runner.copy_page(3, 0)
    rig.runner.write_rows(3, 0, rig.noise(64))
    assert rig.runner.read_rows(0, 64) == blob


@pytest.mark.parametrize(("source", "target", "count"), [(0, 640, 64), (896, 7, 30), (64, 63, 1), (128, 149, 43)])
def test_shifted_keys_match_those_computed_in_place(rig, source, target, count):
    rig.compute(0, source, count)
    rig.compute(1, target, count)
    rig.compute(2, 0, 64)
    before, moved = rig.rows(2), slice(target % 64, target % 64 + count)
    rig.runner.write_rows(2, moved.start, rig.runner.read_rows(0, count), shift=target - source)
    after = rig.rows(2).copy()
    np.testing.assert_allclose(after[moved, :, 0], rig.rows(1)[moved, :, 0], atol=8e-3)  # two steps of f16
    after[moved, :, 0] = before[moved, :, 0]
    assert after[moved, :, 1].tobytes() == rig.rows(1)[moved, :, 1].tobytes()
    after[moved] = before[moved]
    assert after.tobytes() == before.tobytes()


def test_shifted_keys_stay_finite(rig):
    rig.runner.write_rows(0, 0, np.full(rig.kv.token_bytes // 2, 65504, "<f2").tobytes(), shift=1)
    assert np.isfinite(rig.rows(0)).all()


def test_rows_beyond_a_page_are_refused():
    with closing(Rig("cpu", SHAPES[0])) as rig:
        for offset, blob in (60, rig.noise(5)), (-1, rig.noise(1)), (0, rig.noise(1)[:-2]):
            with pytest.raises(ValueError):
                rig.runner.write_rows(0, offset, blob)
        with pytest.raises(ValueError, match="65 rows"):
            rig.runner.read_rows(0, 65)
