"""A wrong path or flag is reported before Ray is imported, and before any process starts."""

import json
import socket
import subprocess
import sys

_SCRIPT = """
import json, sys
import warmslot.cli

started = []
sys.addaudithook(lambda event, arguments: event == "subprocess.Popen" and started.append(arguments[1]))
for flags in json.loads(sys.argv[1]):
    sys.argv[1:] = ["serve", "--device", "cpu", "--port", "0", *flags]
    assert warmslot.cli.main() == 1, flags
    assert not started, (flags, started)
    assert not {"ray", "numba", "torch", "huggingface_hub"} & sys.modules.keys(), flags
"""


def test_each_is_one_line_before_ray_starts(model, tmp_path):
    (damaged := tmp_path / "damaged.gguf").write_bytes(b"GGUF\3\0\0\0")
    gone = tmp_path / "gone" / "file.gguf"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cases = {
            "--no-such-flag": ["--no-such-flag"],
            "no such file": ["-m", gone],
            "truncated": ["-m", damaged],
            "cannot listen": ["--port", taken.getsockname()[1]],
            "the projector": ["--mmproj", gone],
            "--chat-template-file": ["--chat-template-file", gone],
            "--slot-save-path": ["--slot-save-path", gone],
            "--kv-disk-dir": ["--kv-disk-dir", damaged],
            "--trace": ["--trace", gone],
            "logit_bias": ["--logit-bias", "99999999+1"],
        }
        commands = [["-m", str(model), "-c", "256", *map(str, flags)] for flags in cases.values()]
        command = sys.executable, "-c", _SCRIPT, json.dumps(commands)
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr
    for cause, line in zip(cases, result.stderr.splitlines(), strict=True):
        assert line.startswith("warmslot: error: ") and cause in line
