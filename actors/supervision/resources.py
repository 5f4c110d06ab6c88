"""Works out the CPUs or GPUs that each replica reserves, and how many replicas a cluster has room for."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from warmslot.settings import TENSOR_RANKS, Settings

Resources = Mapping[str, float]
"""The resources of one node, under Ray's names for them."""


class ReplicaResources(NamedTuple):
    """The CPUs or GPUs that one replica reserves, all on one node."""

    kind: str  # "GPU" or "CPU"
    size: int

    def __str__(self) -> str:
        return f"{self.size} {self.kind}{'s' * (self.size > 1)}"

    def count_in(self, *nodes: Resources) -> int:
        """Returns how many such replicas fit on these nodes."""
        return sum(int(node.get(self.kind, 0)) // self.size for node in nodes)


def choose_resources(settings: Settings, nodes: Sequence[Resources]) -> list[ReplicaResources]:
    """Returns what a replica might reserve, smallest first. The first that is large enough for the model is used."""
    hardware, replicas = settings.hardware, settings.cluster.replicas
    if hardware.device == "cpu" or (hardware.device == "auto" and not ReplicaResources("GPU", 1).count_in(*nodes)):
        return [ReplicaResources("CPU", hardware.threads or _largest_size("CPU", replicas, nodes))]
    if hardware.split_mode == "none":
        sizes = [1]
    elif stages := sum(map(bool, hardware.tensor_split)):
        sizes = [stages]
    elif hardware.split_mode == "tensor":
        sizes = [max(size for size in TENSOR_RANKS if size <= _largest_size("GPU", replicas, nodes))]
    elif hardware.split_mode:
        sizes = [_largest_size("GPU", replicas, nodes)]
    else:
        largest = _largest_size("GPU", replicas or 1, nodes)
        sizes = [*(1 << power for power in range((largest - 1).bit_length())), largest]
    return [ReplicaResources("GPU", size) for size in sizes]


def _largest_size(kind: str, replicas: int, nodes: Sequence[Resources]) -> int:
    """Returns the most CPUs or GPUs that each of so many replicas can have.

    If `replicas` is 0, the size is such that a replica fits on each node that has over half as many as the largest.
    """
    counts = [count for node in nodes if (count := int(node.get(kind, 0)))]
    if not replicas:
        return min((count for count in counts if 2 * count > max(counts)), default=1)
    sizes = range(1, max(counts, default=1) + 1)
    return max((size for size in sizes if ReplicaResources(kind, size).count_in(*nodes) >= replicas), default=1)
