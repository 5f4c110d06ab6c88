"""API keys reach no actor, and the hub's token only a process that may have to download."""

import os
import secrets
import threading
from collections import defaultdict
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from tests.cluster.ray_nodes import Cluster
from tests.front_ends.support import front_ends
from tests.models.mock_hub import MockHub
from tests.server import Server
from tests.tiny_models import write_tiny_model
from warmslot.actors.ray_host.driver import KEY_VARIABLES
from warmslot.actors.supervision.hosting import may_download
from warmslot.flags.options import OPTIONS
from warmslot.settings import DraftSettings, Settings

pytestmark = pytest.mark.slow

KEY, TOKEN, NODES_KEY = (secrets.token_hex(16) for _ in range(3))
SMALL = "-np", 1, "-c", 256, "-t", 1, "--cache-ram", 0, "--device", "cpu"
CACHE_HOME = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")  # so no kernel is compiled again
MAX_REGION_BYTES = 256 << 20  # larger ones are address space that is reserved for KV


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder = write_tiny_model(tmp_path_factory.mktemp("gated"))
    with MockHub() as hub:
        hub.repos["owner/gated"] = {path.name: path.read_bytes() for path in folder.iterdir()}
        hub.required_token = TOKEN
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.shutdown()


def secrets_in(process):
    """Searches the memory of one of the test's own processes, which has its environment and all that it was sent."""
    found = set()
    with Path(f"/proc/{process.pid}/mem").open("rb", buffering=0) as memory:
        for region in process.memory_maps(grouped=False):
            if region.perms == "rw-p" and region.rss and region.size <= MAX_REGION_BYTES:
                with suppress(OSError):
                    memory.seek(int(region.addr.partition("-")[0], 16))
                    content = memory.read(region.size)
                    found |= {secret for secret in (KEY, TOKEN, NODES_KEY) if secret.encode() in content}
    return found


def assert_serves(server):
    server.headers = {"Authorization": f"Bearer {KEY}"}
    assert server.json("/completion", {"prompt": "hello", "n_predict": 2, "ignore_eos": True})["stop"]
    assert secrets_in(psutil.Process(server.process.pid)) >= {KEY, TOKEN}


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_private_ray_gets_no_secret(hub, tmp_path, replicas):
    """Replicas then have to find what the front end has downloaded, although their `~` is another folder."""
    variables = {"HF_ENDPOINT": hub.url, "LLAMA_API_KEY": KEY, "HF_TOKEN": TOKEN}
    variables |= {"HOME": str(tmp_path), "HF_HOME": "~/hub", "XDG_CACHE_HOME": CACHE_HOME}
    with Server("-hf", "owner/gated", "--hf-token", TOKEN, "--replicas", replicas, *SMALL, env=variables) as server:
        assert_serves(server)
        family = psutil.Process(server.process.pid).children(recursive=True)
        actors = [process for process in family if process.name().startswith("ray::")]
        assert [secrets_in(actor) for actor in actors] == [set()] * (1 + 2 * replicas)


def test_on_a_cluster_only_the_device_gets_the_token_and_downloads_a_gated_model(hub, tmp_path, monkeypatch):
    """The device holds the token only while it downloads, so the actors are searched then too."""
    found = defaultdict(set)

    def search():
        for actor in cluster.actors():
            found[actor.name().partition("Actor")[0]] |= secrets_in(actor)

    def on_download(file):
        if file == "model.safetensors":
            search()

    monkeypatch.setattr(hub, "on_download", on_download)
    with closing(Cluster(takes_jobs=False, HF_ENDPOINT=hub.url, LLAMA_API_KEY=NODES_KEY)) as cluster:
        cluster.head.wait()
        worker = cluster.add_node(gpus=0).wait()
        flags = "-hf", "owner/gated", "--api-key", KEY, "--ray-address", cluster.address, *SMALL
        with Server(*flags, env=cluster.variables | {"HF_HOME": str(tmp_path), "HF_TOKEN": TOKEN}) as server:
            assert_serves(server)
            assert list(worker.home.rglob("model.safetensors"))
            search()
            assert found == {"ray::Device": {TOKEN}, "ray::Slot": set(), "ray::Scheduler": set()}


def test_a_front_end_that_downloads_nothing_gets_the_keys_but_not_the_token(tmp_path):
    with closing(Cluster(takes_jobs=False)) as cluster:
        nodes = cluster.head.wait(), cluster.add_node(gpus=0).wait()
        flags = "--api-key", KEY, "--hf-token", TOKEN, "--ray-address", cluster.address, "--front-ends", "127.0.0.1"
        with Server("-m", write_tiny_model(tmp_path), *flags, *SMALL, env=cluster.variables) as server:
            assert_serves(server)
            assert [secrets_in(each) for node in nodes for each in front_ends(node.process.pid)] == [{KEY}]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"model": __file__}, False),
        ({"model": "owner/name"}, True),
        ({"hf_repo": "owner/name", "offline": True}, False),
        ({"model": __file__, "draft": DraftSettings(hf_repo="owner/small")}, True),
        ({"model": __file__, "draft": DraftSettings(model="owner/small")}, True),
    ],
)
def test_a_node_may_download_only_what_is_named_on_the_hub(fields, expected):
    assert may_download(Settings.of(ray_address="auto", **fields)) == expected


def test_every_variable_that_holds_keys_is_hidden():
    takes_keys = next(option for option in OPTIONS if "--api-key" in option.names)
    assert set(takes_keys.variables) == set(KEY_VARIABLES)
