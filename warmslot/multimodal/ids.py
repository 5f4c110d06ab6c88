"""The ids that stand for an image in a prompt. Slot files and disk pages store them, so their bits must not change.

An id is FIRST_IMAGE_TOKEN plus two bits for its kind and 28 bits derived from the image's digest. The opening marker
gets such an id too. Its KV is the same for all images, so 56 bits have to match before any of an image's own KV is
reused. The kinds encode the shape of each grid, so a sequence can be continued from its ids alone.
"""

import hashlib
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from warmslot.models.image_layouts import Markup, Size
from warmslot.requests import FIRST_IMAGE_TOKEN

_DIGEST_BITS = 28
_OPENING, _IN_LINE, _LINE_START = (FIRST_IMAGE_TOKEN + (kind << _DIGEST_BITS) for kind in range(3))

Ids = NDArray[np.int32]


def image_ids(digest: bytes, markup: Markup, encode: Callable[[str], list[int]]) -> list[int]:
    count = 1 + sum(piece.area for piece in markup if isinstance(piece, Size))
    bits = np.frombuffer(hashlib.shake_128(digest).digest(4 * count), "<u4") >> 32 - _DIGEST_BITS
    ids, used = [_OPENING + int(bits[0])], 1
    for piece in markup:
        if isinstance(piece, str):
            ids += encode(piece)
        else:
            kinds = np.where(np.arange(piece.area) % piece.width, _IN_LINE, _LINE_START)
            ids += (kinds + bits[used : used + piece.area]).tolist()
            used += piece.area
    return ids


def embedding_positions(ids: Ids) -> Ids:
    """Returns the positions of the tokens whose embeddings come from the vision encoder."""
    return np.flatnonzero(ids >= _IN_LINE).astype(np.int32)


def plain(ids: Ids, opening_token: int, pad_token: int) -> list[int]:
    """Replaces each image id with the token of the vocabulary that it stands for."""
    return np.where(ids >= _IN_LINE, pad_token, np.where(ids >= _OPENING, opening_token, ids)).tolist()


def coordinates(ids: Ids) -> Ids:
    """Returns the M-RoPE (time, line, column) of each token and of the next. A grid advances by its longer side."""
    positions = embedding_positions(ids)
    axes, steps = np.zeros((len(ids) + 1, 3), np.int32), np.ones(len(ids) + 1, np.int32)
    for grid in np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1) if len(positions) else ():
        width = np.append(np.flatnonzero(ids[grid[1:]] >= _LINE_START) + 1, len(grid))[0]
        axes[grid, 1], axes[grid, 2] = np.divmod(np.arange(len(grid)), width)
        steps[grid] = 0
        steps[grid[-1]] = axes[grid].max() + 1
    return axes + (np.cumsum(steps, dtype=np.int32) - steps)[:, None]
