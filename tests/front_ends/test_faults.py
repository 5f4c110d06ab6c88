"""A lost front end costs only its own clients a retry, and a lost actor or rank costs no client anything."""

import signal
import time
from itertools import islice

import psutil
import pytest

from tests.front_ends.support import front_ends, tokens_in
from tests.http.wire import busy_slots, fresh_salt, wait_for_log
from tests.server import Server, wait_until

pytestmark = pytest.mark.slow

LONG = {"prompt": list(range(5, 205)), "n_predict": 1200, "ignore_eos": True, "seed": 1, "return_tokens": True}
SLOWLY_READ = LONG | {"stream": True, "n_probs": 200}  # far more than the sockets hold, so it waits for its reader


@pytest.fixture(scope="module")
def server(model):
    flags = "--front-ends", 2, "--device", "cpu", "-sm", "tensor", "-ts", "1,1", "-t", 2, "-np", 2, "--metrics"
    with Server("-m", model, *flags, "--device-timeout", 8, "--drain-timeout", 60) as server:
        yield server


@pytest.fixture(scope="module")
def expected(model):
    with Server("-m", model, "-np", 1, "-t", 1) as lone:
        return lone.json("/completion", LONG)["tokens"]


def processes(server, word):
    family = psutil.Process(server.process.pid).children(recursive=True)
    return [each for each in family if each.status() != psutil.STATUS_ZOMBIE and word in " ".join(each.cmdline())]


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_front_end_is_replaced_and_its_retries_are_hits(server, expected, lines_to, fault):
    (doomed, other), salt, logged = lines_to(server), fresh_salt(), len(server.log)
    cut, going_on = (
        tokens_in(each.open("POST", "/completion", SLOWLY_READ | own)) for each, own in ((doomed, salt), (other, {}))
    )
    assert list(islice(cut, 5)) == (taken := list(islice(going_on, 5))) == expected[:5]
    generated = server.metrics()["llamacpp:tokens_predicted_total"]
    doomed.process.send_signal(fault)
    wait_for_log(server, "is lost", logged)
    wait_until(lambda: len(busy_slots(server)) == 1)
    retry = server.json("/completion", LONG | salt | {"n_predict": 5})
    assert retry["tokens"] == expected[:5] and retry["timings"]["cache_n"] >= 192
    assert taken + list(going_on) == expected
    assert server.metrics()["llamacpp:tokens_predicted_total"] > generated
    wait_for_log(server, "is ready", logged)
    assert not doomed.process.is_running()
    assert [each.json("/completion", LONG | {"n_predict": 5})["tokens"] for each in lines_to(server)] == [
        expected[:5]
    ] * 2


def test_a_stream_replaces_an_older_one_through_a_front_end_that_was_slow_to_start(server, lines_to):
    (prompt, doomed), logged = front_ends(server.process.pid), len(server.log)
    doomed.kill()
    (slow,) = wait_until(lambda: set(front_ends(server.process.pid)) - {prompt, doomed})
    slow.suspend()
    time.sleep(3)
    slow.resume()
    wait_for_log(server, "is ready", logged)
    lines, body = {each.process: each for each in lines_to(server)}, LONG | {"n_predict": 1, "stream": True}
    for process in prompt, slow:
        lines[process].open("POST", "/completion", body, {"X-Conversation-Id": "chat"}).read()
    assert len(server.json("/v1/streams/lookup", {"conversation_ids": ["chat"]})) == 1


@pytest.mark.parametrize("victim", ["parallel.worker", "ray::SchedulerActor", "ray::SlotActor"])
def test_the_streams_of_all_front_ends_resume(server, expected, lines_to, victim):
    streams = [tokens_in(each.open("POST", "/completion", SLOWLY_READ)) for each in lines_to(server)]
    taken, logged = [list(islice(each, 5)) for each in streams], len(server.log)
    processes(server, victim)[0].kill()
    wait_for_log(server, "starting another", logged)
    assert [start + list(rest) for start, rest in zip(taken, streams, strict=True)] == [expected] * 2


def test_a_stop_lets_open_streams_finish_and_leaves_no_process(server, expected, lines_to):
    assert "tensor parallel: rank 0 of 2" in "".join(server.log)
    lines, family = lines_to(server), psutil.Process(server.process.pid).children(recursive=True)
    stream, logged = tokens_in(lines[0].open("POST", "/completion", SLOWLY_READ)), len(server.log)
    for process in *front_ends(server.process.pid), server.process:  # as systemd does
        process.terminate()
    wait_for_log(server, "open requests", logged)
    wait_until(lambda: lines[1].call("/health")[0] == 503)
    assert list(stream) == expected and server.process.wait(60) == 0
    assert not [each for each in family if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]
    assert not [line for line in server.log if "Traceback" in line]
