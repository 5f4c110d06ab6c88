"""Real servers that route among models, and that sleep."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai
import psutil
import pytest

from tests.adapters.support import write_peft
from tests.engine.rig import prompt
from tests.http.wire import SMOL, fresh_salt, post, response, sampled
from tests.multimodal.models import write_vision_model
from tests.multimodal.support import noise, url_of
from tests.server import Server, wait_until
from tests.tiny_models import write_gguf, write_tiny_model

pytestmark = pytest.mark.slow


def asking(model, tokens, **fields):
    return {"model": model, "prompt": tokens, "seed": 1, "ignore_eos": True} | fields


def statuses(server):
    return {each["id"]: each["status"]["value"] for each in server.json("/models")["data"]}


def actors(server, kind="DeviceActor"):
    found = []
    for each in psutil.Process(server.process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [each] * (kind in " ".join(each.cmdline()))
    return found


def check_swapping(server):
    for turn in range(3):
        for name in "plain", "hybrid":
            body = asking(name, prompt(0, 300)[: 100 * (turn + 1)], n_predict=1)
            reply, cached = sampled(server, body)
            assert reply == sampled(server, body | fresh_salt())[0] and 100 * turn - 1 <= cached <= 100 * turn
            assert [each for each, status in statuses(server).items() if status != "unloaded"] == [name]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_gguf(write_tiny_model(tmp_path_factory.mktemp("plain")), folder / "plain.gguf")
    write_tiny_model(folder / "hybrid", "qwen3_5")
    (folder / "broken.gguf").write_bytes(b"nonsense")
    (folder / "presets.ini").write_text("[*]\nnp = 2\n[hybrid]\nalias = other\nc = 1024\n[plain]\nstop-timeout = 0")
    return folder


@pytest.fixture(scope="module")
def router(folder, tmp_path_factory):
    flags = ["--models-dir", folder, "--models-preset", folder / "presets.ini", "--models-max", 1, "-t", 1]
    with Server(*flags, "--kv-disk-dir", tmp_path_factory.mktemp("kv"), "--metrics") as server:
        yield server
        assert server.stop() == 0
    assert "Traceback" not in "".join(server.log)


def test_a_router_starts_with_nothing_loaded_and_names_its_models(router):
    assert statuses(router) == dict.fromkeys(["broken", "hybrid", "plain"], "unloaded") and not actors(router)
    assert router.json("/props")["role"] == "router" and router.json("/health") == {"status": "ok"}
    for body, code in ({"model": "gpt"}, 404), ({}, 400):
        status, answer = router.call("/v1/chat/completions", body)
        assert status == code and answer["error"]["message"].endswith("this server has broken, hybrid, plain")
    assert router.call("/completion?autoload=false", asking("plain", [5]))[0] == 400
    assert router.call("/metrics?model=plain")[0] == 400 and not actors(router)
    assert router.call("/v1/responses/resp_1")[0] == router.call("/v1/stream/gone")[0] == 404


def test_a_model_that_was_swapped_out_wakes_warm_and_exact(router):
    check_swapping(router)
    assert len(actors(router)) == 2 and router.json("/props?model=plain")["is_sleeping"]
    assert "llamacpp:" in router.text("/metrics?model=plain") and statuses(router)["plain"] == "unloaded"
    assert router.json("/props?model=other")["default_generation_settings"]["n_ctx"] == 512


def test_a_model_that_fails_costs_the_others_nothing(router):
    sampled(router, asking("plain", [5]))
    status, answer = router.call("/completion", asking("broken", [5]))
    assert status == 500 and "not a GGUF file" in answer["error"]["message"]
    assert router.json("/v1/models/broken")["status"]["failed"] and statuses(router)["plain"] == "loaded"


def test_clients_of_both_models_at_once_get_their_lone_replies(router):
    bodies = [asking(("plain", "hybrid")[seed % 2], prompt(seed, 100), n_predict=60) for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda body: sampled(router, body)[0], bodies))
    assert replies == [sampled(router, body | fresh_salt())[0] for body in bodies]


def test_a_stream_can_be_resumed_or_cancelled_while_its_model_waits_for_room(router):
    def begin(name, model, **fields):
        body = asking(model, [5], stream=True, n_predict=5, cache_salt="salt") | fields
        connection = post(router, "/completion", body, 4096, {"X-Conversation-Id": name})
        wait_until(lambda: router.json("/v1/streams/lookup", {"conversation_ids": [name], "cache_salt": "salt"}))
        return connection

    with begin("busy", "plain", n_predict=-1, n_probs=100):
        wait_until(lambda: statuses(router)["plain"] == "loaded")
        begin("kept", "hybrid").close()
        with begin("cancelled", "hybrid") as cancelled:
            assert router.status("/v1/stream/cancelled?cache_salt=salt", "DELETE", {}) == 204
            assert response(cancelled).status == 410
        assert router.status("/v1/stream/busy?cache_salt=salt", "DELETE", {}) == 204
    assert '"tokens_predicted":5' in router.text("/v1/stream/kept?cache_salt=salt")


def test_the_official_client_lists_models_and_continues_a_response_on_another(router):
    with openai.OpenAI(base_url=f"{router.url}/v1", api_key="none", max_retries=0) as client:
        assert [each.id for each in client.models.list()] == ["broken", "hybrid", "plain"]
        first = client.responses.create(model="plain", input="Hi", max_output_tokens=4)
        second = client.responses.create(model="other", input="Go", previous_response_id=first.id, max_output_tokens=4)
        assert (first.model, second.model) == ("plain", "hybrid")
        assert client.responses.retrieve(first.id).id == first.id
        client.responses.delete(first.id)
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(first.id)


def test_loading_unloading_and_reloading_are_reported_as_events(router, folder):
    events, stream = [], router._open("/models/sse", None, None, None)

    def read():
        with stream:
            for line in filter(lambda line: line.startswith(b"data: "), stream):
                events.append(event := json.loads(line[6:]))
                if event["event"] == "model_remove":
                    return

    (reader := threading.Thread(target=read)).start()
    shutil.copy(folder / "plain.gguf", folder / "new.gguf")
    assert "new" not in statuses(router) and len(router.json("/models?reload=1")["data"]) == 4
    assert router.json("/models/load", {"model": "new"}) == {"success": True}
    wait_until(lambda: statuses(router)["new"] == "loaded")
    count = len(actors(router, "Actor"))
    assert router.json("/models/unload", {"model": "new"}) == {"success": True}
    wait_until(lambda: len(actors(router, "Actor")) == count - 4)
    assert router.call("/models/unload", {"model": "new"})[0] == 400
    (folder / "new.gguf").unlink()
    assert len(router.json("/models?reload=1")["data"]) == 3
    reader.join(10)
    own = [each.get("data", {}).get("status", each["event"]) for each in events if each["model"] == "new"]
    assert own == ["unloaded", "loading", "loaded", "unloaded", "model_remove"]
    assert {"model": "new", "event": "status_change", "data": {"status": "loaded"}} in events
    assert {"model": "*", "event": "models_reload"} in events


def test_replicas_of_several_models_share_their_cpus(folder):
    with Server("--models-dir", folder, "--models-max", 1, "--replicas", 2, "-t", 1, "-np", 1, "-c", 512) as server:
        check_swapping(server)
        assert len(actors(server)) == 4


def test_an_idle_server_sleeps_and_wakes_warm_unless_its_files_have_changed(tmp_path):
    def sleep():
        wait_until(lambda: server.json("/props")["is_sleeping"])
        assert server.json("/health") == {"status": "ok"} and server.json("/slots") and server.json("/overview")
        assert server.json("/v1/models")["data"][0]["meta"] and server.json("/props")["is_sleeping"]

    model, body = write_tiny_model(tmp_path / "model"), asking("any", prompt(0, 200))
    adapter = write_peft(model, tmp_path / "adapter")
    with Server("-m", model, "--lora", adapter, "--sleep-idle-seconds", 1, "-np", 1, "-t", 1) as server:
        server.json("/lora-adapters", [{"id": 0, "scale": 0.5}])
        reply, _ = sampled(server, body)
        sleep()
        assert sampled(server, body) == (reply, 199) and not server.json("/props")["is_sleeping"]
        sleep()
        actors(server)[0].kill()
        wait_until(lambda: "starting another" in "".join(server.log))
        assert sampled(server, body) == (reply, 0)
        sleep()
        write_tiny_model(model, seed=1)
        other, cached = sampled(server, body)
        assert other != reply and not cached and "has changed since the server opened it" in "".join(server.log)
        sleep()
        assert server.stop() == 0


def test_sleep_gives_the_weights_back_to_the_system_each_time():
    with Server("-m", SMOL, "--sleep-idle-seconds", 2, "-np", 1, "-c", 512) as server:
        (device,), weight_bytes = actors(server), server.json("/v1/models")["data"][0]["meta"]["size"]
        server.json("/completion", asking("", [5], n_predict=1))
        limit_bytes = device.memory_info().rss - 0.8 * weight_bytes
        for _ in range(2):
            wait_until(lambda: device.memory_info().rss < limit_bytes, 30)
            server.json("/completion", asking("", [5], n_predict=1))


def test_sleep_ends_the_other_stages_and_waking_brings_back_the_vision_encoder(tmp_path):
    def stages():
        return actors(server, "parallel.worker")

    def ask(width):
        content = [{"type": "image_url", "image_url": {"url": url_of(noise(width, 32))}}]
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 4, "seed": 1, "logprobs": True}
        warm, cold = (server.json("/v1/chat/completions", body | salt) for salt in ({}, fresh_salt()))
        assert warm["choices"] == cold["choices"]
        return warm["timings"]["prompt_n"]

    flags = "--device", "cpu", "-sm", "layer", "-ts", "1,1", "-np", 1, "-t", 1, "--sleep-idle-seconds", 1
    with Server("-m", write_vision_model(tmp_path, "smol"), *flags) as server:
        assert ask(64) > 1 == len(stages())
        wait_until(lambda: not stages())
        assert ask(64) == 1 < ask(96) and "woke in" in "".join(server.log)
