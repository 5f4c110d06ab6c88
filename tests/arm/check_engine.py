"""A tiny GGUF model through the loader and the engine, on emulated ARM CPUs."""

from dataclasses import replace

import pytest

from tests.arm.serving import generate
from tests.engine.rig import PLAIN, drawn, make_request, prompt
from tests.tiny_models import write_gguf, write_tiny_model

FIRST, OTHER = make_request(prompt(0, 80), 8, PLAIN[0]), make_request(prompt(1, 9), 8)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Every path rounds the inputs of Q4_0 alike, which is not so for Q8_0."""
    folder = tmp_path_factory.mktemp("model")
    return write_gguf(write_tiny_model(folder / "original"), folder / "model.gguf", "q4_0")


def on(arm, model, rounds, **options):
    return arm.call(lambda: generate(model, rounds, **options))


def test_it_draws_what_the_host_draws(arm, model):
    found, expected = (drawn(each[FIRST.id]) for each in (on(arm, model, [[FIRST]]), generate(model, [[FIRST]])))
    assert len(found) == 8 and [token for token, *_ in found] == [token for token, *_ in expected]
    assert [logprob for _, logprob, *_ in found] == pytest.approx([logprob for _, logprob, *_ in expected], abs=0.02)


def test_batching_chunking_threads_and_the_cache_change_no_bit(arm, model):
    again = replace(FIRST, id=-1)
    together = on(arm, model, [[FIRST, OTHER], [again]], threads=2, batch_tokens=17, slots=2)
    for request in FIRST, OTHER:
        assert drawn(together[request.id]) == drawn(on(arm, model, [[request]], threads=1)[request.id])
    assert drawn(together[again.id]) == drawn(together[FIRST.id]) and together[again.id][-1].cached_tokens >= 64
