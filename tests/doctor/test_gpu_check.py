"""The command for a machine with a GPU, rehearsed on the simulator."""

import re
import sys
from importlib.metadata import packages_distributions, requires

import numpy as np
import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks import gpu_check, gpu_reuse, gpu_speed
from benchmarks.gpu_models import llama, random_prompt, random_weights
from benchmarks.gpu_peers import EagerLlama
from tests.logits import logits_of
from warmslot.kernels.paging import pages_for
from warmslot.models.architecture import kv_shape

pytestmark = pytest.mark.slow


def with_requirements(packages):
    found, waiting = set(), list(map(Requirement, packages))
    while waiting:
        package = waiting.pop()
        for extra in "", *package.extras:
            if (key := (canonicalize_name(package.name), extra)) not in found:
                found.add(key)
                required = map(Requirement, requires(package.name) or ())
                waiting += [each for each in required if not each.marker or each.marker.evaluate({"extra": extra})]
    return {name for name, _ in found}


def modules_beyond(packages):
    allowed = with_requirements(packages) | {"warmslot"}
    providers = packages_distributions().items()
    return {module for module, names in providers if allowed.isdisjoint(map(canonicalize_name, names))} - {
        "benchmarks",
        "tests",
    }


def test_every_part_runs_with_only_the_listed_packages(python, tmp_path):
    absent = modules_beyond(gpu_check.PACKAGES)
    assert {"ray", "gguf", "llguidance", "msgspec", "pytest_asyncio", "aiohttp"} <= absent
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({absent}))\n")
    variables = {
        "PYTHONPATH": str(tmp_path),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "XDG_CACHE_HOME": str(tmp_path),
    }
    status, output = python("benchmarks.gpu_check", "--toy", "--logs", tmp_path, **variables)
    assert status == 0, output
    assert sorted(re.findall(r"== (\w+): passed", output)) == ["benchmark", "doctor", "reuse", "tests"]
    assert len(re.findall(r"(?m)\| (met|missed) \|$", output)) == 16
    assert (tmp_path / "reuse.log").read_text().count("ok  ") == 4


@pytest.mark.parametrize(
    ("command", "fault"),
    [
        ([sys.executable, "-c", "print('the cause'); raise SystemExit(3)"], "exit status 3 .*\nthe cause"),
        ([sys.executable, "-c", "import signal; signal.pause()"], "not done in 1 s"),
        (["/no/such/sanitizer"], "sanitizer is not installed"),
    ],
)
def test_a_part_that_fails_hangs_or_cannot_start_is_a_failure(command, fault, tmp_path, capsys):
    assert not gpu_check.run(gpu_check.Part("it", command, 1 if "done" in fault else 60), tmp_path, toy=True)
    assert re.match(f"== it: FAILED, {fault}", capsys.readouterr().out)


def test_the_hosts_time_is_measured_against_a_stand_in_for_the_driver(python):
    status, output = python("benchmarks.gpu_host", "-r", 1)
    assert status == 0 and len(re.findall(r"(?m)\| \d+\.\d+ \|$", output)) == 9, output


@pytest.mark.parametrize("context_tokens", gpu_reuse.CONTEXTS)
def test_a_long_context_spans_more_than_2_to_the_31_elements(context_tokens):
    assert 2**31 < pages_for(context_tokens) * kv_shape(gpu_reuse.wide_model(context_tokens)).page_bytes // 2 < 2**32


@pytest.mark.parametrize("kind", ["bf16", "q4_0"])
def test_random_weights_give_logits_of_an_ordinary_spread(kind):
    config = llama(2, 128, 256, 4, 2, 32, 300)
    assert 0.5 < logits_of(random_weights(config, kind), random_prompt(config, 9)).std() < 2


def test_the_benchmarks_families_have_their_real_sizes():
    sizes = gpu_speed.Sizes()
    hybrid, mixture = (random_weights(config, "iq4_nl") for config in (sizes.hybrid, sizes.mixture))
    parameters = [each.nbytes * 8 / 4.5 / 1e9 for each in (hybrid, mixture)]
    assert parameters == pytest.approx([27, 30.5], abs=0.3)
    assert gpu_speed.bytes_per_token(mixture, sizes) * 8 / 4.5 / 1e9 == pytest.approx(3.1, abs=0.1)


def test_the_eager_peer_is_the_same_model():
    config = llama(2, 128, 256, 4, 2, 32, 300)
    weights, prompt = random_weights(config, "bf16"), random_prompt(config, 9)
    eager = EagerLlama(weights, len(prompt), torch.device("cpu"))
    found = [eager.logits(torch.tensor(prompt[:-1]), 0), eager.logits(torch.tensor(prompt[-1:]), 8)]
    np.testing.assert_allclose(torch.stack(found).float(), logits_of(weights, prompt)[-2:], atol=0.1)
