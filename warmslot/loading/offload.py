"""Divides a model between the CPU and a GPU (-ngl, --n-cpu-moe), and among several GPUs (-sm, -ts)."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from warmslot.errors import StartupError
from warmslot.kernels.interface import ModelRunner
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.ops import Op
from warmslot.kernels.split import SplitPart, SplitRunner
from warmslot.loading.parallel.shards import shard_of
from warmslot.models.architecture import block_of, build_ops, kv_shape, passed_rows
from warmslot.models.spec import ModelSpec, ModelWeights
from warmslot.settings import DeviceSettings
from warmslot.speculative.building import with_drafter

Build = Callable[[Sequence[Op], KvShape], ModelRunner]


def host_layers(spec: ModelSpec, gpu_layers: int) -> int:
    """Counts the first layers, which stay on the CPU. Each side needs paged KV, so it may be more than -ngl leaves."""
    if not 0 < gpu_layers < len(spec.blocks):
        return 0
    paged, count = _paged_parts(spec, 0), len(spec.layers)
    wanted = next(at for at in range(count) if spec.block_of(at) == len(spec.blocks) - gpu_layers)
    cut = min(point for point in spec.split_points() if point >= max(wanted, paged[0].stop))
    return cut if cut <= paged[-1].start else count


def split_layers(spec: ModelSpec, first: int, shares: Sequence[float]) -> list[range]:
    """Divides the layers from `first` on among devices, as near to their shares as leaves each some paged KV."""
    paged, count = _paged_parts(spec, first), len(spec.layers)
    if len(paged) < len(shares):
        raise StartupError(
            f"cannot split over {len(shares)} devices: only {len(paged)} layers have full attention and can be parted"
        )
    cuts = [first]
    for done, share in enumerate(accumulate(shares[:-1]), 1):
        wanted = first + round((count - first) * share / sum(shares))
        earliest, latest = next(part.stop for part in paged if part.start >= cuts[-1]), paged[done - len(shares)].start
        cuts.append(
            min((abs(point - wanted), point) for point in spec.split_points() if earliest <= point <= latest)[1]
        )
    return [range(start, stop) for start, stop in pairwise([*cuts, count])]


def _paged_parts(spec: ModelSpec, first: int) -> list[range]:
    """Lists the smallest ranges of layers that can lie on a device of their own, and have paged KV if any has."""
    parts = (range(start, stop) for start, stop in pairwise(spec.split_points()) if start >= first)
    return [part for part in parts if spec.layers_with("full", part) or not spec.layers_with("full")]


def _is_before_the_blocks(matrix_name: str) -> bool:
    return block_of(matrix_name) is None and not matrix_name.startswith("output")


class Offload(NamedTuple):
    """Says which weights and KV lie on one device, and which stay on the host.

    Without a GPU, the device is the CPU and the host has nothing. A drafter lies on the device with the last layer.
    """

    weights: ModelWeights  # a shard, if the device is one rank of a tensor-parallel model
    host_layers: int
    host_expert_layers: int
    stage: range | None = None  # the layers of one device among several

    @classmethod
    def of(cls, weights: ModelWeights, settings: DeviceSettings) -> "Offload":
        """Treats all the ranks in the settings as one device."""
        ranks, hardware = settings.assigned.ranks, settings.hardware
        layers = range(ranks[0].layers.start, ranks[-1].layers.stop) if ranks else None
        if len(ranks) == 1 and ranks[0].shards > 1:
            weights = shard_of(weights, ranks[0].shard, ranks[0].shards, hardware.device == "cuda")
        if hardware.device != "cuda":
            return cls(weights, 0, 0, layers)
        return cls(weights, host_layers(weights.spec, hardware.gpu_layers), hardware.cpu_moe_layers, layers)

    @property
    def device_layers(self) -> range:
        return self.stage or range(self.host_layers, len(self.weights.spec.layers))

    @property
    def is_last(self) -> bool:
        return self.device_layers.stop == len(self.weights.spec.layers)

    @property
    def samples(self) -> bool:
        return self.is_last and (not self.weights.shard or self.weights.shard.is_last)

    @property
    def is_split(self) -> bool:
        """Is true if the device is one of several ranks."""
        return bool(self.weights.shard) or len(self.device_layers) < len(self.weights.spec.layers) - self.host_layers

    @property
    def device_kv(self) -> KvShape:
        return kv_shape(self.weights.spec, self.device_layers)

    @property
    def pool_kv(self) -> KvShape:
        """The shape of all that the device holds of a sequence, including the drafter's KV."""
        return with_drafter(self.device_kv, self.weights) if self.is_last else self.device_kv

    @property
    def host_kv(self) -> KvShape:
        return kv_shape(self.weights.spec, range(self.host_layers))

    @property
    def host_weight_bytes(self) -> int:
        return sum(matrix.nbytes for name, matrix in self.weights.matrices.items() if self._is_on_host(name))

    @property
    def device_weight_bytes(self) -> int:
        """Counts tied embeddings on both the first device and the last."""
        matrices, drafter, layers = self.weights.matrices, self.weights.drafter, self.device_layers
        blocks = set(map(self.weights.spec.block_of, layers))
        own = {name for name in matrices if block_of(name) in blocks and not self._is_on_host(name)}
        if not layers.start:
            own |= set(filter(_is_before_the_blocks, matrices))
        if self.is_last:
            own |= {name for name in matrices if name.startswith("output")}
            own.add("output.weight" if "output.weight" in matrices else "token_embd.weight")
        drafter_bytes = drafter.without(self.weights).nbytes if drafter and self.is_last else 0
        return self.weights.nbytes - sum(matrices[name].nbytes for name in matrices.keys() - own) + drafter_bytes

    def device_ops(self) -> list[Op]:
        return build_ops(
            self.weights, hidden_states=True, host_expert_layers=self.host_expert_layers, layers=self.device_layers
        )

    def runner(self, on_host: Build, device: ModelRunner) -> ModelRunner:
        """Returns a runner of the whole model, given one that runs `device_ops`."""
        if not self.host_layers:
            return device
        ops = build_ops(self.weights, layers=range(self.host_layers))
        host = SplitPart(on_host(ops, self.host_kv), self.host_kv)
        return SplitRunner(host, passed_rows(ops), SplitPart(device, self.device_kv))

    def _is_on_host(self, name: str) -> bool:
        if (block := block_of(name)) is None:
            return bool(self.host_layers) and _is_before_the_blocks(name)
        is_leading = self.host_layers > 0 and block <= self.weights.spec.block_of(self.host_layers - 1)
        return is_leading or (block < self.host_expert_layers and "_exps." in name)
