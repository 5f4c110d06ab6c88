"""How the flags and the memory size an engine."""

from contextlib import nullcontext
from dataclasses import astuple, replace
from types import SimpleNamespace

import pytest

from warmslot.errors import StartupError
from warmslot.flags.parsing import parse_flags
from warmslot.kernels.weights import Weight
from warmslot.loading import builder
from warmslot.loading.builder import Memory, plan_limits
from warmslot.loading.devices import _fitted_to_host
from warmslot.loading.offload import Offload
from warmslot.models.spec import (
    AttentionSpec,
    LayerSpec,
    LinearAttentionSpec,
    MlpSpec,
    ModelSpec,
    ModelWeights,
    RopeSpec,
)

GB = 10**9
TOKEN_BYTES = 131_072
LAYER = LayerSpec(AttentionSpec(32, 8, 128, RopeSpec(())), MlpSpec(14336))
WEIGHTS = ModelWeights(
    ModelSpec("llama", (LAYER,) * 32, 4096, 128_256, 32_768, 1e-5),
    {"blk.0.all": Weight("f16", 2_000_000, 4000, None)},  # 16 GB
    {},
)


def plan(line, gigabytes=1000, working_bytes=lambda limits: GB, weights=WEIGHTS):
    memory = Memory("GPU memory", int(gigabytes * GB), working_bytes, "the buffers")
    return plan_limits(weights, parse_flags(line.split(), {})[0], memory)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", (512, 4, 32_768, 512)),
        ("-c 1000", (512, 4, 1000, 16)),
        ("-np 2", (512, 2, 32_768, 1024)),
        ("-np 4 -c 8192", (512, 4, 2048, 128)),
        ("-np 3 -c 1000", (512, 3, 512, 24)),
        ("-np 8 -kvu -c 8192", (512, 8, 8192, 128)),
        ("-b 100", (100, 4, 32_768, 512)),
        ("-b 4096", (512, 4, 32_768, 512)),
        ("-ub 4096", (2048, 4, 32_768, 512)),
        ("-b 2 -np 16 -kvu", (16, 16, 32_768, 512)),
        ("--device cuda", (2048, 4, 32_768, 2048)),
        ("--device cuda -ub 256 -c 1000", (256, 4, 1000, 16)),
    ],
)
def test_flags_size_the_batch_the_slots_and_the_pool(line, expected, caplog):
    assert astuple(plan(line)) == (*expected, 0, 0, 0, 32)
    assert not caplog.messages


@pytest.mark.parametrize(("line", "pages"), [("-c 65536", 1024), ("-c 1000000", 2048), ("-np 2 -c 1000000", 1024)])
def test_a_slot_never_exceeds_the_trained_context(line, pages, caplog):
    limits = plan(line)
    assert (limits.context_tokens, limits.pages) == (32_768, pages)
    [message] = caplog.messages
    assert message.startswith("a slot's context is capped at the 32768 tokens that the model was trained on; --rope")


@pytest.mark.parametrize("line", ["", "-np 4", "--device cuda"])
def test_an_unsized_pool_takes_most_of_what_is_left(line, caplog):
    assert plan(line, 20).pages * 64 * TOKEN_BYTES == pytest.approx(0.8 * 3 * GB, rel=0.02)
    [message] = caplog.messages
    assert "the context is cut from" in message and "to fit in GPU memory" in message


def test_a_gpus_pool_may_hold_more_than_one_context_and_less_than_all(caplog):
    limits = plan("--device cuda", 30)
    assert limits.context_tokens == 32_768 and 512 < limits.pages < 2048 and not caplog.messages


def test_buffers_that_grow_with_the_context_do_not_crowd_out_the_pool():
    endless = replace(WEIGHTS, spec=replace(WEIGHTS.spec, trained_context=10**7))
    limits = plan("", 20, lambda limits: 10_000 * limits.context_tokens, endless)
    assert 20_000 < limits.context_tokens < 4 * GB / (TOKEN_BYTES + 10_000)


@pytest.mark.parametrize(
    ("line", "gigabytes", "needed"), [("", 12, "17.5"), ("", 17.2, "17.5"), ("-c 32768", 20, "21.3")]
)
def test_what_does_not_fit_is_refused_with_both_sizes(line, gigabytes, needed):
    with pytest.raises(
        StartupError, match=rf"^not enough GPU memory: {needed} GB needed .* {gigabytes:.1f} GB available"
    ):
        plan(line, gigabytes)


def test_on_the_host_every_slots_process_counts(monkeypatch):
    monkeypatch.setattr(builder, "available_memory_bytes", lambda: 18 * GB)
    assert plan_limits(WEIGHTS, parse_flags(["-c", "4096"], {})[0]).pages == 64
    with pytest.raises(StartupError, match=r"^not enough memory: 20.6 GB .* the processes of 64 slots\), 18.0 GB"):
        plan_limits(WEIGHTS, parse_flags(["-c", "4096", "-np", "64", "-kvu"], {})[0])


def test_states_and_their_copies_count(monkeypatch):
    """Of 157 MB each, as those of a 27B hybrid."""
    recurrent = replace(LAYER, mixer=LinearAttentionSpec(16, 128, 48, 128, 4))
    hybrid = replace(WEIGHTS, spec=replace(WEIGHTS.spec, layers=(recurrent, recurrent, recurrent, LAYER) * 16))
    monkeypatch.setattr(builder, "available_memory_bytes", lambda: 19 * GB)
    assert plan_limits(hybrid, parse_flags(["-c", "4096", "--ctx-checkpoints", "0"], {})[0]).states == 4
    for gigabytes, states in (21, 20), (20, 16), (19.5, 12), (19, 8):
        monkeypatch.setattr(builder, "available_memory_bytes", lambda gigabytes=gigabytes: int(gigabytes * GB))
        assert plan_limits(hybrid, parse_flags(["-c", "4096"], {})[0]).states == states
    monkeypatch.setattr(builder, "available_memory_bytes", lambda: 18 * GB)
    with pytest.raises(StartupError, match=r"^not enough memory: 18.5 GB .* the processes and states of 4 slots"):
        plan_limits(hybrid, parse_flags(["-c", "4096"], {})[0])
    with pytest.raises(StartupError, match=r"--ctx-checkpoints 0 would free 0.6 GB$"):
        plan_limits(hybrid, parse_flags(["-c", "4096"], {})[0])


def with_large_windows():
    """The KV of Gemma 4 31B, whose window takes 840 MB."""
    local = replace(LAYER, mixer=AttentionSpec(32, 16, 256, RopeSpec(()), 1024, keeps_window_only=True))
    layers = (local,) * 5 + (replace(LAYER, mixer=AttentionSpec(32, 4, 512, RopeSpec(()))),)
    return replace(WEIGHTS, spec=replace(WEIGHTS.spec, layers=layers * 10, trained_context=262_144))


def plan_on_host(line, gigabytes, monkeypatch):
    monkeypatch.setattr(builder, "available_memory_bytes", lambda: int(gigabytes * GB))
    return plan_limits(with_large_windows(), parse_flags(line.split(), {})[0])


def test_copies_of_large_states_do_not_crowd_out_the_context(monkeypatch):
    plans = [plan_on_host("", gigabytes, monkeypatch) for gigabytes in range(29, 70)]
    assert min(each.context_tokens for each in plans) > 32_768
    assert [each.states for each in plans] == sorted(each.states for each in plans)
    assert (plans[0].states, plans[-1].states, plans[-1].context_tokens) == (8, 20, 262_144)
    assert plan_on_host("-c 4096", 37, monkeypatch).states == 20


def test_a_refusal_names_swa_full_where_whole_layers_take_less_than_the_windows(monkeypatch):
    with pytest.raises(StartupError, match=r"; --swa-full would free 4.6 GB; --ctx-checkpoints 0 would free 3.6 GB$"):
        plan_on_host("-c 4096", 24, monkeypatch)
    with pytest.raises(StartupError, match=r"quantise the model; --ctx-checkpoints 0 would"):
        plan_on_host("-c 32768", 24, monkeypatch)


@pytest.mark.parametrize(("gigabytes", "states"), [(30, 20), (25, 12), (23, 8), (20, None)])
def test_the_cpus_share_of_a_model_gets_only_the_copies_that_fit_there(monkeypatch, gigabytes, states):
    weights, settings = with_large_windows(), parse_flags(["-c", "4096", "--device", "cuda", "-ngl", "24"], {})[0]
    on_gpu = plan_limits(weights, settings, Memory("GPU memory", 80 * GB, lambda limits: GB, "the buffers"))
    monkeypatch.setattr(builder, "available_memory_bytes", lambda: gigabytes * GB)
    with nullcontext() if states else pytest.raises(StartupError, match="not enough memory for the CPU's share"):
        assert _fitted_to_host(Offload.of(weights, settings), on_gpu, settings) == replace(on_gpu, states=states)


def test_a_vision_encoder_counts_where_it_runs():
    seeing = replace(WEIGHTS, vision=SimpleNamespace(nbytes=2 * GB, two_way_tokens=0))
    assert plan("-c 4096 --device cuda --no-mmproj-offload", 18, weights=seeing).pages == 64
    with pytest.raises(StartupError, match=r"18.0 GB of weights"):
        plan("-c 4096 --device cuda", 18, weights=seeing)
