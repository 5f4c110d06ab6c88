"""Runs seed after seed until enough events have passed, and stops at the first that breaks an invariant."""

import argparse
import itertools
from collections import Counter

from tests.simulation.world import simulate

parser = argparse.ArgumentParser("python -m tests.simulation", description=__doc__)
parser.add_argument("--events", type=int, default=1_000_000)
parser.add_argument("--seed", type=int, default=0, help="the first")
parser.add_argument("--trace", action="store_true", help="run that seed alone, and print its events")
arguments = parser.parse_args()

seen = Counter()
for seed in itertools.count(arguments.seed):
    seen.update(simulate(seed, print if arguments.trace else None))
    if arguments.trace or seen["events"] >= arguments.events:
        break
for kind, count in sorted(seen.items()):
    print(f"{count:>12,} {kind}")
print(f"Seeds {arguments.seed} to {seed} broke no invariant.")
