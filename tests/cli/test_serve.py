"""The command, as a process: its errors, and what it leaves behind."""

import select
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.server import START_TIMEOUT_S, Server, wait_until
from tests.tiny_models import write_tiny_model

pytestmark = pytest.mark.slow


def warmslot(*arguments):
    command = [sys.executable, "-m", "warmslot", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def error_line(*arguments):
    result = warmslot(*arguments)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert line.startswith("warmslot: error: ")
    return line


def test_help_and_version():
    assert "--ctx-size" in warmslot("serve", "--help").stdout
    assert "--workload" in warmslot("bench", "--help").stdout
    assert "serve" in warmslot().stdout
    assert warmslot("--version").stdout.startswith("warmslot 0.")


def test_flags_and_variables_reach_the_running_server(server):
    props = server.json("/props")
    assert (props["total_slots"], props["model_alias"]) == (1, "tiny")
    assert props["default_generation_settings"]["params"]["top_k"] == 7
    assert sum("ignoring -fa" in line for line in server.log) == 1


def test_a_bad_command_or_flag_is_one_line():
    assert "'sevre'" in error_line("sevre")
    assert "--control-vector" in error_line("serve", "--control-vector", "vector.gguf")


def test_a_missing_model_is_one_line(tmp_path):
    assert "gone.gguf" in error_line("serve", "--port", "0", "-m", tmp_path / "gone.gguf")
    assert "File name too long" in error_line("serve", "--port", "0", "-m", "a" * 5000)


def test_offline_does_not_ask_the_hub(silent_hub):
    assert "some/model" in error_line("serve", "--port", "0", "--offline", "-m", "some/model")
    assert select.select([silent_hub], [], [], 0)[0] == []


def test_a_taken_port_is_one_line(model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"127.0.0.1:{port}" in error_line("serve", "--port", port, "-m", model)


def test_too_little_memory_is_one_line(tmp_path):
    model = write_tiny_model(tmp_path, context=2**30, num_hidden_layers=32)
    assert "not enough memory" in error_line("serve", "--port", "0", "-m", model, "-c", 2**30)


@contextmanager
def stopped_cleanly(server, signal_number):
    """Signals the server at the end of the block, twice, as impatient people do."""
    try:
        yield
        family = psutil.Process(server.process.pid).children(recursive=True)
        server.process.send_signal(signal_number)
        wait_until(lambda: any("stopping" in line for line in server.log))
        server.process.send_signal(signal_number)
        server.process.wait(60)
    finally:
        status = server.stop()
    assert status == 0
    assert [process for process in family if process.is_running()] == []
    assert [line for line in server.log if "Traceback" in line or ".cc:" in line] == []


def test_ctrl_c_ends_a_stalled_download(silent_hub):
    with stopped_cleanly(Server("-m", "some/model"), signal.SIGINT):
        assert select.select([silent_hub], [], [], 60)[0]


def test_sigterm_while_ray_starts(model):
    server = Server("-m", model)
    with stopped_cleanly(server, signal.SIGTERM):
        wait_until(lambda: len(psutil.Process(server.process.pid).children(recursive=True)) > 1)
    assert not server.url


def test_ctrl_c_while_actors_are_created(model):
    server = Server("-m", model, "-np", "12")

    def has_an_actor():
        family = psutil.Process(server.process.pid).children(recursive=True)
        with suppress(psutil.NoSuchProcess):
            return any(child.name().startswith("ray::") for child in family)

    with stopped_cleanly(server, signal.SIGINT):
        wait_until(has_an_actor)
    assert not server.url


def test_ctrl_c_while_kernels_compile(model, tmp_path):
    server = Server("-m", model, "-np", "1", env={"XDG_CACHE_HOME": str(tmp_path)})
    with stopped_cleanly(server, signal.SIGINT):
        wait_until(lambda: any("ompil" in line for line in server.log), START_TIMEOUT_S)
    assert not server.url
