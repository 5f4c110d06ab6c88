"""A causal convolution over a step's rows and the history. `states/history.py` describes the history's slots."""

from warmslot.kernels.cpu.isa.emit import LANES
from warmslot.kernels.cpu.isa.simd import at, fma, load, row_at, splat, store
from warmslot.kernels.cpu.rows import copy_floats, fill_floats, silu
from warmslot.kernels.cpu.runtime.kernel import Floats, Ints, Kernel, Rows, Work
from warmslot.kernels.states.history import AFTER, BEFORE, PLACE_FIELDS, POSITION, STATE


@Kernel
def convolve(
    work: Work,
    x: Rows,
    places: Ints,
    history: Rows,
    capacity: int,
    weights: Rows,
    taps: int,
    dilation: int,
    heads: int,
    width: int,
    gain: Floats,
    has_silu: int,
    residual: int,
    scratch: Rows,
    out: Rows,
) -> None:
    """Work units are rows. `history` has a row for each slot of each state."""
    sums, size = row_at(scratch, work.thread), width // max(heads, 1)
    for row in range(work.first, work.last):
        place, own, target = at(places, row * PLACE_FIELDS), row_at(x, row), row_at(out, row)
        fill_floats(sums, width, 0)
        for tap in range(min(taps, place[POSITION] // dilation + 1)):
            back, own_weights = tap * dilation, row_at(weights, taps - 1 - tap)
            slot = place[STATE] * capacity + (place[POSITION] - back) % capacity
            source = row_at(x, row - back) if back <= place[BEFORE] else row_at(history, slot)
            for head in range(max(heads, 1)):
                further = splat(own[width + head * taps + tap] if heads else 0)
                for i in range(head * size, (head + 1) * size, LANES):
                    store(sums, i, fma(load(source, i), load(own_weights, i) + further, load(sums, i)))
        for i in range(0, width, LANES):
            total = load(sums, i) * splat(gain[0])
            total = silu(total) if has_silu else total
            store(target, i, total + load(target, i) if residual else total)


@Kernel
def keep_inputs(work: Work, x: Rows, places: Ints, history: Rows, capacity: int, width: int) -> None:
    """Work units are rows. It overwrites slots that `convolve` reads, so it needs a phase after that one."""
    for row in range(work.first, work.last):
        place = at(places, row * PLACE_FIELDS)
        if place[AFTER] < capacity:
            copy_floats(row_at(x, row), row_at(history, place[STATE] * capacity + place[POSITION] % capacity), width)
