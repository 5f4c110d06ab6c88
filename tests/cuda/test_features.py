"""The doctor's smallest comparisons for the operations that only some families have."""

import pytest

from warmslot.kernels.cuda.runner import CudaRunner
from warmslot.kernels.reference.comparisons import comparisons

FEATURES = ["mamba and sigmoid gates", "streams", "history", "latent", "sparse", "relative", "sigmoid routing"]
CHECKS = dict(comparisons(CudaRunner, "cuda", "tiny", FEATURES))


@pytest.mark.parametrize("name", CHECKS)
def test_quick_comparisons(name):
    CHECKS[name]()
