"""What a replica takes of a cluster, and how many have room there."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from warmslot.settings import Settings

Resources = Mapping[str, float]
"""Of one node, as Ray names them."""


class ReplicaResources(NamedTuple):
    """It lies on one node."""

    kind: str  # "GPU" or "CPU"
    size: int

    def __str__(self) -> str:
        return f"{self.size} {self.kind}{'s' * (self.size > 1)}"

    def count_in(self, *nodes: Resources) -> int:
        return sum(int(node.get(self.kind, 0)) // self.size for node in nodes)


def choose_seats(settings: Settings, nodes: Sequence[Resources]) -> list[ReplicaResources]:
    """Each is tried if the model is too large for those before it."""
    if settings.hardware.device == "cpu" or (
        settings.hardware.device == "auto" and not ReplicaResources("GPU", 1).count_in(*nodes)
    ):
        return [ReplicaResources("CPU", settings.hardware.threads or _largest("CPU", settings.cluster.replicas, nodes))]
    if settings.hardware.splits_layers is False:
        return [ReplicaResources("GPU", 1)]
    if shares := sum(map(bool, settings.hardware.tensor_split)):
        return [ReplicaResources("GPU", shares)]
    if settings.hardware.splits_layers:
        return [ReplicaResources("GPU", _largest("GPU", settings.cluster.replicas, nodes))]
    largest = _largest("GPU", settings.cluster.replicas or 1, nodes)
    return [
        ReplicaResources("GPU", size)
        for size in (*(1 << power for power in range((largest - 1).bit_length())), largest)
    ]


def _largest(kind: str, replicas: int, nodes: Sequence[Resources]) -> int:
    """That leaves room for so many replicas, or for one on each node that has over half as many as the largest."""
    counts = [count for node in nodes if (count := int(node.get(kind, 0)))]
    if not replicas:
        return min((count for count in counts if 2 * count > max(counts)), default=1)
    sizes = range(1, max(counts, default=1) + 1)
    return max((size for size in sizes if ReplicaResources(kind, size).count_in(*nodes) >= replicas), default=1)
