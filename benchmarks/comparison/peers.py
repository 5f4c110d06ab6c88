"""Finds the programs of llama.cpp and ik_llama.cpp, and runs them."""

import argparse
import subprocess
from pathlib import Path

from warmslot.bench.endpoint import BenchError

LLAMA_CPP, IK = "llama.cpp", "ik_llama.cpp"


def add_peer_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--llama-cpp", type=Path, required=True, metavar="FOLDER", help=f"holds {LLAMA_CPP}'s programs")
    parser.add_argument("--ik", type=Path, metavar="FOLDER", help=f"holds {IK}'s programs")


def programs(options: argparse.Namespace, name: str) -> dict[str, Path]:
    """Returns the program of that name for each peer that was given."""
    folders = {LLAMA_CPP: options.llama_cpp, IK: options.ik}
    return {peer: program(folder, name) for peer, folder in folders.items() if folder}


def program(folder: Path, name: str) -> Path:
    if not (path := folder / name).is_file():
        raise BenchError(f"{folder} has no {name}")
    return path.absolute()


def run(*command: object) -> subprocess.CompletedProcess[str]:
    words = [str(word) for word in command]
    result = subprocess.run(words, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        raise BenchError(f"{' '.join(words)} failed with status {result.returncode}:\n{result.stderr[-2000:]}")
    return result
