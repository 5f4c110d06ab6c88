"""The random models that the comparisons time."""

from dataclasses import replace

import gguf
import numpy as np
import pytest

from benchmarks.comparison.random_blocks import random_matrix
from benchmarks.comparison.random_gguf import q4_k_m, write_random_model
from benchmarks.comparison.tables import TYPES
from benchmarks.comparison.type_speed import SIZES
from benchmarks.random_models import MODELS
from tests.tiny_models import write_gguf, write_tiny_model
from warmslot.loading.model import open_model
from warmslot.settings import Settings


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vocabulary")
    return write_gguf(write_tiny_model(folder / "hf"), folder / "tiny.gguf")


@pytest.mark.parametrize("name", TYPES)
def test_random_blocks_have_the_size_asked_for_and_no_mean(name):
    kind = gguf.GGMLQuantizationType[name]
    values = gguf.dequantize(random_matrix(kind, (2, 128, 512), 0.02, np.random.default_rng(1)), kind)
    assert values.shape == (2, 128, 512)
    assert 0.02 / 1.5 < values.std() < 0.02 * 1.5  # the scales of MXFP4 are powers of two
    assert abs(values.mean()) < 0.05 * values.std()


@pytest.mark.parametrize(
    ("sizes", "recurrent", "experts"), [(SIZES, 0, 0), (MODELS["hybrid-2b"], 3, 0), (MODELS["experts-2b"], 0, 64)]
)
def test_each_architecture_loads(tmp_path, vocabulary, sizes, recurrent, experts):
    narrow = replace(sizes, layers=4, width=256, ffn_width=256)
    path = write_random_model(tmp_path / "random.gguf", narrow, q4_k_m, vocabulary)
    spec = open_model(Settings.of(model=str(path))).weights.spec
    assert len(spec.layers_with("recurrent")) == recurrent
    assert (spec.experts.count if spec.experts else 0) == experts
