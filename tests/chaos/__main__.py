"""Kills slots, devices and the scheduler of two replicas under load. No request may be lost, and no page leaked.

With --network the replicas have two ranks each, and lie in network namespaces of their own with three front ends. Ranks
and front ends are then killed too, and links are cut. That needs iproute2 and util-linux.
"""

import argparse
import asyncio
import random
import signal
import tempfile
from pathlib import Path

from tests.chaos.cluster import disturb_cluster
from tests.chaos.killing import kill_under_load
from tests.chaos.network import enter_own_namespace
from tests.runtime.harness import Rig
from tests.tiny_models import write_tiny_model


async def main(arguments):
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_tiny_model(Path(scratch), arguments.family)
        signals = (signal.SIGKILL, signal.SIGSTOP) if arguments.freeze else (signal.SIGKILL,)
        async with Rig(folder, slots=2, replicas=2, device="cpu", cache_ram_mb=0, device_timeout_s=15) as rig:
            kills, requests = await kill_under_load(rig, random.Random(arguments.seed), arguments.kills, signals)
    print(f"{requests} requests equalled their cold runs, and every page was free, after killing: {dict(kills)}")


def on_network(arguments):
    enter_own_namespace()
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_tiny_model(Path(scratch), arguments.family, intermediate_size=128)
        faults, whole, broken = disturb_cluster(folder, random.Random(arguments.seed), arguments.kills)
    print(f"{whole} streams equalled their cold runs, and so did {broken} until their front ends were lost")
    print(f"The faults were: {dict(faults)}")


parser = argparse.ArgumentParser("python -m tests.chaos", description=__doc__)
parser.add_argument("--kills", type=int, default=50)
parser.add_argument("--freeze", action="store_true", help="stop every second actor in place of killing it")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--family", default="qwen3_5")
parser.add_argument("--network", action="store_true")
if (options := parser.parse_args()).network:
    on_network(options)
else:
    asyncio.run(main(options))
