"""Threads on machines whose cores differ, described as Linux and macOS describe them."""

import os
import threading
from contextlib import closing

import pytest

from tests.kernels.parts import random_model
from tests.logits import any_draw, logits_of
from warmslot import machine
from warmslot.kernels.cpu.runner import CpuRunner
from warmslot.kernels.cpu.runtime import cores, darwin, thread_pool
from warmslot.kernels.cpu.runtime.cores import Placement, place
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.models.architecture import build_ops, kv_shape

# A kind of core on Linux is its number of hardware threads and what sysfs says of it.
PLAIN, SMT = (1, {}), (2, {})
INTEL_P, INTEL_E, INTEL_LOW_POWER = SMT, (1, {"atom": True, "cache/index3": ""}), (1, {"atom": True})


def arm(capacity):
    return 1, {"cpu_capacity": capacity}


@pytest.fixture(autouse=True)
def nothing_known(tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "DEVICES", tmp_path)
    monkeypatch.setattr("llvmlite.binding.get_host_cpu_features", dict)
    monkeypatch.setattr(machine, "PROC", tmp_path)
    monkeypatch.setattr(darwin, "sysctl", lambda name: b"")


@pytest.fixture
def linux(tmp_path, monkeypatch):
    def lay_out(kinds, allowed=None):
        files, atoms, count = {}, [], 0
        for threads, facts in kinds:
            own, count = range(count, count + threads), count + threads
            atoms += own if "atom" in facts else []
            facts = facts | {"topology/thread_siblings_list": f"{own[0]}-{own[-1]}"}
            files |= {f"system/cpu/cpu{cpu}/{name}": value for cpu in own for name, value in facts.items()}
        for name, value in (files | ({"cpu_atom/cpus": f"{atoms[0]}-{atoms[-1]}"} if atoms else {})).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{value}\n")
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed or range(count)), raising=False)

    return lay_out


@pytest.fixture
def macos(monkeypatch):
    def describe(**levels):
        values = {"hw.nperflevels": len(levels).to_bytes(4, "little")}
        for level, (name, count) in enumerate(levels.items()):
            values[f"hw.perflevel{level}.name"] = name.encode() + b"\0"
            values[f"hw.perflevel{level}.physicalcpu"] = count.to_bytes(4, "little")
        monkeypatch.setattr(darwin, "sysctl", lambda name: values.get(name, b""))
        for name in "sched_getaffinity", "sched_setaffinity":
            monkeypatch.delattr(os, name, raising=False)

    return describe


@pytest.mark.parametrize(
    ("kinds", "threads", "placement"),
    [
        ([PLAIN] * 2, 2, Placement([[0], [1]], False)),
        ([SMT] * 4, 4, Placement([], False)),
        ([INTEL_P] * 8 + [INTEL_E] * 16, 8, Placement([list(range(16))] * 8, False)),
        ([INTEL_P] * 2 + [INTEL_E] * 8 + [INTEL_LOW_POWER] * 2, 10, Placement([list(range(12))] * 10, True)),
        ([arm(414)] * 4 + [arm(1024)] * 4, 4, Placement([[4], [5], [6], [7]], False)),
        ([arm(280)] * 2 + [arm(855)] * 3 + [arm(1024)], 4, Placement([[5], [2], [3], [4]], True)),
    ],
    ids=["plain", "SMT", "8P+16E", "2P+8E+2LP", "big.LITTLE", "three kinds"],
)
def test_linux_gives_threads_to_the_cores_that_gain(linux, kinds, threads, placement):
    linux(kinds)
    assert machine.usable_cores() == threads and place(threads) == placement


def test_the_wider_efficiency_cores_of_newer_intels_get_threads(linux, monkeypatch):
    monkeypatch.setattr("llvmlite.binding.get_host_cpu_features", lambda: {"avxvnniint8": True})
    linux([PLAIN] * 6 + [INTEL_E] * 8 + [INTEL_LOW_POWER] * 2)
    assert machine.usable_cores() == 14 and place(14) == Placement([[cpu] for cpu in range(14)], True)


@pytest.mark.parametrize(("allowed", "threads"), [([0, 1, 2, 3], 2), ([4, 5, 6], 3), ([0, 4], 1)])
def test_only_the_allowed_cpus_count(linux, allowed, threads):
    linux([INTEL_P] * 2 + [INTEL_E] * 4, allowed)
    assert machine.usable_cores() == threads
    assert all(set(cpus) <= set(allowed) for cpus in place(threads).cpus)


def test_another_number_of_threads_is_kept_off_no_core(linux):
    linux([arm(300)] * 4 + [arm(1024)] * 4)
    assert place(2) == Placement([], False)  # it may be one of two replicas
    assert place(6) == place(9) == Placement([], True)
    assert place(8) == Placement([[cpu] for cpu in (4, 5, 6, 7, 0, 1, 2, 3)], True)


@pytest.mark.parametrize(
    ("levels", "threads", "is_uneven"),
    [
        ({"Performance": 4, "Efficiency": 4}, 4, False),
        ({"Performance": 4, "Efficiency": 6}, 4, False),
        ({"Super": 6, "Performance": 12}, 18, True),
    ],
)
def test_macos_leaves_out_the_efficiency_cores(macos, levels, threads, is_uneven):
    macos(**levels)
    assert machine.usable_cores() == threads and place(threads) == Placement([], is_uneven)


def last_logits(weights, tokens, threads):
    *ops, sample = build_ops(weights)
    with closing(CpuRunner(ops, kv_shape(weights.spec), EngineLimits(64, 1, 64, 1), threads)) as runner:
        runner.run([SequenceChunk(tokens, 0, [0], any_draw(8))])
        return runner.read(sample.logits, 1)[0].tobytes()


def test_uneven_cores_without_affinity_give_the_same_bits(macos, monkeypatch):
    weights, tokens, raised = random_model("q8_0"), range(50), set()
    expected = logits_of(weights, tokens)[-1].tobytes()
    macos(Performance=1, Efficiency=2)
    monkeypatch.setattr(thread_pool, "prefer_performance_cores", lambda: raised.add(threading.get_ident()))
    assert place(3).is_uneven and last_logits(weights, tokens, 3) == expected
    assert len(raised) == 3


def test_each_thread_is_pinned_and_the_caller_is_set_free_again(linux, monkeypatch):
    linux([arm(300)] * 2 + [arm(1024)] * 2)
    moves = []

    def refuse(_, cpus):
        moves.append((threading.current_thread() is caller, cpus))
        raise OSError("this container has lost the CPU")

    caller = threading.current_thread()
    monkeypatch.setattr(os, "sched_setaffinity", refuse, raising=False)
    last_logits(random_model("q8_0"), range(5), 2)
    assert [cpus for is_caller, cpus in moves if is_caller] == [[2], [0, 1, 2, 3]]
    assert [cpus for is_caller, cpus in moves if not is_caller] == [[3]]
