"""Adds what numba's CUDA simulator lacks: warps, byte-addressed shared memory and asynchronous copies.

In a lockstep kernel one simulated thread plays a whole warp, and a value that differs between lanes is an array of 32.
So a branch that would split a warp raises. The threads of a block take turns from barrier to barrier, which makes a
missing barrier fail the same way every time.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

WARP = 32
LANES = np.arange(WARP)
POISON = 0xFF  # NaN in every floating-point type

Lanes = Any  # an array with an element for each lane, or a scalar if all are alike


class Block:
    """A simulated thread block, whose threads run one at a time."""

    def __init__(self, index: tuple[int, ...], threads: int, lockstep: bool, shared_bytes: int) -> None:
        self.index, self.threads, self.lockstep = index, threads, lockstep
        self.shared = np.full(shared_bytes, POISON, np.uint8)
        self.arrays: dict[object, NDArray[Any]] = {}
        self.failed = False
        self._turns = deque(range(threads // WARP if lockstep else threads))
        self._gates = [threading.Semaphore(number == 0) for number in self._turns]

    def await_turn(self, number: int) -> None:
        self._gates[number].acquire()
        if self.failed:
            raise _AbandonedError

    def pass_turn(self, returns: bool) -> None:
        number = self._turns.popleft()
        if returns:
            self._turns.append(number)
        if self._turns:
            self._gates[self._turns[0]].release()


class _AbandonedError(Exception):
    """Another thread of the block has failed."""


class _Current(threading.local):
    block: Block
    number: int  # the warp's number in a lockstep kernel, else the thread's
    may_use_memory: bool
    copies: list[list[tuple[Lanes, NDArray[np.uint8]]]]  # by group, oldest first; the last is still open


current = _Current()


def thread_body(body: Callable[[], None], threads: int, lockstep: bool, shared_bytes: int) -> Callable[[], None]:
    """Returns the function that each of the simulator's threads runs in one launch."""
    blocks: dict[tuple[int, ...], Block] = {}

    def run() -> None:
        me: Any = threading.current_thread()
        me.is_alive = me.join  # the simulator polls this in a busy loop, which would take most of the time
        index = tuple(me.blockIdx)
        block = blocks.get(index) or blocks.setdefault(index, Block(index, threads, lockstep, shared_bytes))
        current.block, current.number, current.may_use_memory, current.copies = block, me.thread_id, not lockstep, [[]]
        try:
            block.await_turn(current.number)
            with np.errstate(all="ignore"):
                body()
            assert not any(current.copies), "the kernel ended with copies in flight"
        except _AbandonedError:
            pass
        except Exception:
            block.failed = True
            raise
        finally:
            block.pass_turn(returns=False)

    return run


def barrier() -> None:
    current.block.pass_turn(returns=True)
    current.block.await_turn(current.number)


def stack(values: Sequence[Lanes], dtype: DTypeLike) -> NDArray[Any]:
    """Returns an array with a row for each lane and a column for each value."""
    rows = np.empty((WARP if current.block.lockstep else 1, len(values)), dtype)
    for column, value in enumerate(values):
        rows[:, column] = value
    return rows


def unstack(rows: NDArray[Any]) -> tuple[Lanes, ...]:
    return tuple(rows.T if current.block.lockstep else rows[0])


def places(array: NDArray[Any], index: Lanes, count: int, live: Lanes = True) -> tuple[Lanes, NDArray[np.int64]]:
    """Returns the lanes that take part in an access of `count` elements, and the elements of each."""
    firsts, chosen = stack([index, live], np.int64).T
    chosen = chosen != 0
    firsts = firsts[chosen]
    if len(firsts):
        assert firsts.min() >= 0 and firsts.max() + count <= len(array), "an access is out of bounds"
        assert not (firsts % count).any(), "an access is misaligned"
    return chosen, firsts[:, None] + np.arange(count)


def _check_global(array: NDArray[Any], count: int) -> None:
    assert current.may_use_memory or not array.flags.writeable, "memory is used before `follow_previous_kernel`"
    assert array.__array_interface__["data"][0] % (count * array.itemsize) == 0, "an array is misaligned"


def read(array: NDArray[Any], index: Lanes, count: int, live: Lanes) -> NDArray[Any]:
    _check_global(array, count)
    chosen, elements = places(array, index, count, live)
    rows = np.zeros((len(chosen), count), array.dtype)
    rows[chosen] = array[elements]
    return rows


def write(array: NDArray[Any], index: Lanes, values: Sequence[Lanes], live: Lanes) -> None:
    _check_global(array, len(values))
    chosen, elements = places(array, index, len(values), live)
    array[elements] = stack(values, array.dtype)[chosen]


def read_shared(address: Lanes, count: int) -> NDArray[np.uint8]:
    shared = current.block.shared
    return shared[places(shared, address, count)[1]]


def start_copy(address: Lanes, data: NDArray[np.uint8]) -> None:
    """Poisons the target, so that it holds neither the old bytes nor the new until the copy is awaited."""
    shared = current.block.shared
    _, elements = places(shared, address, data.shape[1])
    shared[elements] = POISON
    current.copies[-1].append((elements, data))


def land_copies(pending_groups: int) -> None:
    while len(current.copies) > pending_groups + 1:
        for elements, data in current.copies.pop(0):
            current.block.shared[elements] = data
