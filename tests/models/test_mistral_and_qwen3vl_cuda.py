"""Ministral 3, Mixtral and Qwen3-VL from their folders, against transformers."""

from contextlib import closing

import numpy as np
import pytest
import torch
import transformers

import tests.cuda.conftest  # noqa: F401 - it chooses between the GPU and the simulator
from tests.models.reference import error_of, reference_logits
from tests.models.support import load
from tests.multimodal.models import QWEN3_VL, write_vision_model
from tests.tiny_models import FAMILIES, write_tiny_model
from warmslot.kernels.cuda.runner import CudaRunner
from warmslot.kernels.interface import EngineLimits, Inserted, SequenceChunk
from warmslot.kernels.sampler_io import SamplerInput
from warmslot.models.architecture import build_ops, kv_shape

pytestmark = pytest.mark.slow

TOKENS = [7, 30, 2, 9, 100, 41, 8, 66, 5]
TOLERANCE = 0.01  # a GPU also rounds both sides of each product to f16
EARLY_TEMPERATURE = FAMILIES["ministral3"]["rope_parameters"] | {
    "original_max_position_embeddings": 7,
    "factor": 4.0,
}


def logits_on_gpu(folder, **first_chunk):
    """Returns the logits after a chunk of eight tokens, and after one more."""
    weights, logits = load(folder).weights, []
    *ops, sample = build_ops(weights)
    with closing(CudaRunner(ops, kv_shape(weights.spec), EngineLimits(8, 1, 64, 1, 1))) as runner:
        for tokens, position, fields in (TOKENS[:8], 0, first_chunk), (TOKENS[8:], 8, {}):
            runner.run([SequenceChunk(tokens, position, [0], SamplerInput(), **fields)])
            logits.append(runner.read(sample.logits, 1))
    return np.concatenate(logits)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("ministral3", {"rope_parameters": EARLY_TEMPERATURE}), ("mixtral", {"sliding_window": 3})],
)
def test_text_models(tmp_path, family, settings):
    folder = write_tiny_model(tmp_path, family, **settings)
    assert error_of(logits_on_gpu(folder), reference_logits(folder, TOKENS)[7:]) < TOLERANCE


@pytest.mark.parametrize("kind", QWEN3_VL)
def test_qwen3_vl_with_an_images_rows(tmp_path, kind):
    folder, rng = write_vision_model(tmp_path, kind), np.random.default_rng(0)
    image = Inserted(np.array([1, 2], np.int32), rng.standard_normal((2, 3 * 64), np.float32))
    coordinates = np.array([[0, 0, 0], [1, 1, 1], [1, 1, 2], *([at] * 3 for at in range(3, 9))], np.int32)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    embeddings, *features = torch.tensor(image.rows).split(64, 1)
    with torch.no_grad():
        rows = model.get_input_embeddings()(torch.tensor([TOKENS]))
        rows[0, 1:3] = embeddings
        hidden = model.model.language_model(
            inputs_embeds=rows,
            position_ids=torch.tensor(coordinates.T[:, None]).long(),
            visual_pos_masks=torch.tensor([[at in image.indexes for at in range(9)]]),
            deepstack_visual_embeds=features,
        )
        expected = model.lm_head(hidden.last_hidden_state)[0, 7:].numpy()
    assert error_of(logits_on_gpu(folder, inserted=image, coordinates=coordinates[:8]), expected) < TOLERANCE
