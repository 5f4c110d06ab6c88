"""Taking in pages that were read from a file."""

from collections.abc import Sequence

import numpy as np

from warmslot.cache.names import TOKEN_BYTES, PageKey
from warmslot.cache.region import Region, give_up_idle_page
from warmslot.cache.tiers import PageCache
from warmslot.kernels.interface import Image

_F16_EXPONENT = 0x7C00


def load_pages(
    cache: PageCache,
    idle: Sequence[Region],
    root: bytes,
    keys: Sequence[PageKey],
    images: Sequence[Image],
    from_disk_tier: bool,
) -> int:
    """Answers how many it took. Raises ValueError at an image that no step could have computed."""
    for taken, (key, image) in enumerate(zip(keys, images, strict=True)):
        _check(image, len(key.tokens) // TOKEN_BYTES * cache.token_bytes)
        parent = cache.tree.named(key.parent)
        node = cache.load(key, parent, image, lambda: give_up_idle_page(idle)) if parent or key.parent == root else None
        if node is None:
            return taken
        if from_disk_tier and node.key == key:
            node.is_offered = node.is_stored = True
    return len(keys)


def _check(image: Image, expected_bytes: int) -> None:
    if len(image) != expected_bytes:
        raise ValueError(f"a page's KV has {len(image)} bytes instead of {expected_bytes}")
    if (np.frombuffer(image, "<u2") & _F16_EXPONENT).max() == _F16_EXPONENT:
        raise ValueError("a page's KV is not finite")
