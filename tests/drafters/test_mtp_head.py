"""The MTP head's logits against torch, from each kind of file."""

import numpy as np
import pytest
import torch

from tests.drafters.support import Sequence, drafted, read, running, step
from tests.drafters.torch_head import TorchHead
from tests.engine.rig import prompt
from tests.models.reference import TOLERANCES, Quantised, error_of
from tests.models.support import weights_digest
from tests.tiny_models import write_gguf
from warmslot.kernels.interface import Inserted
from warmslot.loading.model import open_model

DEPTH = 3


def draft_with_logits(runner, head):
    logits = []
    for length in range(1, DEPTH + 1):
        [draft] = runner.propose([head], [length])
        logits.append(runner.drafter.read(runner.drafter_logits, 1)[0])
    return draft, np.stack(logits)


@torch.no_grad()
def expected_logits(head, tokens, draft, image=None, coordinates=None):
    """Each drafted token goes in with the head's own last hidden state."""
    embeddings, logits = head.embed([[*tokens, *draft]]), []
    if image:
        embeddings[0, image.indexes.tolist()] = torch.tensor(image.rows)

    def first(count):
        return embeddings[:, :count], None if coordinates is None else torch.tensor(coordinates[:count].T[:, None])

    hidden = head.hidden_states(*first(len(tokens) - 1))
    for count in range(len(tokens), len(tokens) + DEPTH):
        rows, positions = first(count)
        hidden = torch.cat([hidden, head(rows, hidden, positions)[:, -1:]], 1)
        logits.append(head.model.lm_head(hidden[0, -1]).numpy())
    return np.stack(logits)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "qwen3_next"])
def test_logits_match_torch_from_safetensors_and_gguf(folder_of, tmp_path, family):
    folder = folder_of(family)
    head = TorchHead(folder, tmp_path)
    for path in (folder, write_gguf(folder, tmp_path / "model.gguf", "f32")):
        with running(drafted(path)) as runner:
            sequence = read(runner, Sequence(prompt(0, 140), [5, 2, 7]))
            for _ in range(3):  # the later ones follow a rejected draft
                draft, logits = draft_with_logits(runner, sequence.chunk())
                assert draft == logits.argmax(1).tolist()
                assert error_of(logits, expected_logits(head, sequence.tokens, draft)) < TOLERANCES["f32"]
                step(runner, {sequence: sequence.chunk(draft)})


def test_it_reads_an_images_rows_and_coordinates(folder_of, tmp_path):
    folder, tokens = folder_of("qwen3_5"), prompt(0, 30)
    image = Inserted(np.arange(4, 16, dtype=np.int32), np.random.default_rng(0).standard_normal((12, 64), np.float32))
    places = [[at] * 3 for at in range(4)] + [[4, 4 + y, 4 + x] for y in range(3) for x in range(4)]
    coordinates = np.array(places + [[at] * 3 for at in range(8, 30)], np.int32)
    with running(drafted(folder)) as runner:
        sequence = Sequence(tokens, [0])
        step(runner, {sequence: sequence.chunk()._replace(inserted=image, coordinates=coordinates[:30])})
        step(runner, {sequence: sequence.chunk()._replace(coordinates=coordinates[30:31])})
        draft, logits = draft_with_logits(runner, sequence.chunk()._replace(coordinates=coordinates[31:32]))
    expected = expected_logits(TorchHead(folder, tmp_path), sequence.tokens, draft, image, coordinates)
    assert error_of(logits, expected) < TOLERANCES["f32"]


@pytest.mark.parametrize(("quantize", "most"), [(None, 0.03), ("q8_0", TOLERANCES["q8_0"])])
def test_quantised_kv_and_weights_stay_close(folder_of, tmp_path, quantize, most):
    folder = folder_of("qwen3_5")
    with running(drafted(folder, draft_kv="q8_0", quantize=quantize)) as runner:
        sequence = read(runner, Sequence(prompt(0, 70), [0, 1]))
        draft, logits = draft_with_logits(runner, sequence.chunk())
    with Quantised(head := TorchHead(folder, tmp_path), quantize):
        assert error_of(logits, expected_logits(head, sequence.tokens, draft)) < most


def test_a_head_in_a_file_of_its_own_is_the_same_head(folder_of, tmp_path):
    def keeping(is_wanted):
        return lambda tensors: [tensors.pop(name) for name in list(tensors) if not is_wanted(name)]

    folder = folder_of("qwen3_5")
    whole = write_gguf(folder, tmp_path / "whole.gguf")
    trunk = write_gguf(folder, tmp_path / "trunk.gguf", edit=keeping(lambda name: "blk.4." not in name))
    head = write_gguf(folder, tmp_path / "mtp-head.gguf", edit=keeping(lambda name: "blk.4." in name))
    apart = open_model(drafted(trunk, head, kind="draft-mtp")).weights
    assert weights_digest(apart.drafter) == weights_digest(open_model(drafted(whole)).weights.drafter)
