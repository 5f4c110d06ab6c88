"""Moves the blocks of the two GGUF types that have no layout of their own into a relative's. No value changes.

Each function takes stored blocks and the layout's, both as (rows, stored blocks in a row, bytes).
"""

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

_NVFP4_SCALES = np.array([0 if byte == 0x7F else byte & 0x7F for byte in range(256)], np.uint8)
"""ggml ignores a scale's sign, and reads E4M3's positive NaN as 0."""


def nvfp4(stored: Bytes, out: Bytes) -> None:
    """Cuts each block of four scales and 64 codes in two."""
    scales, halves = stored[..., :4].view(np.uint32).copy().view(np.uint8), out.reshape(*out.shape[:2], 2, -1)
    if scales.max() >= 0x7F:
        scales = _NVFP4_SCALES.take(scales)
    halves[..., :2].view(np.uint16)[..., 0] = scales.view(np.uint16)
    halves[..., 2:].view("V16")[..., 0] = stored[..., 4:].view("V16")


def tq1_0(stored: Bytes, out: Bytes) -> None:
    """Writes TQ2_0, in which a byte has the codes of four columns that are 32 apart."""
    first, second, last = _digits(stored[..., :32], 5), _digits(stored[..., 32:48], 5), _digits(stored[..., 48:52], 4)
    front = first[0] | first[1] << 2 | first[2] << 4 | first[3] << 6
    halves = [second[0] << 2 | second[2] << 4 | second[4] << 6, second[1] << 2 | second[3] << 4]
    halves[1] |= np.concatenate(last, axis=-1) << 6
    back = first[4] | np.concatenate([half.view("V16") for half in halves], axis=-1).view(np.uint32)
    out[..., :32].view("V32")[:], out[..., 32:64].view("V32")[:] = front.view("V32"), back.view("V32")
    out[..., 64:].view(np.uint16)[:] = stored[..., 52:].view(np.uint16)


def _digits(stored: Bytes, count: int) -> list[NDArray[np.uint32]]:
    """A byte is a fraction of 256 whose first digits in base 3 are codes. The result has four codes in each word."""
    fractions, digits = stored.view(f"V{stored.shape[-1]}").copy().view(np.uint8), []
    for _ in range(count):
        digits.append(((fractions > 85).view(np.uint8) + (fractions > 170).view(np.uint8)).view(np.uint32))
        fractions *= 3
    return digits
