"""Loads weights into panels, on all threads. `packing.py` says what a panel is."""

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.cpu.matmul.packing import PANEL_ROWS, packing_of
from warmslot.kernels.cpu.matmul.repack import repack
from warmslot.kernels.cpu.runtime.memory import reserve_bytes
from warmslot.kernels.layouts import WeightType
from warmslot.kernels.progress import Progress
from warmslot.kernels.thread_names import LOADING_THREADS
from warmslot.kernels.weights import Weight

PIECE_BYTES = 2 << 20
"""A thread reads about this much of a weight at a time."""

Stack = tuple[Weight, ...]
"""Weights of one type, which are multiplied as one. A weight with an order of columns is alone in its stack."""


@dataclass(frozen=True)
class Panels:
    type: WeightType
    columns: int
    data: NDArray[np.uint8]  # (panels, bytes of one)
    factors: NDArray[np.float32] | None  # one for each row of the panels
    order: NDArray[np.int32] | None  # see `Weight.read_order`
    codebook: NDArray[np.uint8] | None  # an entry is four bytes, with its first quad in their low halves


class _Piece(NamedTuple):
    """Rows that are read and packed together. They start a panel."""

    target: Panels
    first_row: int
    parts: list[tuple[Weight, int, int]]  # with the start and the stop of their rows


def pack_all(stacks: Iterable[Stack], threads: int, show_progress: bool) -> dict[Stack, Panels]:
    """Packs the weights into one allocation, so that all of it can lie in huge pages.

    The largest are read first, while most of it is untouched: so the rows in hand add little to the peak of memory.
    """
    sizes = {stack: _panel_count(stack) * _panel_bytes(stack) for stack in stacks}
    room = reserve_bytes(sum(sizes.values()))
    places = np.split(room, np.cumsum([*sizes.values()], dtype=int))
    packed = {stack: _empty_panels(stack, place) for stack, place in zip(sizes, places, strict=False)}
    largest_first = sorted(sizes, key=sizes.__getitem__, reverse=True)
    pieces = [piece for stack in largest_first for piece in _pieces(stack, packed[stack])]
    bar = Progress(desc="Loading weights", total=len(room), unit="B", unit_scale=True, disable=not show_progress)
    with bar, ThreadPoolExecutor(threads, LOADING_THREADS) as pool:
        for size in pool.map(_pack, pieces):
            bar.update(size)
    return packed


def _panel_count(stack: Stack) -> int:
    return -(-sum(weight.rows for weight in stack) // PANEL_ROWS)


def _panel_bytes(stack: Stack) -> int:
    packing = packing_of(stack[0].type)
    return stack[0].columns // packing.columns * packing.block_bytes


def _empty_panels(stack: Stack, room: NDArray[np.uint8]) -> Panels:
    first, count, codebook = stack[0], _panel_count(stack), stack[0].codebook
    factors = np.ones(count * PANEL_ROWS, np.float32) if any(weight.has_factors for weight in stack) else None
    if codebook is not None and codebook.shape[1] == 8:
        codebook = (codebook[:, :4] | codebook[:, 4:] << 4).astype(np.uint8)
    order = first.read_order() if first.read_order else None
    return Panels(first.type, first.columns, room.reshape(count, -1), factors, order, codebook)


def _pieces(stack: Stack, target: Panels) -> Iterator[_Piece]:
    if any(weight.rows % PANEL_ROWS for weight in stack[:-1]):  # two weights share a panel
        yield _Piece(target, 0, [(weight, 0, weight.rows) for weight in stack])
        return
    first_row = 0
    for weight in stack:
        least = math.lcm(weight.grain, PANEL_ROWS)
        rows = least * max(1, PIECE_BYTES // (least * weight.row_bytes))
        for start in range(0, weight.rows, rows):
            yield _Piece(target, first_row + start, [(weight, start, min(weight.rows, start + rows))])
        first_row += weight.rows


def _pack(piece: _Piece) -> int:
    """Returns the number of bytes that it has filled."""
    target, first_row, parts = piece
    blocks, factors = zip(*(weight.read_apart(start, stop) for weight, start, stop in parts), strict=True)
    rows = blocks[0] if len(parts) == 1 else np.concatenate(blocks)
    panels = target.data[first_row // PANEL_ROWS : -(-(first_row + len(rows)) // PANEL_ROWS)]
    repack(target.type, rows, panels)
    if target.factors is not None:
        target.factors[first_row : first_row + len(rows)] = np.concatenate(factors)
    return panels.nbytes
