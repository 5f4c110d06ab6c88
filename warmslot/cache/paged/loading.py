"""Taking in pages and checkpoints that were read from a file."""

from collections.abc import Sequence

from warmslot.cache.blobs import are_rows_finite, is_state_finite
from warmslot.cache.checkpoints.keys import CheckpointKey
from warmslot.cache.checkpoints.store import Checkpoints
from warmslot.cache.hashes import TOKEN_BYTES, PageKey, page_key
from warmslot.cache.messages import Origin
from warmslot.cache.paged.region import Region, give_up_idle_page
from warmslot.cache.paged.tiers import PageCache
from warmslot.kernels.interface import KvBlob
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.paging import PAGE_TOKENS


def load_pages(
    cache: PageCache,
    kv: KvShape,
    idle: Sequence[Region],
    root: bytes,
    keys: Sequence[PageKey],
    blobs: Sequence[KvBlob],
    origin: Origin,
) -> int:
    """Answers how many it took. Raises ValueError at a blob that no step could have computed."""
    for taken, (key, blob) in enumerate(zip(keys, blobs, strict=True)):
        _check(kv, blob, len(key.tokens) // TOKEN_BYTES * cache.token_bytes)
        parent, known = cache.tree.named(key.parent), cache.tree.covering(key)
        was_on_device = known is not None and known.page is not None
        node = cache.load(key, parent, blob, lambda: give_up_idle_page(idle)) if parent or key.parent == root else None
        if node is None:
            return taken
        if not was_on_device:
            node.origin = "replica" if origin == "replica" else "disk"
        if origin == "disk" and node.key == key:
            node.is_offered = node.is_stored = True
    return len(keys)


def load_checkpoint(
    checkpoints: Checkpoints,
    cache: PageCache,
    idle: Sequence[Region],
    root: bytes,
    place: CheckpointKey,
    blobs: Sequence[KvBlob],
    origin: Origin,
) -> bool:
    """`blobs` are the KV of the tokens after its last full page, and its state. Raises as `load_pages` does."""
    (rows, blob), kv = blobs, checkpoints.settings.kv
    if len(blob) != (expected_bytes := kv.state_blob_bytes(place.position)):
        raise ValueError(f"a state has {len(blob)} bytes instead of {expected_bytes}")
    if not is_state_finite(kv, blob, place.position):
        raise ValueError("a state is not finite")
    if place.position >= PAGE_TOKENS and not cache.tree.named(place.key.parent):
        return False
    last_page = page_key(place.key.parent, place.tokens)
    page_origin: Origin = "file" if origin == "disk" else origin  # the disk tier has that page only within this file
    if place.tokens and not load_pages(cache, kv, idle, root, [last_page], [rows], page_origin):
        return False
    if checkpoint := checkpoints.load(place, blob):
        checkpoint.is_stored |= origin == "disk"
    return checkpoint is not None


def _check(kv: KvShape, blob: KvBlob, expected_bytes: int) -> None:
    if len(blob) != expected_bytes:
        raise ValueError(f"a page's KV has {len(blob)} bytes instead of {expected_bytes}")
    if not are_rows_finite(kv, blob):
        raise ValueError("a page's KV is not finite")
