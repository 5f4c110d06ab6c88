import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.cli.conftest import API_KEY
from warmslot.bench.command import bench
from warmslot.bench.endpoint import BenchError, Endpoint, Stream
from warmslot.bench.workloads import WORKLOADS, timed_runs

pytestmark = pytest.mark.slow


def test_every_workload_is_measured_on_a_real_server(server, capsys):
    bench([server.url, "--api-key", API_KEY, "--json", "-r", "2", "-w", "prefill", "-w", "batch", "-n", "4"])
    output = capsys.readouterr()
    results = json.loads(output.out)["workloads"]
    assert list(results) == ["prefill", "batch"]
    assert all(0 < min(result["runs"]) <= result["tokens_per_s"] <= max(result["runs"]) for result in results.values())
    assert "1 slots" in output.err

    bench([f"{server.url}/v1/", "--api-key", API_KEY, "-r", "1", "-w", "decode", "-w", "depth", "-n", "1000"])
    _, decode, depth = capsys.readouterr().out.splitlines()
    assert decode.startswith("One stream decoding")
    assert float(depth.split()[-1]) > 0


def test_the_agents_session_computes_only_what_is_necessary_and_is_cold_each_time(server, capsys):
    for _ in range(2):
        bench([server.url, "--api-key", API_KEY, "--json", "-w", "agent"])
        run = json.loads(capsys.readouterr().out)["workloads"]["agent"]
        assert run["requests"] == 30
        assert 5000 < run["computed_tokens"] == pytest.approx(run["necessary_tokens"], rel=0.01)


def test_rates_come_from_the_clients_clock():
    timings = {"prompt_n": 1024, "predicted_n": 102, "predicted_per_second": 1e9}
    stream = Stream(sent_s=10, first_s=12, first_tokens=2, last_s=16, timings=timings)
    assert WORKLOADS["decode"].rate([stream]) == 25
    assert WORKLOADS["prefill"].rate([stream]) == 512
    assert WORKLOADS["batch"].rate([stream, Stream(sent_s=11, last_s=22, timings=timings)]) == 17


def test_the_first_token_is_timed_and_not_the_headers():
    stream = Stream(sent_s=0)
    stream.receive(b'HTTP/1.1 200 OK\r\n\r\ndata: {"tokens_predicted":1')
    assert not stream.first_s
    stream.receive(b'2}\n\ndata: {"tokens_predicted":13}\n\n')
    stream.receive(b'data: {"tokens_predicted":14}\n\n')
    assert stream.first_tokens == 13
    assert 0 < stream.first_s <= stream.last_s


@pytest.mark.parametrize(
    ("final", "message"),
    [
        ({"stop": True, "timings": {"prompt_n": 1, "cache_n": 1023, "predicted_n": 1}}, "computed 1 of"),
        ({"stop": True, "timings": {"prompt_n": 128, "predicted_n": 0}}, "generated 0 tokens, not 1"),
        ({"error": {"message": "out of pages"}}, "out of pages"),
    ],
)
def test_a_server_that_skips_work_gets_no_figure(final, message):
    class Shirker(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()
            answer = '{"tokens": [5, 6]}' if self.path == "/tokenize" else f"data: {json.dumps(final)}\n\n"
            self.wfile.write(answer.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Shirker) as shirker:
        threading.Thread(target=shirker.serve_forever, args=(0.01,), daemon=True).start()
        try:
            with pytest.raises(BenchError, match=message):
                next(timed_runs(Endpoint(f"http://127.0.0.1:{shirker.server_port}"), WORKLOADS["prefill"], 1))
        finally:
            shirker.shutdown()


def test_a_wrong_key_or_address_is_explained(server):
    with pytest.raises(BenchError, match="401"):
        bench([server.url, "--api-key", "wrong"])
    with pytest.raises(BenchError, match="expected a URL"):
        bench(["localhost:8080"])
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(BenchError, match="refused"):
            bench([f"http://127.0.0.1:{deaf.getsockname()[1]}"])
