"""Environment variables that turn off the ways of launching kernels that depend most on the driver and the GPU.

None changes a result. They are variables, not flags, so that the server, the doctor and the tests all obey them.
"""

import os
from collections.abc import Iterable

NO_DEPENDENT_LAUNCH = "WARMSLOT_DISABLE_DEPENDENT_LAUNCH"
NO_GRAPHS = "WARMSLOT_DISABLE_CUDA_GRAPHS"
PLAIN_TILES = "WARMSLOT_PLAIN_TILES"
FALLBACKS = NO_DEPENDENT_LAUNCH, NO_GRAPHS, PLAIN_TILES
"""While the check of the kernels fails, these are set one after another."""


def is_set(switch: str) -> bool:
    return os.environ.get(switch, "").lower() not in ("", "0", "false", "no", "off")


def all_set() -> tuple[str, ...]:
    return tuple(filter(is_set, FALLBACKS))


def turn_on(switches: Iterable[str]) -> None:
    """Sets the variables in this process, which must not have loaded a kernel yet."""
    os.environ.update(dict.fromkeys(switches, "1"))
