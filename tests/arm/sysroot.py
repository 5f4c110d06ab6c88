"""Unpacks qemu, an aarch64 Python and our dependencies' aarch64 wheels into a cache folder.

The packages come from wherever the host's apt and pip get theirs. Nothing is installed on the host, and root is not
needed.
"""

import compileall
import hashlib
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from warmslot.kernels.cache_files import cache_home

ROOT = Path(__file__).parents[2]
FOLDER = cache_home() / "test-arm"
SYSROOT, WHEELS = FOLDER / "arm64", FOLDER / "wheels"
QEMU = FOLDER / "qemu/usr/bin/qemu-aarch64-static"
PYTHON = SYSROOT / "usr/bin/python{}.{}".format(*sys.version_info)
"""It has this Python's version, because the two exchange compiled kernels."""

PIP_INSTALL = [sys.executable, "-m", "pip", "install", "-qq", "--disable-pip-version-check", "--no-warn-conflicts"]


def install() -> None:
    if not shutil.which("apt-get"):
        sys.exit("The ARM tests take qemu and Python from Debian's packages, so they need apt-get.")
    if not QEMU.exists():
        _unpack(_output("dpkg", "--print-architecture"), FOLDER / "qemu", "qemu-user-static")
    if not PYTHON.exists():
        _unpack("arm64", SYSROOT, PYTHON.name, "libstdc++6")
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    needed = [each for each in needed if not each.startswith("ray")]  # the engine runs without it
    digest = hashlib.sha256(repr((needed, PYTHON.name)).encode() + (ROOT / "constraints.txt").read_bytes())
    if not (stamp := WHEELS / digest.hexdigest()).exists():
        shutil.rmtree(WHEELS, ignore_errors=True)
        platforms = [f"--platform=manylinux_2_{glibc}_aarch64" for glibc in range(17, 36)]
        options = ["--only-binary=:all:", "--no-compile", "--platform=manylinux2014_aarch64", *platforms]
        subprocess.run(
            [*PIP_INSTALL, *options, "--target", WHEELS, "-c", ROOT / "constraints.txt", *needed], check=True
        )
        for folder in SYSROOT / "usr/lib" / PYTHON.name, WHEELS:  # the emulated Python would take minutes for this
            compileall.compile_dir(folder, rx=re.compile("/tests?/"), quiet=2)
        stamp.touch()


def _unpack(architecture: str, target: Path, *packages: str) -> None:
    """Runs apt with a state of its own, in which nothing is installed, so that it fetches every dependency."""
    print(f"Unpacking {', '.join(packages)} for {architecture} into {target}", flush=True)
    FOLDER.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FOLDER) as name:
        state = Path(name)
        for part in "lists/partial", "archives/partial":
            (state / part).mkdir(parents=True)
        (state / "status").touch()
        settings = {
            "Dir::State": state,
            "Dir::State::status": state / "status",
            "Dir::Cache": state,
            "APT::Architecture": architecture,
            "APT::Architectures": architecture,
            "Acquire::Languages": "none",
        }
        (state / "apt.conf").write_text("#clear APT::Update;\n")  # those hooks would update the host's own caches
        apt = ["apt-get", "-qq", f"-c={state / 'apt.conf'}", *(f"-o{key}={value}" for key, value in settings.items())]
        subprocess.run([*apt, "update"])  # a source that lacks the architecture may fail
        subprocess.run([*apt, "install", "--download-only", "--no-install-recommends", *packages], check=True)
        for package in (state / "archives").glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, state / "files"], check=True)
        if not (state / "files/lib").exists():  # newer releases keep all libraries under /usr
            (state / "files/lib").symlink_to("usr/lib")
        shutil.rmtree(target, ignore_errors=True)
        (state / "files").rename(target)


def _output(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()
