"""The GPU's two-way attention over an image, in each kind of cache."""

import pytest

from tests.cuda.parts import CUDA, FAST
from warmslot.kernels.cuda import fast_prefill
from warmslot.kernels.kv_format import KvFormat
from warmslot.kernels.reference.comparisons import two_way
from warmslot.kernels.reference.comparisons.operations import Heads


def test_quick_in_pages():
    two_way.attention(CUDA, Heads(2, 1, 16), KvFormat(), 60, 68)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heads", "kv_format", "start", "end"),
    [
        (Heads(3, 1, 16, 20, sliding=True), KvFormat(), 210, 260),  # an item ends before the split that it must see
        (Heads(3, 1, 32, 20), KvFormat.of("q8_0", "q8_0"), 20, 68),
        (Heads(1, 1, 64, 200), KvFormat.of("kvarn4", "kvarn4"), 380, 388),  # group 1 leaves the tail inside the image
    ],
    ids=str,
)
def test_an_image_that_spans_items_and_tiles(heads, kv_format, start, end):
    two_way.attention(CUDA, heads, kv_format, start, end)


@pytest.mark.slow
def test_fast_prefill_leaves_an_image_to_the_exact_kernel(monkeypatch):
    monkeypatch.setattr(fast_prefill, "LEAST_ROWS", 8)
    two_way.attention(FAST, Heads(1, 1, 16), KvFormat(), 3, 12)
