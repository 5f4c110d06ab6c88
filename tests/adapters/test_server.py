"""A server with two adapters: its routes, mixed batches, and a cache that keeps them apart in every tier."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.adapters.support import write_peft
from tests.engine.rig import prompt
from tests.http.wire import fresh_salt, sampled
from tests.server import Server
from tests.tiny_models import write_tiny_model

MIXES = [(0, 0), (1, 0), (0.5, 0), (1, -1)]


def asking(mix, seed=0, **fields):
    lora = [{"id": number, "scale": scale} for number, scale in enumerate(mix)]
    return {"prompt": prompt(seed, 200), "seed": 1, "ignore_eos": True, "lora": lora} | fields


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    model = write_tiny_model(folder / "model")
    first, second = (write_peft(model, folder / f"lora:{seed}", seed) for seed in range(2))
    flags = ["--lora", first, "--lora-scaled", f"{second}:0.25", "--slot-save-path", folder, "--spec-default"]
    with Server("-m", model, *flags, "--kv-disk-dir", folder / "kv", "--kv-cache-min-tokens", 64, "-t", 1) as server:
        yield server


def test_the_servers_scales_hold_for_requests_that_name_none(server):
    assert [(each["id"], each["path"][-6:], each["scale"]) for each in server.json("/lora-adapters")] == [
        (0, "lora:0", 1),
        (1, "lora:1", 0.25),
    ]
    assert sampled(server, asking(()))[0] == sampled(server, asking((1, 0.25)))[0]
    assert server.json("/lora-adapters", [{"id": 1, "scale": 2}]) == {"success": True}
    assert sampled(server, asking(()))[0] == sampled(server, asking((0, 2)))[0] != sampled(server, asking((1, 0.25)))[0]
    for path, body in ("/lora-adapters", [{"id": 2, "scale": 1}]), ("/completion", asking((0, 0, 1))):
        status, answer = server.call(path, body)
        assert status == 400 and "no adapter 2" in answer["error"]["message"]
    assert [each["scale"] for each in server.json("/lora-adapters")] == [0, 2]


def test_a_mixed_batch_gives_each_its_lone_cold_reply(server):
    bodies = [asking(mix, 1, n_predict=100) for mix in MIXES]
    alone = [sampled(server, body | fresh_salt())[0] for body in bodies]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda body: sampled(server, body), bodies)) == [(each, 0) for each in alone]
    assert len({str(each) for each in alone}) == len(MIXES)
    assert [sampled(server, body) for body in bodies] == [(each, 199) for each in alone]


def test_a_slot_file_gives_its_kv_only_to_the_same_adapters(server):
    salt, mix = fresh_salt(), MIXES[3]
    expected = sampled(server, asking(mix, 2, id_slot=0) | salt)[0]
    assert server.json("/slots/0?action=save", {"filename": "a"} | salt)["n_saved"] == 211
    assert server.json("/slots/0?action=erase", salt)["n_erased"] == 211
    for own in MIXES[1], mix:
        server.json("/lora-adapters", asking(own)["lora"])
        server.json("/slots/0?action=restore", {"filename": "a"} | salt)
        found, cached_tokens = sampled(server, asking(own, 2) | salt)
        assert cached_tokens == 199 and found == sampled(server, asking(own, 2) | fresh_salt())[0]
        assert (found == expected) == (own == mix)


def test_the_disk_keeps_them_apart(server):
    first = sampled(server, asking(MIXES[1], 3))[0]
    server.restart()
    assert sampled(server, asking(MIXES[2], 3))[1] == 0
    assert sampled(server, asking(MIXES[1], 3)) == (first, 199)
