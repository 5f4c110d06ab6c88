"""An assistant on the GPU: attention over another runner's KV, and logits by clusters."""

import pytest

from tests.cuda.parts import CUDA
from warmslot.kernels.kv_format import KvFormat
from warmslot.kernels.reference.comparisons import assistant


def test_quick_clustered_logits():
    assistant.clustered_logits(CUDA, "f16", 3, 64, [1, 2])


@pytest.mark.slow
def test_borrowed_kv_where_a_page_leaves_the_tail():
    assistant.borrowed_kv(CUDA, KvFormat.of("q4_0", "q4_0", 64), 3, [128])
