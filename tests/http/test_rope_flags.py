"""A server under YaRN's flags serves the longer context, and uses no KV that was computed without them."""

import shutil

import numpy as np
import pytest
import torch

from tests.models.reference import reference_logits
from tests.models.support import SMOLLM, edit_json
from tests.server import Server
from tests.tiny_models import VOCAB_SIZE, write_tiny_model
from warmslot.flags.parsing import parse_flags
from warmslot.loading.builder import plan_limits
from warmslot.loading.model import open_model

pytestmark = pytest.mark.slow

LINE = ["--rope-scaling", "yarn", "--rope-scale", "1.25", "--yarn-orig-ctx", "8192", "-c", "10240"]
YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 1.25, "original_max_position_embeddings": 8192}
TOKENS = np.random.default_rng(0).integers(3, VOCAB_SIZE, 10239).tolist()


def test_the_line_gives_smollm2_its_10240_tokens(caplog):
    settings, _ = parse_flags(["-m", SMOLLM, "--device", "cpu", *LINE], {})
    assert plan_limits(open_model(settings).weights, settings).context_tokens == 10240
    assert "ignoring" not in caplog.text and "capped" not in caplog.text


def test_a_restart_under_yarn(tmp_path):
    def answer(server, length, **more):
        body = {"prompt": TOKENS[:length], "n_predict": 1, "n_probs": 5, "temperature": 0, "id_slot": 0}
        reply = server.json("/completion", body | more)
        top = reply["completion_probabilities"][0]["top_logprobs"]
        return {each["id"]: each["logprob"] for each in top}, reply["timings"]["cache_n"]

    folder = write_tiny_model(tmp_path / "model", context=8192)
    flags = "-m", folder, "-np", 1, "-t", 1, "--device", "cpu", "--slot-save-path", tmp_path
    flags += "--kv-disk-dir", tmp_path / "disk"
    with Server(*flags, "-c", 10240) as server:
        assert server.call("/completion", {"prompt": TOKENS})[0] == 400
        plain, _ = answer(server, 2500)
        server.json("/slots/0?action=save", {"filename": "plain"})
    assert sum(path.stat().st_size for path in (tmp_path / "disk").rglob("*") if path.is_file()) > 2000 * 256

    with Server(*flags, *LINE) as server:
        assert answer(server, 2100)[1] == 0
        server.json("/slots/0?action=restore", {"filename": "plain"})
        restored, _ = answer(server, 2500)
        assert restored == answer(server, 2500, cache_prompt=False)[0] != plain
        found, cached = answer(server, len(TOKENS))
    assert cached >= 2499

    edit_json((scaled := shutil.copytree(folder, tmp_path / "scaled")) / "config.json", rope_parameters=YARN)
    expected = torch.log_softmax(torch.from_numpy(reference_logits(scaled, TOKENS)[-1]), 0)
    assert list(found.values()) == pytest.approx(expected[list(found)].tolist(), abs=0.01)
