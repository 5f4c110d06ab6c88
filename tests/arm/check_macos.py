"""What can be checked of macOS on Apple silicon without a Mac."""

import subprocess
import sys
import tomllib
from types import SimpleNamespace

import pytest

from tests.arm.sysroot import FOLDER, PIP_INSTALL, ROOT
from warmslot.actors.transport import shared_buffer

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
OLDEST_MACOS = "14.0"


@pytest.fixture(scope="module")
def uv():
    """Unlike pip, it judges a dependency's markers by the platform that it resolves for."""
    if not (program := FOLDER / "uv/bin/uv").exists():
        subprocess.run([*PIP_INSTALL, "--target", FOLDER / "uv", "uv"], check=True)
    return program


@pytest.mark.parametrize("extra", [None, *EXTRAS])
def test_every_dependency_has_a_wheel(uv, extra, monkeypatch):
    monkeypatch.setenv("MACOSX_DEPLOYMENT_TARGET", OLDEST_MACOS)
    command = [uv, "pip", "compile", "pyproject.toml", "-c", "constraints.txt", "--only-binary=:all:", "--system-certs"]
    command += [
        "--python",
        sys.executable,
        "--python-platform=aarch64-apple-darwin",
        "--cache-dir",
        FOLDER / "uv/cache",
    ]
    result = subprocess.run(command + [f"--extra={extra}"] * bool(extra), cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "\nray==" in result.stdout and "nvidia" not in result.stdout


def test_the_source_uses_no_name_that_macos_lacks():
    """The stubs of the standard library and of psutil say which platform has each name."""
    command = [sys.executable, "-m", "mypy", "--platform=darwin", "--no-warn-unused-ignores"]
    result = subprocess.run([*command, "--cache-dir", FOLDER / "mypy"], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_transfer_buffer_works_without_memfd_and_proc(tmp_path, monkeypatch):
    monkeypatch.setattr(shared_buffer, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setenv("HOME", str(tmp_path))
    buffer = shared_buffer.SharedBuffer(0)
    assert [buffer.address.path] == [str(path) for path in tmp_path.iterdir()]
    for blobs in [b"first", b"second"], [b"after freeing"]:
        sizes = buffer.address.write(blobs)
        assert buffer.blobs(sizes) == buffer.address.read(sizes) == blobs
        buffer.free_memory()
