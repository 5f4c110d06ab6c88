"""Embeddings on the real kernels: against transformers, and bit for bit against a lone run."""

from contextlib import closing

import numpy as np
import pytest
import torch
import transformers

from tests.engine.rig import make_request, prompt
from tests.engine.test_exactness import cold, real_rig
from tests.models.reference import TOLERANCES, error_of
from tests.tiny_models import write_gguf, write_tiny_model
from warmslot.engine.messages import Lease
from warmslot.loading.builder import load_engine, plan_limits
from warmslot.loading.model import open_model
from warmslot.settings import Settings

POOLINGS = ["none", "mean", "cls", "last"]


def embedding_request(tokens, pooling):
    return make_request(tokens, 0, cache_prompt=False, pooling=pooling)


def embedding(outputs):
    assert outputs[-1].finish
    return b"".join(output.embedding for output in outputs)


def alone(each):
    with real_rig(1, batch_tokens=512) as rig:
        rig.run(each)
        return embedding(rig.outputs[each.id])


def embedded(settings, tokens, poolings):
    model = open_model(settings)
    with closing(load_engine(model.weights, plan_limits(model.weights, settings), settings)) as engine:
        for counter, pooling in enumerate(poolings):
            engine.begin(Lease(0, 0, counter), embedding_request(tokens, pooling))
            data = embedding([output for outputs in iter(engine.step, []) for output in outputs])
            yield np.frombuffer(data, "<f4").reshape(-1, model.weights.spec.hidden_size)


@pytest.mark.parametrize(("family", "layers"), [("llama", 1), ("qwen3", 2), ("gemma4", 6)])
def test_they_are_transformers_last_hidden_states(tmp_path, family, layers):
    """Gemma 4's last layers run again after each step, on a window that is shorter than the step."""
    folder, tokens = write_tiny_model(tmp_path, family, num_hidden_layers=layers), prompt(0, 90)
    with torch.no_grad():
        states = transformers.AutoModel.from_pretrained(folder)(torch.tensor([tokens])).last_hidden_state[0].numpy()
    settings = Settings.of(model=str(folder), context_tokens=256, batch_tokens=32, threads=1)
    expected = [states, states.mean(0, keepdims=True), states[:1], states[-1:]]
    for ours, theirs in zip(embedded(settings, tokens, POOLINGS), expected, strict=True):
        assert ours.shape == theirs.shape and error_of(ours, theirs) < TOLERANCES["f32"]


@pytest.mark.parametrize("pooling", POOLINGS)
@pytest.mark.parametrize("batch_tokens", [3, 37])
def test_beside_generation_with_the_prompt_cached(steps_in_flight, pooling, batch_tokens):
    talk = make_request(prompt(0, 150), 60)
    same, other = embedding_request(talk.prompt, pooling), embedding_request(prompt(1, 1), pooling)
    with real_rig(steps_in_flight, batch_tokens=batch_tokens) as rig:
        rig.begin(0, talk)
        while not rig.tokens(talk):
            rig.step()
        rig.begin(1, same)
        rig.begin(2, other)
        rig.settle()
        assert [embedding(rig.outputs[each.id]) for each in (same, other)] == [alone(same), alone(other)]
        assert rig.result(talk) == cold(talk)


@pytest.mark.parametrize("pooling", POOLINGS)
@pytest.mark.parametrize("ram_bytes", [0, None], ids=["computed again", "through RAM"])
def test_preempted(steps_in_flight, pooling, ram_bytes):
    """The older request needs a second page when the younger has begun the pool's last."""
    talk, text = make_request(prompt(0, 5), 200), embedding_request(prompt(1, 190), pooling)
    with real_rig(steps_in_flight, ram_bytes, batch_tokens=4, context_tokens=256, pages=4) as rig:
        rig.run(talk, text)
        assert embedding(rig.outputs[text.id]) == alone(text)
        assert (rig.computed_tokens > 204 + 190) == (ram_bytes == 0)
        assert [chunk.draw for chunk in rig.runner.submitted[-1]] == [None]


def test_an_input_leaves_nothing_in_the_cache(steps_in_flight):
    text = embedding_request(prompt(0, 200), "mean")
    with real_rig(steps_in_flight) as rig:
        rig.serve(text)
        assert not rig.cached(text.prompt) and rig.engine.pool.free_count == rig.engine.pool.size


@pytest.mark.parametrize(("number", "pooling"), [(None, None), (0, None), (1, "mean"), (2, "cls"), (3, "last")])
def test_a_gguf_file_names_its_pooling(tmp_path, number, pooling):
    path = write_gguf(write_tiny_model(tmp_path), tmp_path / "m.gguf", metadata={"llama.pooling_type": number})
    assert open_model(Settings.of(model=str(path))).pooling == pooling


@pytest.mark.parametrize(
    "config", ['{"pooling_mode_mean_tokens": false, "pooling_mode_lasttoken": true}', '{"pooling_mode": "lasttoken"}']
)
def test_a_sentence_transformers_folder_names_its_pooling_and_has_no_head(tmp_path, config):
    folder, tokens = write_tiny_model(tmp_path, "qwen3"), prompt(0, 9)
    settings = Settings.of(model=str(folder), context_tokens=64, threads=1)
    [expected] = embedded(settings, tokens, ["last"])
    assert open_model(settings).pooling is None
    transformers.AutoModel.from_pretrained(folder).save_pretrained(tmp_path / "bare")
    for path in (tmp_path / "bare").iterdir():
        path.replace(folder / path.name)
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text(config)
    assert open_model(settings).pooling == "last"
    assert np.array_equal(*embedded(settings, tokens, ["last"]), expected)
