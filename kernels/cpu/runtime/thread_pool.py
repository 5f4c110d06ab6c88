"""Runs a whole step on several threads without returning to Python.

A step is a list of phases, each cut into tasks, and all its tasks are numbered in order. A thread takes the next
number, waits until the earlier phases are complete, and does that task. Nothing waits for a particular thread, so one
that is late or shares its core simply takes fewer tasks. Between steps the helper threads sleep, and leave their cores
to the front end.

The counters are sequentially consistent atomics, and all else is handed over through them, so a weakly ordered CPU
needs no other barrier. OFFERED publishes a step's table and inputs, and DONE publishes a task's results.
"""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.cpu.isa.simd import at, helper
from warmslot.kernels.cpu.runtime.cores import allowed_cpus, place
from warmslot.kernels.cpu.runtime.darwin import prefer_performance_cores
from warmslot.kernels.cpu.runtime.kernel import MAX_ARGUMENTS, BoundKernel, Kernel, Longs, as_word
from warmslot.kernels.cpu.runtime.memory import reserve_bytes
from warmslot.kernels.cpu.runtime.native import (
    add_shared,
    call_kernel,
    load_shared,
    read_pipe,
    relax,
    replace_shared,
    sleep_microseconds,
    write_pipe,
    yield_core,
)

# Words shared between threads, each in a cache line of its own. The first three only ever grow, so a helper that wakes
# late cannot mistake one step's task for another's. SPARE is room for the bytes that wake helpers through the pipe.
TAKEN, DONE, OFFERED, SLEEPERS, WAITS_FIRST, SPARE = range(0, 96, 16)

# A row of the phase table. The last three are filled in for each step.
FIRST_KERNEL, END_KERNEL, COUNTER, FACTOR, MAX_TASKS, UNITS, FIRST_TASK, END_TASK = range(8)
PHASE_WORDS, KERNEL_WORDS = 8, 1 + MAX_ARGUMENTS

SPINS_BEFORE_YIELD, SPINS_BEFORE_SLEEP = 1000, 2000

FEW_THREADS = 4
"""Up to this many threads, if no CPU is spare, wait for a phase before they take a task of it, so that one that loses
its core meanwhile holds nobody up. More threads would all contend for the counter as each phase starts."""

UNEVEN_SPLIT = 4
"""On cores of different speeds, tasks are this many times smaller, so that fast cores do not wait for a slow one's."""


@dataclass
class Phase:
    """Kernels that run back to back on the same work units, of which a step has `counts[counter] * factor`."""

    counter: int
    factor: int
    max_tasks: int
    kernels: list[BoundKernel] = field(default_factory=list)


class Pause(NamedTuple):
    """A return to Python within a step, in which ranks exchange their rows."""

    phases: int  # how many come before it
    counter: int
    call: Callable[[int], None]


@helper
def _wait(shared: Longs, done: int) -> None:
    spins = 0
    while load_shared(shared, DONE) < done:
        spins += 1
        if spins < SPINS_BEFORE_YIELD:
            relax()
        elif spins < SPINS_BEFORE_SLEEP:
            yield_core()
        else:
            sleep_microseconds(20)


@helper
def _take_tasks(thread: int, shared: Longs, phases: Longs, kernels: Longs) -> None:
    phase = phases
    while True:
        task = load_shared(shared, TAKEN)
        if task >= load_shared(shared, OFFERED):
            return
        if phase[FIRST_TASK] > task:  # the next step has begun
            phase = phases
        while task >= phase[END_TASK]:
            phase = at(phase, PHASE_WORDS)
        if shared[WAITS_FIRST]:
            _wait(shared, min(task, phase[FIRST_TASK]))  # if another has taken it, the table may be a later step's
        if not replace_shared(shared, TAKEN, task, task + 1):
            continue
        index, tasks = task - phase[FIRST_TASK], phase[END_TASK] - phase[FIRST_TASK]
        first, last = phase[UNITS] * index // tasks, phase[UNITS] * (index + 1) // tasks
        _wait(shared, phase[FIRST_TASK])
        for kernel in range(phase[FIRST_KERNEL], phase[END_KERNEL]):
            call_kernel(kernels[kernel * KERNEL_WORDS], first, last, thread, at(kernels, kernel * KERNEL_WORDS + 1))
        add_shared(shared, DONE, 1)


@Kernel
def _lead(
    first: int, stop: int, shared: Longs, phases: Longs, kernels: Longs, phase_count: int, counts: Longs, wakeup: int
) -> None:
    """Runs the phases from `first` up to `stop`. To the helpers that is a step whose other phases have no work."""
    start = end = shared[OFFERED]
    for index in range(phase_count):
        phase = at(phases, index * PHASE_WORDS)
        phase[UNITS] = counts[phase[COUNTER]] * phase[FACTOR] if first <= index < stop else 0
        phase[FIRST_TASK] = end
        end += min(phase[UNITS], phase[MAX_TASKS])
        phase[END_TASK] = end
    add_shared(shared, OFFERED, end - start)
    sleepers = load_shared(shared, SLEEPERS)
    if sleepers:
        add_shared(shared, SLEEPERS, -max(0, write_pipe(wakeup, at(shared, SPARE), sleepers)))
    _take_tasks(0, shared, phases, kernels)
    _wait(shared, end)


@Kernel
def _follow(thread: int, shared: Longs, phases: Longs, kernels: Longs, wakeup: int) -> None:
    """Takes the tasks of step after step, until the pipe is closed."""
    while True:
        add_shared(shared, SLEEPERS, 1)
        _take_tasks(thread, shared, phases, kernels)
        if read_pipe(wakeup, at(shared, SPARE), 1) == 0:
            return


class Workers:
    """The threads that run the phases. The caller of `run` is thread 0."""

    def __init__(
        self, phases: Sequence[Phase], counts: NDArray[np.int64], threads: int, pauses: Sequence[Pause] = ()
    ) -> None:
        placement = place(threads)
        self._phases = phases  # they own the arrays that the tables point into
        tables = _tabulate(phases, UNEVEN_SPLIT if placement.is_uneven else 1)
        self._tables = shared, phase_table, kernel_table = reserve_bytes(8 * SPARE + threads), *tables
        self._allowed_cpus, self._cpus = allowed_cpus(), placement.cpus or [[]] * threads
        shared[: 8 * SPARE].view(np.int64)[WAITS_FIRST] = len(self._cpus[0]) == 1 and threads <= FEW_THREADS
        self._wakeup_out, self._wakeup_in = os.pipe()
        self._counts, self._pauses, cuts = counts, pauses, [0, *(pause.phases for pause in pauses), len(phases)]
        common = shared, phase_table, kernel_table, len(phases), counts, self._wakeup_in
        self._stretches = [_lead.as_function(first, stop, *common) for first, stop in pairwise(cuts)]
        self._helpers = [
            threading.Thread(
                target=self._help,
                args=(thread, _follow.as_function(thread, shared, phase_table, kernel_table, self._wakeup_out)),
                name=f"warmslot-kernels-{thread}",
                daemon=True,
            )
            for thread in range(1, threads)
        ]
        for thread in self._helpers:
            thread.start()

    def run(self) -> None:
        """Runs one step. The caller is pinned only meanwhile, or threads and processes that it starts would be too."""
        _move_to(self._cpus[0])
        self._stretches[0]()
        for pause, stretch in zip(self._pauses, self._stretches[1:], strict=True):
            if count := int(self._counts[pause.counter]):
                pause.call(count)
            stretch()
        if self._cpus[0]:
            _move_to(self._allowed_cpus)

    def _help(self, thread: int, follow: Callable[[], None]) -> None:
        _move_to(self._cpus[thread])
        follow()

    def close(self) -> None:
        os.close(self._wakeup_in)
        for thread in self._helpers:
            thread.join()
        os.close(self._wakeup_out)


def _move_to(cpus: list[int]) -> None:
    """Places the calling thread. With no CPUs given, the system chooses."""
    prefer_performance_cores()
    if cpus and hasattr(os, "sched_setaffinity"):
        with suppress(OSError):  # a container's CPUs can change while it runs
            os.sched_setaffinity(0, cpus)


def _tabulate(phases: Sequence[Phase], split: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    phase_table = np.zeros((len(phases), PHASE_WORDS), np.int64)
    kernels: list[BoundKernel] = []
    for row, phase in zip(phase_table, phases, strict=True):
        row[[FIRST_KERNEL, END_KERNEL]] = len(kernels), len(kernels) + len(phase.kernels)
        row[[COUNTER, FACTOR, MAX_TASKS]] = phase.counter, phase.factor, phase.max_tasks * split
        kernels += phase.kernels
    kernel_table = np.zeros((len(kernels), KERNEL_WORDS), np.int64)
    for row, bound in zip(kernel_table, kernels, strict=True):
        row[: 1 + len(bound.arguments)] = bound.kernel.compiled.address, *map(as_word, bound.arguments)
    return phase_table, kernel_table
