"""Puts the columns of a matmul's 16-bit input in the order that act-order weights have them in."""

from typing import Any

import numpy as np
import torch

from warmslot.kernels.cuda.rows import THREADS, by_parts, place
from warmslot.kernels.cuda.runtime import primitives as p
from warmslot.kernels.cuda.runtime.compiler import device_function
from warmslot.kernels.cuda.runtime.kernel import Words, kernel

SCRATCH = "ordered"


@device_function
def _two_of(x: Any, start: Any, first: Any, second: Any, live: Any) -> Any:
    """Returns a word with two columns of the row that begins at word `start`."""
    low, high = p.load_word(x, start + np.int64(first >> 1), live), p.load_word(x, start + np.int64(second >> 1), live)
    return p.pick_bytes(low, high, 0x5410 + 0x22 * (first & 1) + 0x2200 * (second & 1))


@device_function
def put_in_order(x: Any, start: Any, orders: Any, expert: Any, width: Any, out: Any) -> None:
    """Writes the thread's four columns of its row of `out`, from the row of `x` that begins at element `start`."""
    row, column, live = place(width)
    a, b, c, d = p.load_4_words(orders, expert * width + column, live)
    words = _two_of(x, start >> 1, a, b, live), _two_of(x, start >> 1, c, d, live)
    p.store_2_words(out, row * width + column >> 1, words, live)


@kernel(THREADS, lockstep=True)
def order_columns(x: Words, x_stride: int, orders: Words, width: int, out: Words) -> None:
    p.follow_previous_kernel()
    put_in_order(x, p.block_index()[0] * x_stride, orders, 0, width, out)


def in_order(x: torch.Tensor, count: int, order: torch.Tensor, scratch: torch.Tensor) -> torch.Tensor:
    """Returns the first `count` rows of `x` with their columns in this order. They lie in `scratch`."""
    width = order.shape[1]
    order_columns.launch(*by_parts(count, width), x=x, x_stride=x.shape[1], orders=order, width=width, out=scratch)
    return scratch.view(torch.int16)[: count * width].view(count, width)
