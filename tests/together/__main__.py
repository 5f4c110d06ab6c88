"""Draws combinations of every feature and KV type, and stops at the first whose reply differs from a cold, lone run."""

import argparse
import tempfile
from collections import Counter
from pathlib import Path
from typing import get_args

from tests.together.combinations import check
from warmslot.kernels.kv_format import KvType

parser = argparse.ArgumentParser("python -m tests.together", description=__doc__)
parser.add_argument("--count", type=int, default=300)
parser.add_argument("--seed", type=int, default=0, help="the first")
arguments = parser.parse_args()

seeds = range(arguments.seed, arguments.seed + arguments.count)
with tempfile.TemporaryDirectory() as scratch:
    seen = sum((check(seed, get_args(KvType), Path(scratch)) for seed in seeds), Counter())
for kind, count in sorted(seen.items()):
    print(f"{count:>9,} {kind}")
print(f"Seeds {seeds[0]} to {seeds[-1]} gave the replies of cold, lone runs.")
