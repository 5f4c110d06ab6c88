"""Kills slots, devices and the scheduler of two replicas under load. No request may be lost, and no page leaked."""

import argparse
import asyncio
import random
import signal
import tempfile
from pathlib import Path

from tests.chaos.killing import kill_under_load
from tests.runtime.harness import Rig
from tests.tiny_models import write_tiny_model


async def main(arguments):
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_tiny_model(Path(scratch), arguments.family)
        signals = (signal.SIGKILL, signal.SIGSTOP) if arguments.freeze else (signal.SIGKILL,)
        async with Rig(folder, slots=2, replicas=2, device="cpu", cache_ram_mb=0, device_timeout_s=15) as rig:
            kills, requests = await kill_under_load(rig, random.Random(arguments.seed), arguments.kills, signals)
    print(f"{requests} requests equalled their cold runs, and every page was free, after killing: {dict(kills)}")


parser = argparse.ArgumentParser("python -m tests.chaos", description=__doc__)
parser.add_argument("--kills", type=int, default=50)
parser.add_argument("--freeze", action="store_true", help="stop every second actor in place of killing it")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--family", default="qwen3_5")
asyncio.run(main(parser.parse_args()))
