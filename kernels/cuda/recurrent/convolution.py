"""A causal convolution over a step's rows and the history. `states/history.py` describes the history's slots."""

from typing import Any, NamedTuple

from warmslot.kernels.cuda.matmul.activations import (
    ONE,
    ZERO,
    ZEROS,
    Source,
    Target,
    add_products,
    add_times,
    fetch,
    fetch_one,
    put_4,
    times,
)
from warmslot.kernels.cuda.rows import THREADS, place, silu
from warmslot.kernels.cuda.runtime import primitives as p
from warmslot.kernels.cuda.runtime.compiler import device_function
from warmslot.kernels.cuda.runtime.kernel import Floats, Ints, kernel
from warmslot.kernels.states.history import AFTER, BEFORE, PLACE_FIELDS, POSITION, STATE


class Slots(NamedTuple):
    """Locates one convolution's columns in the history."""

    places: Ints  # its first place holds only the number of rows without padding, and the rows' places follow
    rows: Floats
    stride: int
    capacity: int


class Taps(NamedTuple):
    """The fields of `ops.Convolve`."""

    weights: Floats
    taps: int
    dilation: int
    head_size: int  # 0 without further weights
    gain: float
    has_silu: int
    residual: int
    earlier: Floats  # the output's rows, as floats


@device_function
def _slot(slots: Any, state: Any, position: Any) -> Any:
    return (state * slots.capacity + position - p.quotient(position, slots.capacity) * slots.capacity) * slots.stride


@device_function
def _convolve_row(x: Any, slots: Any, how: Any, row: Any, width: Any, out: Any) -> None:
    (_, column, live), at = place(width), (row + 1) * PLACE_FIELDS
    state, position = p.load_int(slots.places, at + STATE), p.load_int(slots.places, at + POSITION)
    before, total, tap = p.load_int(slots.places, at + BEFORE), ZEROS, 0
    while tap < how.taps and tap * how.dilation <= position:
        back, further = tap * how.dilation, ZERO
        if back <= before:
            inputs = fetch(x, row - back, column, live)
        else:
            inputs = p.load_4_floats(slots.rows, _slot(slots, state, position - back) + column, live)
        if how.head_size:
            further = fetch_one(x, row, width + p.quotient(column, how.head_size) * how.taps + tap, live)
        a, b, c, d = p.load_4_floats(how.weights, (how.taps - 1 - tap) * width + column, live)
        total, tap = add_products(total, inputs, (a + further, b + further, c + further, d + further)), tap + 1
    total = times(total, how.gain)
    earlier = p.load_4_floats(how.earlier, row * out.stride + column, live & (how.residual != 0))
    put_4(out, row, column, add_times(earlier, silu(total) if how.has_silu else total, ONE), live)


@kernel(THREADS, lockstep=True)
def convolve_rows(x: Source, slots: Slots, how: Taps, width: int, out: Target) -> None:
    """The threads of a state's first row also do the other rows that read the history, and only then write it."""
    p.follow_previous_kernel()
    (row, column, live), reach = place(width), (how.taps - 1) * how.dilation
    if row >= p.load_int(slots.places, 0):
        return
    at = (row + 1) * PLACE_FIELDS
    before, length, index = p.load_int(slots.places, at + BEFORE), p.load_int(slots.places, at + AFTER) + 1, 0
    count = max(1, min(reach, length)) if before == 0 else 1 if before >= reach else 0
    while index < count:
        _convolve_row(x, slots, how, row + index, width, out)
        index += 1
    state, position = p.load_int(slots.places, at + STATE), p.load_int(slots.places, at + POSITION)
    index = max(0, length - slots.capacity)
    while before == 0 and index < length:
        four = fetch(x, row + index, column, live)
        p.store_4_floats(slots.rows, _slot(slots, state, position + index) + column, four, live)
        index += 1
