"""What a user of llama-server expects of the command, and `warmslot cache`."""

import re
import socket
import ssl
import subprocess
import sys
import urllib.request
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.engine.rig import prompt
from tests.http.wire import sampled
from tests.server import Server, wait_until
from tests.tiny_models import write_tiny_model
from warmslot.errors import StartupError
from warmslot.flags.parsing import parse_flags
from warmslot.kernels import progress
from warmslot.loading import device_list


def warmslot(*arguments):
    return subprocess.run([sys.executable, "-m", "warmslot", *map(str, arguments)], capture_output=True, text=True)


def write_certificate(folder):
    key, name, now = (
        ec.generate_private_key(ec.SECP256R1()),
        x509.Name.from_rfc4514_string("CN=test"),
        datetime.now(UTC),
    )
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    (folder / "cert.pem").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(pem))
    (folder / "key.pem").write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain))
    return folder / "cert.pem", folder / "key.pem"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_tiny_model((folder := tmp_path_factory.mktemp("over")) / "tiny")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags = ["--api-prefix", "llm/", "--log-file", folder / "log", "--kv-disk-dir", folder / "kv", "-c", 1024, "-t", 1]
    with Server("-m", folder / "tiny", *flags, "--kv-cache-min-tokens", 64) as server:
        yield server


def test_flags_need_no_command_and_a_failed_start_reaches_the_log_file(tmp_path):
    ended = warmslot("-m", tmp_path / "gone.gguf", "--port", 0, "--log-file", tmp_path / "log")
    assert ended.returncode == 1 and "cannot load" in ended.stderr and ended.stderr == (tmp_path / "log").read_text()
    assert "--log-file: cannot write" in warmslot("--log-file", tmp_path / "no" / "log").stderr


def test_all_wrong_flags_are_reported_at_once():
    line = "--control-vector v.gguf --what -1 2 -c many --api-prefix /a{b} --tools all --sleep-idle-seconds 0"
    with pytest.raises(StartupError) as raised:
        parse_flags(line.split(), {"LLAMA_ARG_MODEL_URL": "x"})
    for name in [*re.findall(r"(?<!\S)--?[a-z][\w-]*", line), "LLAMA_ARG_MODEL_URL"]:
        assert f"{name}:" in str(raised.value) or f"'{name}'" in str(raised.value)


def test_the_devices_are_listed_by_the_names_that_the_flag_takes(monkeypatch):
    assert re.search(r"^Available devices:\n(.*\n)*  CPU: \d+ cores", warmslot("--list-devices").stdout)

    def setting(*values):
        def call(*pointers):
            for pointer, value in zip(pointers, values, strict=False):
                getattr(pointer, "contents", pointer).value = value
            return 0

        return call

    calls = dict.fromkeys(["cuInit", "cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuCtxSetCurrent"], setting())
    calls |= {
        "cuDeviceGetCount": setting(2),
        "cuDeviceGetName": setting(b"T4"),
        "cuMemGetInfo_v2": setting(1 << 30, 1 << 34),
    }
    monkeypatch.setattr(device_list, "load_driver", lambda: SimpleNamespace(**calls))
    assert device_list.describe_devices().splitlines()[2] == "  CUDA1: T4 (16384 MiB, 1024 MiB free)"


def test_progress_in_a_log_is_a_line_for_each_tenth(monkeypatch, capsys):
    monkeypatch.setattr(progress, "LINE_INTERVAL_S", 0)
    for _ in progress.Progress(range(1000), "Work", unit=" steps", mininterval=0, miniters=1):
        pass
    lines = capsys.readouterr().err.split("\n")[:-1]
    assert [line.rpartition(" in ")[0] for line in lines] == [f"Work: {n}0% of 1000 steps" for n in range(1, 11)]


@pytest.mark.slow
def test_the_start_log_says_what_was_loaded_and_the_file_has_every_process(server, folder):
    text = (folder / "log").read_text()
    assert re.search(r"warmslot \d\S+ loaded tiny \(llama, .*% \w+\)", text) and "the cache holds 1,024 tokens" in text
    assert "device cpu, 1 threads, 4 slots, a context of 1024 tokens" in text
    assert re.search(r"weights \d+ MiB, KV pool \d+ MiB, RAM tier [\d,]+ MiB, disk tier [\d,]+ MiB", text)
    assert len(server.log) < 15 and all(line.rstrip("\n").isprintable() for line in server.log)


@pytest.mark.slow
def test_routes_lie_below_the_prefix_and_those_that_are_lacking_say_so(server):
    assert server.url.endswith("/llm") and "<title>" in server.text("") and server.json("/health")
    for path in "/props", "/models", "/v1/audio/transcriptions":
        status, answer = server.call(path, {})
        assert status == 501 and answer["error"]["message"].endswith(f"POST /llm{path}")
    status, answer = server.call("-not/health")
    assert status == 404 and "below /llm" in answer["error"]["message"]


@pytest.mark.slow
def test_the_cache_is_listed_and_cleared_beside_its_server(server, folder):
    def listed():
        return [line.split() for line in warmslot("cache", "list", folder / "kv").stdout.splitlines()[1:]]

    bodies = [{"prompt": prompt(0, 200) + prompt(seed, 100), "n_predict": 1, "seed": 1} for seed in (1, 2, 3)]
    for body in bodies[:2]:
        sampled(server, body)
    wait_until(lambda: [(*row[:3], row[4]) for row in listed()] == [("2", "408", "0", "tiny")])
    assert "it has tiny" in warmslot("cache", "clear", folder / "kv", "--model", "other").stderr
    assert warmslot("cache", "clear", folder / "kv").returncode == 0
    assert listed() == [] == list(folder.glob("kv/*/*.kv"))
    reply, _ = sampled(server, bodies[2])
    server.restart()
    assert sampled(server, bodies[2]) == (reply, 299)
    assert "holds no disk cache" in warmslot("cache", "list", folder).stderr


@pytest.mark.slow
def test_https_is_served_and_a_stalled_handshake_holds_up_nothing(folder):
    certificate, key = write_certificate(folder)
    assert "must be PEM files" in warmslot("--ssl-cert-file", key, "--ssl-key-file", certificate, "--port", 0).stderr
    with Server("-m", folder / "tiny", "--ssl-cert-file", certificate, "--ssl-key-file", key, "-np", 1) as server:
        port, trust = int(server.url.rpartition(":")[2]), ssl.create_default_context(cafile=certificate)
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trust)
        )
        with pytest.raises(OSError):
            opener.open(f"http://localhost:{port}/health")
        with socket.create_connection(("127.0.0.1", port)):
            body = b'{"prompt": [5], "n_predict": 3, "stream": true, "ignore_eos": true}'
            with opener.open(f"https://localhost:{port}/completion", body) as response:
                assert b'"stop":true' in response.read()
            assert server.stop() == 0 and "Traceback" not in "".join(server.log)
