"""Taking in pages and checkpoints that were read from a file."""

from collections.abc import Sequence

import numpy as np

from warmslot.cache.checkpoints import Checkpoints
from warmslot.cache.names import TOKEN_BYTES, PageKey, page_key
from warmslot.cache.region import Region, give_up_idle_page
from warmslot.cache.resuming import Place
from warmslot.cache.tiers import PageCache
from warmslot.kernels.interface import Image
from warmslot.kernels.paging import PAGE_TOKENS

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


def load_checkpoint(
    checkpoints: Checkpoints,
    cache: PageCache,
    idle: Sequence[Region],
    root: bytes,
    place: Place,
    images: Sequence[Image],
    from_disk_tier: bool,
) -> bool:
    """`images` are the KV of the tokens after its last full page, and its state. Raises as `load_pages` does."""
    (rows, image), kv = images, checkpoints.settings.kv
    if len(image) != (expected_bytes := kv.state_image_bytes(place.position)):
        raise ValueError(f"a state has {len(image)} bytes instead of {expected_bytes}")
    floats, ring = np.frombuffer(image, "<f4", kv.recurrent_bytes // 4), memoryview(image)[kv.recurrent_bytes :]
    if not np.isfinite([floats.min(initial=0), floats.max(initial=0)]).all():
        raise ValueError("a state is not finite")
    if ring:
        _check(ring, len(ring))
    if place.position >= PAGE_TOKENS and not cache.tree.named(place.key.parent):
        return False
    if place.tokens and not load_pages(cache, idle, root, [page_key(place.key.parent, place.tokens)], [rows], False):
        return False
    if checkpoint := checkpoints.load(place, image):
        checkpoint.is_stored |= from_disk_tier
    return checkpoint is not None


def _check(image: Image, expected_bytes: int) -> None:
    if len(image) != expected_bytes:
        raise ValueError(f"a page's KV has {len(image)} bytes instead of {expected_bytes}")
    if (np.frombuffer(image, "<u2") & _F16_EXPONENT).max() == _F16_EXPONENT:
        raise ValueError("a page's KV is not finite")
