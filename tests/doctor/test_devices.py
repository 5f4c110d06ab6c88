"""Choosing the device, on machines that a stand-in for NVIDIA's driver describes."""

import asyncio
import os

import pytest

from benchmarks.gpu_models import llama, random_weights
from tests.kernels.parts import random_model
from warmslot.errors import NotEnoughMemoryError, StartupError
from warmslot.flags.parsing import parse_flags
from warmslot.loading import devices, gpu
from warmslot.loading.builder import plan_limits

WEIGHTS = random_model("f16")


class Driver:
    def __init__(self, status=0, capability=(9, 0), version=13000):
        self._status, self._attributes, self._version = status, dict(zip((75, 76), capability, strict=True)), version

    def cuInit(self, flags):
        return self._status

    def cuDeviceGet(self, handle, index):
        return 0

    def cuDeviceGetName(self, name, size, handle):
        name.value = b"Tesla V100"
        return 0

    def cuDeviceGetAttribute(self, value, attribute, handle):
        value[0] = self._attributes[attribute]
        return 0

    def cuDriverGetVersion(self, version):
        version[0] = self._version
        return 0


@pytest.fixture
def choose(monkeypatch):
    """The child process's work is done in this one. With `usable`, the GPU is taken to be sound."""

    def choose(line, driver, usable=False, most_layers=99, failures=0, weights=WEIGHTS):
        async def preflight(weights, settings, fallbacks):
            if len(settings.assigned.ranks[0].layers) > most_layers:
                raise NotEnoughMemoryError("not enough GPU memory")
            if fallbacks < failures:
                raise gpu.FailedCheckError(f"check {fallbacks} fails")
            stage = settings.assigned.ranks[0]._replace(switches=devices.FALLBACKS[:fallbacks])
            return (plan_limits(weights, settings), stage) if usable else gpu.open_gpu()

        monkeypatch.setattr(devices, "_preflight", preflight)
        for module in devices, gpu:
            monkeypatch.setattr(module, "load_driver", lambda: driver)
        return asyncio.run(devices.choose_device(weights, parse_flags(line.split(), {})[0]))[0]

    variables = {name: value for name, value in os.environ.items() if "CUDA" not in name}
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(gpu, "find_spec", lambda name: None)
    return choose


@pytest.mark.parametrize("driver", [None, Driver(status=100)])
def test_with_no_gpu_the_cpu_is_taken_in_silence_unless_a_gpu_was_asked_for(choose, caplog, driver):
    assert choose("", driver).hardware.device == "cpu" and not caplog.messages
    assert choose("-ngl 99", driver).hardware.device == "cpu"
    assert caplog.messages == ["running on the CPU: no NVIDIA GPU was found"]
    with pytest.raises(StartupError, match="no NVIDIA GPU was found"):
        choose("--device cuda", driver)


@pytest.mark.parametrize(
    ("driver", "cause"),
    [
        (Driver(), "the GPU needs the cuda extra"),
        (Driver(capability=(7, 5), version=12040), "the GPU needs the cuda12 extra"),
        (Driver(version=14000), "the GPU needs the cuda extra"),
        (Driver(capability=(7, 0)), "the Tesla V100 is sm_70; the kernels need sm_75 or newer"),
        (Driver(version=11080), "the NVIDIA driver runs CUDA 11; the kernels need CUDA 12 or newer"),
        (Driver(status=803), "the NVIDIA driver fails with CUDA error 803"),
    ],
)
def test_an_unusable_gpu_gets_one_line(choose, caplog, driver, cause):
    assert choose("", driver).hardware.device == "cpu"
    [message] = caplog.messages
    assert message.startswith(f"running on the CPU: {cause}")
    with pytest.raises(StartupError, match=cause):
        choose("--device cuda", driver)


@pytest.mark.parametrize(
    ("line", "device", "message"),
    [
        ("", "cuda", ""),
        ("-ngl 2", "cuda", ""),
        ("-ngl 0", "cpu", ""),
        ("-dev none", "cpu", ""),
        ("-ngl 1", "cuda", ""),
        (
            "--fast-prefill",
            "cuda",
            "--fast-prefill is not exact: a reply may depend on the cache and on other requests",
        ),
        ("--fast-prefill --device cpu", "cpu", "ignoring --fast-prefill: the model runs on the CPU"),
    ],
)
def test_flags_beside_a_sound_gpu(choose, caplog, line, device, message):
    settings = choose(line, Driver(), usable=True)
    assert (settings.hardware.device, settings.hardware.fast_prefill) == (device, line == "--fast-prefill")
    assert "\n".join(caplog.messages) == message


def test_a_driver_that_is_older_than_the_installed_libraries_names_the_extra_for_it(choose, monkeypatch):
    monkeypatch.setattr(gpu, "find_spec", lambda name: True)
    monkeypatch.setattr(gpu, "version", lambda name: "13.5.1")
    with pytest.raises(StartupError, match="runs CUDA 12 and not 13, so it needs the cuda12 extra"):
        choose("--device cuda", Driver(version=12080))
    monkeypatch.setattr(gpu, "version", lambda name: "12.9.4")
    monkeypatch.setattr(gpu, "distributions", lambda name: [name])
    with pytest.raises(StartupError, match="pip uninstall nvidia-nvvm"):
        choose("--device cuda", Driver(version=12080))


@pytest.mark.parametrize("failures", range(4))
def test_a_failed_check_is_tried_again_with_one_more_switch_each_time(choose, caplog, failures):
    order = "WARMSLOT_DISABLE_DEPENDENT_LAUNCH", "WARMSLOT_DISABLE_CUDA_GRAPHS", "WARMSLOT_PLAIN_TILES"
    [stage] = choose("", Driver(), usable=True, failures=failures).assigned.ranks
    assert stage.switches == order[:failures]
    assert caplog.messages == [
        f"check {at} fails; trying again with {name}=1" for at, name in enumerate(stage.switches)
    ]


def test_a_gpu_that_fails_with_every_switch_is_not_served_from(choose):
    with pytest.raises(StartupError, match="refusing to serve wrong numbers: check 3 fails"):
        choose("", Driver(), usable=True, failures=4)


def test_the_simulator_is_never_chosen_unasked(choose):
    os.environ["NUMBA_ENABLE_CUDASIM"] = "1"
    assert [choose(line, None, usable=True).hardware.device for line in ("", "--device cuda")] == ["cpu", "cuda"]


@pytest.mark.parametrize(
    ("visible", "name", "shown"),
    [(None, "CUDA2", "2"), ("3,GPU-ab", "CUDA1", "GPU-ab"), ("3,1", "auto", "3"), ("3", "CUDA1", "")],
)
def test_a_gpus_number_counts_among_the_visible_ones(choose, visible, name, shown):
    if visible:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible
    assert choose(f"--device {name}", Driver(), usable=True).assigned.ranks[-1].gpu == shown


@pytest.mark.parametrize(
    ("line", "most_layers", "gpus"),
    [("", 2, "4"), ("", 1, "4,6"), ("-sm layer", 2, "4,6"), ("-ts 0,1", 2, "6"), ("-dev CUDA1,CUDA0", 2, "6,4")],
)
def test_a_model_is_split_if_it_is_asked_for_or_too_large(choose, line, most_layers, gpus):
    os.environ["CUDA_VISIBLE_DEVICES"] = "4,6"
    stages = choose(line, Driver(), usable=True, most_layers=most_layers).assigned.ranks
    assert ",".join(stage.gpu for stage in stages) == gpus and os.environ["CUDA_VISIBLE_DEVICES"] == "4,6"
    assert [layer for stage in stages for layer in stage.layers] == [0, 1]


@pytest.mark.parametrize(
    ("line", "gpus"), [("-sm tensor", "4,6"), ("-sm row -ts 0,3,1", "6,7"), ("-sm tensor -dev CUDA2", "7")]
)
def test_tensor_parallelism_takes_as_many_gpus_as_it_can(choose, line, gpus):
    os.environ["CUDA_VISIBLE_DEVICES"] = "4,6,7"
    weights = random_weights(llama(2, 64, 64, 2, 2, 32, 32), "f16")
    ranks = choose(line, Driver(), usable=True, weights=weights).assigned.ranks
    assert ",".join(rank.gpu for rank in ranks) == gpus
    assert [(rank.layers, rank.shard, rank.shards) for rank in ranks] == [
        (range(2), at, len(ranks)) for at in range(len(ranks))
    ]
    with pytest.raises(StartupError, match="takes 2, 4 or 8 devices, not 3"):
        choose("-sm tensor -ts 1,1,1", Driver(), usable=True)


@pytest.mark.parametrize("line", ["-sm none", "-dev CUDA1"])
def test_a_model_that_may_not_be_split_is_refused(choose, line):
    os.environ["CUDA_VISIBLE_DEVICES"] = "4,6"
    with pytest.raises(NotEnoughMemoryError):
        choose(line, Driver(), usable=True, most_layers=1)


def test_a_line_for_two_gpus_still_runs_on_a_cpu(choose, caplog):
    assert choose("-sm layer -ts 1,1", None).assigned.ranks == () and "ignoring --split-mode" in caplog.text
    assert len(choose("-sm layer -ts 1,1 --device cpu", None).assigned.ranks) == 2
