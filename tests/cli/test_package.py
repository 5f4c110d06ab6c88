"""What is shipped, and what importing it loads."""

import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.server import Server

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "code", ["import warmslot", "import warmslot.cli; sys.argv[1:] = 'serve', '-h'; warmslot.cli.main()"]
)
def test_importing_and_help_load_nothing_heavy(code):
    script = f"import sys; {code}; print(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    loaded = set(output.splitlines()[-1].split())
    assert "warmslot" in loaded
    assert not loaded & {"aiohttp", "asyncio", "numpy", "numba", "ray", "torch"}


@pytest.mark.skipif(sys.platform != "linux", reason="reads the processes' memory maps")
def test_no_server_process_has_torch_loaded(server):
    server.json("/completion", {"prompt": "hello", "n_predict": 2})
    front_end = psutil.Process(server.process.pid)
    mapped = {
        area.path for process in (front_end, *front_end.children(recursive=True)) for area in process.memory_maps()
    }
    assert any("llvmlite" in path for path in mapped)  # so the device actor is among them
    assert [path for path in mapped if "libtorch" in path] == []


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "-q", *arguments, "--no-deps", "--no-index"], check=True)


@pytest.mark.slow
def test_a_wheel_serves_outside_the_checkout(model, tmp_path, monkeypatch):
    source, target = tmp_path / "source", tmp_path / "target"
    for folder in ("warmslot", "actors", "api", "kernels"):  # a copy, since building writes beside the source
        shutil.copytree(ROOT / folder, source / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for file in (ROOT / "pyproject.toml", *ROOT.glob("*.md")):
        shutil.copy(file, source)
    pip("wheel", "--no-build-isolation", "--wheel-dir", tmp_path, source)
    pip("install", "--no-compile", "--target", target, *tmp_path.glob("*.whl"))

    def modules(package):
        return {path.relative_to(package) for part in package.iterdir() for path in part.rglob("*.py")}

    assert modules(target / "warmslot") == modules(source / "warmslot")
    assert (target / "bin/warmslot").exists()
    shutil.rmtree(source)
    monkeypatch.chdir(tmp_path)
    with Server(
        "-m",
        model,
        "-np",
        "1",
        "-t",
        "1",
        env={"PYTHONPATH": str(target), "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": ""},
    ) as server:
        answer = server.json("/completion", {"prompt": "hello", "n_predict": 3, "ignore_eos": True})
        assert "startChat" in server.text("/web/main.js")
    assert answer["tokens_predicted"] == 3
    # Python compiles only what it imports, so these show that the front end and the actors ran the installed copy.
    assert list(target.glob("warmslot/api/http/__pycache__/server.*")) and list(
        target.glob("warmslot/engine/__pycache__/engine.*")
    )
