"""Serving on a real cluster: as a job and by its address, with nodes that come and go."""

import json
import re
import shlex
import shutil
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import islice

import pytest
import yaml

from tests.cluster.ray_nodes import ROOT, Cluster, free_port
from tests.cluster.timers import next_wake_up_s
from tests.front_ends.support import front_ends
from tests.http.wire import post, response, wait_for_log
from tests.router.test_servers import check_swapping
from tests.server import Server, wait_until
from tests.tiny_models import write_tiny_model
from warmslot.actors.ray_host.job import JOB_VARIABLE
from warmslot.flags.parsing import parse_flags

pytestmark = pytest.mark.slow

LONG = {"prompt": [5, 6, 7], "n_predict": 2000, "ignore_eos": True, "seed": 1, "return_tokens": True}
SLOWLY_READ = LONG | {"stream": True, "n_probs": 100}  # far more than the sockets hold, so it waits for its reader
SMALL = "-np", 1, "-c", 4096, "-t", 1, "--cache-ram", 0


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("cluster-model"))


@pytest.fixture(scope="module")
def cluster():
    with closing(Cluster()) as cluster:
        cluster.head.wait()
        cluster.worker = cluster.add_node(gpus=2, forwards_logs=True).wait()
        yield cluster


class Client(Server):
    def __init__(self, url, headers):
        self.url, self.headers = url, headers


def health(server):
    with suppress(urllib.error.URLError, ConnectionError):
        return server.call("/health")
    return None, None


def tokens_in(answer):
    for line in answer:
        if line.startswith(b"data:"):
            yield from json.loads(line[5:])["tokens"]


def test_the_cluster_file_passes_rays_schema_and_allows_time_to_stop():
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    validate_config(prepare_config(config))
    assert config["provider"].keys() == {"type", "head_ip", "worker_ips"}  # which the schema leaves open
    for commands in config["head_start_ray_commands"], config["worker_start_ray_commands"]:
        assert "RAY_JOB_STOP_WAIT_TIME_S=300" in commands[-1] and "RAY_AUTH_MODE=token" in commands[-1]


def test_the_kuberay_manifest_leaves_rays_token_to_the_operator_and_serves_where_its_service_points():
    import ray

    [manifest] = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/guide/deploy.md").read_text(), re.DOTALL)
    job, service = (document["spec"] for document in yaml.safe_load_all(manifest))
    head, [workers] = (spec := job["rayClusterSpec"])["headGroupSpec"], spec["workerGroupSpecs"]
    assert spec["authOptions"] == {"mode": "token"}
    assert spec["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]
    [front_end], [worker] = (group["template"]["spec"]["containers"] for group in (head, workers))
    variables = {variable["name"]: "secret" for variable in front_end["env"]}
    assert "envFrom" not in front_end and not any(name.startswith("RAY_") for name in variables)
    assert worker.keys().isdisjoint({"env", "envFrom"})

    variables |= yaml.safe_load(job["runtimeEnvYAML"])["env_vars"] | {JOB_VARIABLE: "{}"}
    settings, notes = parse_flags(shlex.split(job["entrypoint"].removeprefix("python -m warmslot serve")), variables)
    assert (
        not notes
        and settings.http.api_keys
        and settings.http.drain_timeout_s
        and settings.cluster.replicas == workers["replicas"]
    )
    assert service["ports"] == [{"port": settings.http.port}]
    assert service["selector"] == head["template"]["metadata"]["labels"]
    metrics_port = int(head["rayStartParams"].get("metrics-export-port", 8080))  # which KubeRay sets otherwise
    assert metrics_port not in (settings.http.port, settings.cluster.token_port)
    ports = {port["name"]: port["containerPort"] for port in front_end["ports"]}
    assert ports == {"gcs-server": 6379, "dashboard": 8265, "metrics": metrics_port}


def test_stopping_a_job_lets_a_long_stream_end_saves_the_cache_and_frees_every_actor(cluster, model, tmp_path):
    port, address = free_port(), f"--address={cluster.jobs_url}"
    server = Client(f"http://127.0.0.1:{port}", {})
    flags = "-m", model, "--port", port, "--device", "cpu", "--kv-disk-dir", tmp_path, *SMALL
    environment = yaml.safe_load((ROOT / "runtime-env.yaml").read_text())
    environment["env_vars"]["HF_TOKEN"] = "secret"
    options = "--submission-id=serve", "--no-wait", "--working-dir", ".", "--runtime-env-json", json.dumps(environment)
    submitted = cluster.ray("job", "submit", address, *options, "--", "python", "-m", "warmslot", "serve", *flags)
    assert submitted.returncode == 0, submitted.stderr
    jobs = Client(cluster.jobs_url, {"Authorization": f"Bearer {cluster.variables['RAY_AUTH_TOKEN']}"})
    wait_until(
        lambda: time.sleep(0.2) or health(server)[0] == 200 or "FAIL" in jobs.json("/api/jobs/serve")["status"], 180
    )
    assert health(server)[0] == 200, jobs.json("/api/jobs/serve/logs")["logs"]
    [device] = cluster.worker.processes("ray::Device")
    assert cluster.worker.processes("ray::Slot") and cluster.head.processes("ray::Scheduler")
    assert "working_dir_files" in device.cwd()
    assert [actor.environ()["HF_TOKEN"] for actor in cluster.actors()] == [""] * 3

    with post(server, "/completion", SLOWLY_READ, receive_buffer_bytes=4096) as connection:
        tokens = list(islice(stream := tokens_in(response(connection)), 10))
        assert cluster.ray("job", "stop", address, "--no-wait", "serve").returncode == 0
        wait_until(lambda: health(server)[0] == 503)
        with ThreadPoolExecutor() as pool:  # meanwhile, see that the timers of a joined cluster are left alone
            wake_ups_s = pool.map(next_wake_up_s, cluster.actors())
            with pytest.raises(AssertionError):  # Ray would have killed it by now
                wait_until(lambda: not device.is_running(), 4)
        assert [0 < wake_up_s <= 0.01 for wake_up_s in wake_ups_s] == [True] * 3
        tokens += stream
    assert len(tokens) == LONG["n_predict"]
    wait_until(lambda: not cluster.actors() and jobs.json("/api/jobs/serve")["status"] == "STOPPED")
    assert "Traceback" not in jobs.json("/api/jobs/serve/logs")["logs"]
    assert len(list(tmp_path.rglob("*.kv"))) >= len(tokens) // 64


def test_a_batch_runs_as_a_job(cluster, model, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    request = {"url": "/v1/completions", "body": {"prompt": "a", "max_tokens": 3, "ignore_eos": True}}
    source.write_text("".join(json.dumps(request | {"custom_id": name}) + "\n" for name in "ab"))
    depths = range(900, 1010, 5)  # around where a line can be read once, but not again from deeper in the stack
    with source.open("a") as file:
        for depth in depths:
            line = json.dumps(request | {"custom_id": str(depth), "body": {"prompt": "?"}})
            print(line.replace('"?"', "[" * depth + "]" * depth), file=file)
    options = f"--address={cluster.jobs_url}", "--working-dir", ".", "--runtime-env", "runtime-env.yaml"
    command = "python", "-m", "warmslot", "batch", source, target, "-m", model, "--device", "cpu", *SMALL
    finished = cluster.ray("job", "submit", *options, "--", *command)
    assert finished.returncode == 0, finished.stdout
    results = [json.loads(line) for line in target.read_text().splitlines()]
    bodies = {each["custom_id"]: each["response"]["body"] for each in results if not each["error"]}
    assert {name: body["usage"]["completion_tokens"] for name, body in bodies.items()} == {"a": 3, "b": 3}
    assert len(results) == 2 + len(depths)
    wait_until(lambda: not cluster.actors())


def test_a_wrong_token_and_a_model_that_a_node_lacks_are_named(cluster, model):
    (cluster.head.home / "model").symlink_to(model)
    at_head = cluster.variables | {"HOME": str(cluster.head.home)}
    flags = "-m", "~/model", "--ray-address", cluster.address, "--device", "cpu"
    servers = Server(*flags, env=at_head), Server(*flags, env=at_head | {"RAY_AUTH_TOKEN": "0" * 64})
    causes = r"replica 0 on node 127.0.0.1 \(\w+\): cannot load ~/model: no such file", "cannot join the Ray cluster"
    for server, cause in zip(servers, causes, strict=True):
        with pytest.raises(RuntimeError, match=f"warmslot: error: {cause}"), server:
            pass
    wait_until(lambda: not cluster.actors())


def test_a_routers_models_share_the_gpus_and_wake_warm(cluster, model, tmp_path):
    shutil.copytree(model, tmp_path / "plain")
    write_tiny_model(tmp_path / "hybrid", "qwen3_5")
    flags = "--models-dir", tmp_path, "--models-max", 1, "--ray-address", cluster.address, "--replicas", 2
    with Server(*flags, "-np", 1, "-c", 512, "-t", 1, env=cluster.variables) as server:
        check_swapping(server)
        assert len(cluster.worker.processes("ray::Device")) == 4
        server.json("/models/unload", {"model": "plain"})
        wait_until(lambda: len(cluster.worker.processes("ray::Device")) == 2)
    wait_until(lambda: not cluster.actors())


def test_a_front_end_on_a_node_outlives_a_model_that_is_lost_in_its_sleep(cluster, model):
    flags = "-m", model, "--ray-address", cluster.address, "--front-ends", "127.0.0.1", "--sleep-idle-seconds", 1
    with Server(*flags, "--device", "cpu", *SMALL, env=cluster.variables) as server:
        expected = server.json("/completion", body := LONG | {"n_predict": 5})["tokens"]
        (front_end,) = [each for node in (cluster.head, cluster.worker) for each in front_ends(node.process.pid)]
        wait_until(lambda: server.json("/props")["is_sleeping"])
        logged = len(server.log)
        next(each for each in cluster.actors() if each.name().startswith("ray::Device")).kill()
        wait_for_log(server, "starting another", logged)
        assert server.json("/completion", body)["tokens"] == expected
        assert "loaded anew" in "".join(server.log) and front_end.is_running()
    assert server.process.returncode == 0 and "Traceback" not in "".join(server.log)
    wait_until(lambda: not cluster.actors())


def test_auto_takes_up_a_new_gpu_and_streams_outlive_its_node(cluster, model):
    """The GPUs are only declared, so each replica says that its own is unusable, and computes on the CPU."""
    flags = "-m", model, "--ray-address", cluster.address, "--replicas", "auto", "--device-timeout", 24, *SMALL
    with Server(*flags, env=cluster.variables) as server:
        assert server.json("/health") == {"status": "ok", "replicas": 2, "replicas_ready": 2}
        late = cluster.add_node(gpus=1).wait()
        wait_until(lambda: server.json("/health")["replicas_ready"] == 3, 120)
        assert [(slot["id"], slot["replica"]) for slot in server.json("/slots")] == [(0, 0), (1, 1), (2, 2)]
        assert len(cluster.worker.processes("ray::Slot")) == 2 and len(late.processes("ray::Slot")) == 1
        expected = server.json("/completion", LONG | {"id_slot": 0})["tokens"]
        short = LONG | {"id_slot": 2, "n_predict": 100}

        [frozen] = late.processes("ray::Slot")
        frozen.suspend()
        assert server.json("/completion", short)["tokens"] == expected[:100]
        wait_until(lambda: not frozen.is_running())

        with post(server, "/completion", SLOWLY_READ | {"id_slot": 2}, receive_buffer_bytes=4096) as connection:
            tokens = list(islice(stream := tokens_in(response(connection)), 10))
            late.kill()
            assert tokens + list(stream) == expected
        assert server.json("/health")["replicas_ready"] == 2
        assert [slot["is_ready"] for slot in server.json("/slots")] == [True, True, False]
        assert any(re.search(r"replica 2 on node .*; starting another", line) for line in server.log)

        cluster.add_node(gpus=1).wait()
        wait_until(lambda: server.json("/health") == {"status": "ok", "replicas": 3, "replicas_ready": 3}, 120)
        assert server.json("/completion", short)["tokens"] == expected[:100]
    wait_until(lambda: not cluster.actors())
