"""A server on the CUDA engine, through real Ray, with numba's simulator for a GPU."""

import asyncio
import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import safetensors.numpy

from tests.doctor.conftest import ROOT
from tests.server import Server, wait_until
from warmslot.doctor import small_model
from warmslot.engine.messages import Lease
from warmslot.loading.builder import load_engine, plan_limits
from warmslot.loading.devices import choose_device
from warmslot.loading.model import open_model
from warmslot.requests import EngineRequest, SamplingParams
from warmslot.settings import Settings

pytestmark = pytest.mark.slow

PROMPT, OTHER_PROMPT = [5, 80, 31, 200, 7], [9, 10]
CHECKING = "comparing the kernels with their references"


@pytest.fixture(scope="module")
def server(toy_model, simulated):
    with Server("-m", toy_model, "--device", "cuda", "-np", "2", "-c", "512", "-b", "4", env=simulated) as server:
        yield server


def complete(server, prompt, **fields):
    """Each token with its logprob and the likeliest ones, and how much of the prompt was cached."""
    request = {"prompt": prompt, "n_predict": 3, "n_probs": 3, "temperature": 0, "cache_prompt": False}
    answer = server.json("/completion", request | fields)
    drawn = [
        (entry["id"], entry["logprob"], [(top["id"], top["logprob"]) for top in entry["top_logprobs"]])
        for entry in answer["completion_probabilities"]
    ]
    return drawn, answer["timings"]["cache_n"]


@pytest.fixture(scope="module")
def cold(server):
    return complete(server, PROMPT, id_slot=0)[0]


def test_cached_and_batched_replies_equal_the_cold_one(server, cold):
    assert complete(server, PROMPT, id_slot=1, cache_prompt=True) == (cold, len(PROMPT) - 1)
    with ThreadPoolExecutor() as pool:
        pool.submit(complete, server, OTHER_PROMPT, id_slot=0, temperature=1)
        assert complete(server, PROMPT, id_slot=1) == (cold, 0)


def test_its_logprobs_are_the_cpus(toy_model, cold):
    settings = Settings.of(model=str(toy_model), context_tokens=64, threads=1)
    weights = open_model(settings).weights
    with closing(load_engine(weights, plan_limits(weights, settings), settings)) as engine:
        engine.begin(Lease(0, 0, 0), EngineRequest(0, PROMPT, SamplingParams(seed=0, temperature=0), 3, top_logprobs=0))
        expected = [output for outputs in iter(engine.step, []) for output in outputs]
    assert [token for token, *_ in cold] == [output.token for output in expected]
    assert [logprob for _, logprob, _ in cold] == pytest.approx([output.logprob for output in expected], abs=0.01)


def test_props_name_the_device_and_only_its_actor_has_torch(server):
    props = server.json("/props")
    assert (props["device"], props["fast_prefill"], props["exact"]) == ("cuda", False, True)
    front_end = psutil.Process(server.process.pid)
    [user] = [
        process
        for process in (front_end, *front_end.children(recursive=True))
        if any("libtorch" in area.path or "cuda/bindings" in area.path for area in process.memory_maps())
    ]
    assert "DeviceActor" in " ".join(user.cmdline())


def test_the_first_start_checks_the_kernels_and_the_next_does_not(server, toy_model, simulated, monkeypatch, capfd):
    assert CHECKING in "".join(server.log)
    [path] = Path(simulated["XDG_CACHE_HOME"]).glob("warmslot/checked/*")
    found = json.loads(path.read_bytes())
    assert found["version"] == 4 and len(found["features"]) == 2 and "core" in found["features"]  # and the model's type

    monkeypatch.setattr(os, "environ", os.environ | simulated)
    settings = Settings.of(model=str(toy_model), device="cuda", context_tokens=64)
    asyncio.run(choose_device(open_model(settings).weights, settings))
    log = capfd.readouterr().err
    assert "running on numba's CUDA simulator" in log and CHECKING not in log


def test_kernels_that_have_changed_and_are_wrong_are_refused(server, toy_model, simulated, python, tmp_path):
    shutil.copytree(ROOT / "warmslot", tmp_path / "warmslot")
    with (tmp_path / "warmslot/kernels/cuda/runtime/primitives.py").open("a") as primitives:
        primitives.write("\ndef shuffle_xor(value, mask):\n    return value\n")
    flags = "-m", toy_model, "--device", "cuda", "--port", "0"
    status, output = python("warmslot", "serve", *flags, cwd=tmp_path, **simulated)
    assert status == 1 and "listening" not in output
    assert output.splitlines()[-1].startswith("warmslot: error: refusing to serve wrong numbers"), output
    assert len(list(Path(simulated["XDG_CACHE_HOME"]).glob("warmslot/checked/*"))) == 1


@pytest.mark.parametrize("fault", ["return lambda: None", "__import__('os').abort()"], ids=["wrong", "crashing"])
def test_a_gpu_whose_graphs_fail_is_served_without_them(cold, toy_model, simulated, tmp_path, monkeypatch, fault):
    shutil.copytree(ROOT / "warmslot", tmp_path / "warmslot")
    with (tmp_path / "warmslot/kernels/cuda/runtime/device.py").open("a") as device:
        device.write(f"\ndef capture(launches):\n    {fault}\n")
    monkeypatch.chdir(tmp_path)
    variables = simulated | {"PYTHONPATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    for retries in (2, 0) if "None" in fault else (2,):
        with Server("-m", toy_model, "--device", "cuda", "-np", "1", "-c", "64", "-b", "4", env=variables) as server:
            assert complete(server, PROMPT)[0] == cold
            log = "".join(server.log)
        assert log.count("trying again with") == retries
        assert "only with WARMSLOT_DISABLE_DEPENDENT_LAUNCH and WARMSLOT_DISABLE_CUDA_GRAPHS set" in log


def test_what_the_doctor_tunes_is_used_by_the_next_start_and_reported(
    toy_model, simulated, python, tmp_path, monkeypatch
):
    variables = simulated | {"XDG_CACHE_HOME": str(tmp_path)}
    (tmp_path / "quick.py").write_text(
        "import sys\n"
        "from warmslot.doctor import command, preflight\n"
        "from warmslot.kernels.reference import comparisons\n"
        "from warmslot.loading import builder\n"
        "preflight.THOROUGH_REPEATS, builder.GPU_BATCH_TOKENS = 1, 4\n"
        "comparisons.FEATURES = {name: comparisons.FEATURES[name] for name in ('core', 'f16', 'f32', 'bf16')}\n"
        "command.doctor(sys.argv[1:])\n"
    )
    status, output = python("quick", "--tune", "-m", toy_model, cwd=tmp_path, **variables)
    tuned = set(re.findall(r"(?m)^(.*): plan", output))
    assert status == 0 and len(tuned) > 3, output

    status, output = python("quick", "--device", "cuda", "--report", "report.json", cwd=tmp_path, **variables)
    report = json.loads(text := (tmp_path / "report.json").read_text())
    assert status == 0 and "/" not in text, output
    assert set(report["records"][0]["choices"]) == tuned and report["gpu"]["name"] == "numba's CUDA simulator"
    assert len(report["checks"]) == output.count("ok      ") and min(report["bytes_per_second"].values()) > 0

    monkeypatch.setattr(os, "environ", os.environ | variables)
    settings = Settings.of(model=str(toy_model), device="cuda", context_tokens=64)
    chosen, _ = asyncio.run(choose_device(open_model(settings).weights, settings))
    assert dict(chosen.assigned.ranks[0].choices).keys() == tuned


def test_a_gpu_sleeps_and_wakes_warm(toy_model, simulated, cold):
    flags = "-m", toy_model, "--device", "cuda", "-np", 1, "-c", 512, "-b", 4, "--sleep-idle-seconds", 1
    with Server(*flags, env=simulated) as server:
        complete(server, PROMPT, n_predict=1)
        wait_until(lambda: server.json("/props")["is_sleeping"])
        assert complete(server, PROMPT, cache_prompt=True) == (cold, len(PROMPT) - 1)


def test_each_replica_and_stage_gets_a_gpu_of_its_own(server, simulated, tmp_path):
    config = small_model.write_small_model(tmp_path, is_toy=True) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 2}))
    safetensors.numpy.save_file(small_model._tensors(2, 64), tmp_path / "model.safetensors")
    flags = "-m", tmp_path, "--device", "cuda", "-np", "1", "-c", "64", "-b", "4"
    with Server(*flags, "--replicas", 2, "-ts", "1,1", env=simulated | {"CUDA_VISIBLE_DEVICES": "3,4,5,6"}) as split:
        family = psutil.Process(split.process.pid).children(recursive=True)
        workers = [each for each in family if "warmslot.loading.parallel.worker" in each.cmdline()]
        logged = re.findall(r"layers (\d) to \d run on GPU (\d)", "".join(split.log))
        assert sorted(gpu for _, gpu in logged) == list("3456")
        assert {each.environ()["CUDA_VISIBLE_DEVICES"][0] for each in workers} == {
            gpu for at, gpu in logged if at == "0"
        }
        assert complete(split, [5, 9], id_slot=0, n_predict=1) == complete(split, [5, 9], id_slot=1, n_predict=1)
