"""Environment variables that turn off the two ways of launching kernels that depend most on the driver.

Neither changes a result. They are variables, not flags, so that the server, the doctor and the tests all obey them.
"""

import os

NO_GRAPHS = "WARMSLOT_DISABLE_CUDA_GRAPHS"
NO_DEPENDENT_LAUNCH = "WARMSLOT_DISABLE_DEPENDENT_LAUNCH"


def is_set(switch: str) -> bool:
    return os.environ.get(switch, "").lower() not in ("", "0", "false", "no", "off")


def all_set() -> list[str]:
    return [switch for switch in (NO_GRAPHS, NO_DEPENDENT_LAUNCH) if is_set(switch)]
