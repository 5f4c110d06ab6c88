"""What /metrics, /overview and the trace say of two replicas that draft, and that lose a device."""

import json
from itertools import islice
from pathlib import Path

import psutil
import pytest

from tests.cluster.test_deploy import LONG, SLOWLY_READ, tokens_in
from tests.http.wire import fresh_salt, post, response, wait_for_idle
from tests.server import Server, wait_until
from tests.tiny_models import write_tiny_model

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def server(home):
    """Its actors have another home than the one that ~ stands for."""
    (home / "model").mkdir()
    write_tiny_model(home / "model")
    flags = ["-m", "~/model", "--replicas", 2, "--device", "cpu", "-np", 1, "-c", 4096, "-t", 1, "--no-webui"]
    flags += ["--spec-type", "ngram-simple", "--metrics", "--trace", home / "trace"]
    with Server(*flags, env={"HOME": str(home), "XDG_CACHE_HOME": str(Path.home() / ".cache")}) as server:
        yield server


def reason_on(server, slot_id, salt):
    body = {"prompt": [8] * 30, "n_predict": 1, "id_slot": slot_id} | salt
    return server.json("/completion", body)["cache_miss"]["reason"]


def test_the_page_can_be_turned_off(server):
    for path in ("/", "/web/main.js"):
        status, answer = server.call(path)
        assert status == 404 and "--no-webui" in answer["error"]["message"]


def test_each_replica_has_its_own_drafts_and_prefixes(server):
    body = {"prompt": [9] * 20, "n_predict": 100, "logit_bias": [[100, 1000]], "id_slot": 1} | (salt := fresh_salt())
    before = server.metrics()
    timings = server.json("/completion", body)["timings"]
    grown = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert 0 < grown["warmslot_drafts_total 1"] == grown["llamacpp:spec_decode_num_drafts_total"] < timings["draft_n"]
    assert grown["warmslot_drafted_tokens_total 1"] == timings["draft_n"]
    assert grown["warmslot_accepted_draft_tokens_total 1"] == timings["draft_n_accepted"] > 50
    assert [grown[f"warmslot_generated_tokens_total {replica}"] for replica in (0, 1)] == [0, 100]

    wait_for_idle(server)
    overview = server.json(f"/overview?cache_salt={salt['cache_salt']}")
    assert [[slot["id"] for slot in replica["slots"]] for replica in overview["replicas"]] == [[0], [1]]
    assert [sum(branch["tokens"] for branch in each["prefixes"]) for each in overview["replicas"]] == [0, 119]
    assert [(row["replica"], row["slot"]) for row in overview["requests"]] == [(1, 1)]


def test_a_lost_device_shows_as_a_resumption_and_its_cache_as_evicted(server, home):
    salt = fresh_salt()
    family = psutil.Process(server.process.pid).children(recursive=True)
    assert [reason_on(server, slot_id, salt) for slot_id in (0, 1)] == ["new", "other_replica"]
    devices, before = [each for each in family if each.name().startswith("ray::Device")], server.metrics()
    with post(server, "/completion", SLOWLY_READ, receive_buffer_bytes=4096) as connection:
        tokens = list(islice(stream := tokens_in(response(connection)), 10))
        for device in devices:
            device.kill()
        wait_until(lambda: not any(replica["is_ready"] for replica in server.json("/overview")["replicas"]))
        tokens += stream
    wait_until(lambda: server.json("/health")["replicas_ready"] == 2)
    after = server.metrics()

    def grown(prefix):
        return sum(value - before.get(name, 0) for name, value in after.items() if name.startswith(prefix))

    assert grown("warmslot_resumptions_total") in (1, 2)  # it may have tried the other dead device
    assert grown("warmslot_first_token_seconds_count") == 1
    assert grown("warmslot_generated_tokens_total") == len(tokens) == LONG["n_predict"]
    assert after["warmslot_replica_up 0"] == after["warmslot_replica_up 1"] == 1
    assert all(value >= before.get(name, 0) for name, value in after.items() if "_total" in name or "_sum" in name)
    (resumed,) = (event for event in map(json.loads, (home / "trace").read_text().splitlines()) if "cause" in event)
    assert (resumed["event"], resumed["cause"]) == ("resumed", "lost") and resumed["generated_tokens"] >= 10
    assert server.json("/overview")["requests"][0]["replica"] == resumed["replica"]
    assert reason_on(server, 0, salt) == "evicted"
