"""Which of a model's weights lie where: on the CPU beside a GPU (-ngl, --n-cpu-moe), and on each of several (-ts)."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, cast

from warmslot.errors import StartupError
from warmslot.kernels.interface import ModelRunner
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.ops import Embed, Op
from warmslot.kernels.split import SplitPart, SplitRunner
from warmslot.models.architecture import build_ops, kv_shape
from warmslot.models.spec import ModelSpec, ModelWeights
from warmslot.settings import DeviceSettings
from warmslot.speculative.building import with_drafter

Build = Callable[[Sequence[Op], KvShape], ModelRunner]


def host_layers(config: ModelSpec, gpu_layers: int) -> int:
    """The first ones. Each side needs a layer with pages, so the CPU may get a few more than -ngl leaves, or all."""
    if not 0 < gpu_layers < config.layers:
        return 0
    paged = [layer for layer in range(config.layers) if config.kind_of(layer) == "paged"]
    count = max(config.layers - gpu_layers, paged[0] + 1)
    return count if count <= paged[-1] else config.layers


def split_layers(config: ModelSpec, first: int, shares: Sequence[float]) -> list[range]:
    """Those from `first` on, as near to the shares as leaves each device a layer with pages."""
    paged = [layer for layer in range(first, config.layers) if config.kind_of(layer) == "paged"]
    if len(paged) < len(shares):
        raise StartupError(f"cannot split over {len(shares)} devices: only {len(paged)} layers have full attention")
    cuts = [first]
    for done, share in enumerate(accumulate(shares[:-1]), 1):
        wanted = first + round((config.layers - first) * share / sum(shares))
        earliest = next(layer for layer in paged if layer >= cuts[-1]) + 1
        cuts.append(min(max(wanted, earliest), paged[done - len(shares)]))
    return [range(start, stop) for start, stop in pairwise([*cuts, config.layers])]


class Offload(NamedTuple):
    """On a CPU alone, the device is the CPU and the host has nothing. A drafter lies beside the last layer."""

    weights: ModelWeights
    host_layers: int
    host_expert_layers: int
    stage: range | None = None  # the layers of one device among several

    @classmethod
    def of(cls, weights: ModelWeights, settings: DeviceSettings) -> "Offload":
        """The device stands for all the settings' stages."""
        stages = settings.assigned.stages
        layers = range(stages[0].layers.start, stages[-1].layers.stop) if stages else None
        if settings.hardware.device != "cuda":
            return cls(weights, 0, 0, layers)
        return cls(
            weights, host_layers(weights.spec, settings.hardware.gpu_layers), settings.hardware.cpu_moe_layers, layers
        )

    @property
    def device_layers(self) -> range:
        return self.stage or range(self.host_layers, self.weights.spec.layers)

    @property
    def is_last(self) -> bool:
        return self.device_layers.stop == self.weights.spec.layers

    @property
    def device_kv(self) -> KvShape:
        return kv_shape(self.weights.spec, self.device_layers)

    @property
    def pool_kv(self) -> KvShape:
        """All that the device holds of a sequence."""
        return with_drafter(self.device_kv, self.weights) if self.is_last else self.device_kv

    @property
    def host_kv(self) -> KvShape:
        return kv_shape(self.weights.spec, range(self.host_layers))

    @property
    def host_weight_bytes(self) -> int:
        return sum(matrix.nbytes for name, matrix in self.weights.matrices.items() if self._is_on_host(name))

    @property
    def device_weight_bytes(self) -> int:
        """Tied embeddings lie at both ends."""
        matrices, drafter, layers = self.weights.matrices, self.weights.drafter, self.device_layers
        own = {name for name in matrices if _layer_of(name) in layers and not self._is_on_host(name)}
        if not layers.start:
            own.add("token_embd.weight")
        if self.is_last:
            own.add("output.weight" if "output.weight" in matrices else "token_embd.weight")
        drafter_bytes = drafter.without(self.weights).nbytes if drafter and self.is_last else 0
        return self.weights.nbytes - sum(matrices[name].nbytes for name in matrices.keys() - own) + drafter_bytes

    def device_ops(self) -> list[Op]:
        return build_ops(
            self.weights, hidden_states=True, host_expert_layers=self.host_expert_layers, layers=self.device_layers
        )

    def runner(self, on_host: Build, device: ModelRunner) -> ModelRunner:
        """Of the whole model, given one of `device_ops`."""
        if not self.host_layers:
            return device
        ops = build_ops(self.weights, layers=range(self.host_layers))
        host = SplitPart(on_host(ops, self.host_kv), self.host_kv)
        return SplitRunner(host, cast(Embed, ops[0]).out, SplitPart(device, self.device_kv))

    def _is_on_host(self, name: str) -> bool:
        if (layer := _layer_of(name)) is None:
            return bool(self.host_layers) and name == "token_embd.weight"
        return layer < self.host_layers or (layer < self.host_expert_layers and "_exps." in name)


def _layer_of(name: str) -> int | None:
    return int(name.split(".")[1]) if name.startswith("blk.") else None
