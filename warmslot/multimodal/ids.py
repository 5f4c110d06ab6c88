"""The ids that stand for an image in a prompt. Slot files and disk pages store them, so their bits must not change.

An id is FIRST_IMAGE_TOKEN plus two bits for its kind and 28 bits derived from the image's digest. The opening marker
gets such an id too. Its KV is the same for all images, so 56 bits have to match before any of an image's own KV is
reused. The kinds encode the shape of each grid, so a sequence can be continued from its ids alone.

If images have no opening marker, the token before each takes its place. Its id holds that token and 10 of the bits.
"""

import hashlib
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from warmslot.models.image_layouts import Markup, Size
from warmslot.requests import FIRST_IMAGE_TOKEN

_DIGEST_BITS, _BITS_BESIDE_TOKEN = 28, 10
MAX_VOCAB_WITHOUT_OPENING = 1 << _DIGEST_BITS - _BITS_BESIDE_TOKEN
_OPENING, _IN_LINE, _LINE_START = (FIRST_IMAGE_TOKEN + (kind << _DIGEST_BITS) for kind in range(3))

Ids = NDArray[np.int32]


def image_ids(
    digest: bytes, markup: Markup, encode: Callable[[str], list[int]], before: int | None = None
) -> list[int]:
    """`before` is the token that takes the place of an opening marker."""
    count = 1 + sum(piece.area for piece in markup if isinstance(piece, Size))
    bits = np.frombuffer(hashlib.shake_128(digest).digest(4 * count), "<u4") >> 32 - _DIGEST_BITS
    first = int(bits[0]) if before is None else before << _BITS_BESIDE_TOKEN | int(bits[0]) % 2**_BITS_BESIDE_TOKEN
    ids, used = [_OPENING + first], 1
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


def plain(ids: Ids, opening_token: int | None, pad_token: int) -> list[int]:
    """Replaces each image id with the token of the vocabulary that it stands for."""
    opening = ids - _OPENING >> _BITS_BESIDE_TOKEN if opening_token is None else opening_token
    return np.where(ids >= _IN_LINE, pad_token, np.where(ids >= _OPENING, opening, ids)).tolist()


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
