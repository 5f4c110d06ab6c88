"""The kernels on emulated ARM CPUs, against their references on the host."""

import platform
from contextlib import closing
from typing import get_args

import pytest

from tests.arm.conftest import CPUS
from tests.arm.emulator import Emulator
from warmslot.kernels.interface import EngineLimits
from warmslot.kernels.kv_format import KvFormat
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.reference.comparisons import comparisons, decoder, kv_features, moe, operations
from warmslot.kernels.reference.comparisons.backend import Backend
from warmslot.kernels.reference.comparisons.operations import Heads
from warmslot.kernels.weights import WeightType

FEATURES = ["core", "general", "layer inputs", "mixed kv", "states", "drafts", "two-way attention"]
FEATURES += [*kv_features(KvFormat.of("q8_0", "q4_0"), 64), *kv_features(KvFormat.of("kvarn4", "kvarn4"), 64)]


@pytest.fixture
def backend(arm):
    return Backend(arm.runner, "cpu")


def test_the_instruction_set_is_detected(arm, isa):
    assert arm.call(platform.machine) == "aarch64"
    with closing(arm.runner([], KvShape.uniform(1, 1, 16), EngineLimits(1, 1, 1, 1))) as runner:
        assert runner.numerics.split("/")[1] == isa


@pytest.mark.parametrize("kind", get_args(WeightType))
def test_matmul_and_embedding(backend, kind):
    operations.matmul(backend, [(kind, 77)], 768, [*range(1, 10), 17, 70])
    operations.embed(backend, kind, 256)


@pytest.mark.parametrize("feature", FEATURES)
def test_the_other_kernels(arm, feature):
    for _, check in comparisons(arm.runner, "cpu", "tiny", [feature]):
        check()


def test_attention_over_several_splits(backend):
    operations.attention(backend, Heads(6, 2, 64, has_sinks=True), [(1, 63, 300), (1, 1, 1)])


def test_experts(backend):
    moe.experts(backend, moe.Mixture(("q4_0", "q4_0", "q8_0"), 5, 2, 256, 256), [1, 13])


@pytest.mark.parametrize("kind", ["f16", "q8_0", "q4_0"])
def test_a_decoder_gives_the_same_bits_in_any_batch(backend, kind):
    decoder.is_exact(backend, decoder.Shape(kind, Heads(4, 2, 64), 256, 256), [70, 1, 1], [(1, 1), (7, 3), (33, 1)])


def test_the_compiler_itself_runs_on_arm(installed, tmp_path, monkeypatch):
    """Everywhere else the host compiles. This builds the thread pool and one kernel as a user's machine does."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with closing(Emulator([*CPUS.values()][-1], compiles_on_host=False)) as arm:
        operations.matmul(Backend(arm.runner, "cpu"), [("q8_0", 40)], 256, [1, 5])
