"""Which of a model's weights stay on the CPU although there is a GPU: by -ngl, and by --n-cpu-moe."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from warmslot.drafting.building import with_drafter
from warmslot.kernels.interface import KvShape, Program
from warmslot.kernels.ops import Embed, Op
from warmslot.kernels.split import Half, SplitProgram
from warmslot.models.architecture import build_ops, kv_shape
from warmslot.models.config import ModelConfig, ModelWeights
from warmslot.settings import Settings

Build = Callable[[Sequence[Op], KvShape], Program]


def host_layers(config: ModelConfig, gpu_layers: int) -> int:
    """The first ones. Each side needs a layer with pages, so the CPU may get a few more than -ngl leaves, or all."""
    if not 0 < gpu_layers < config.layers:
        return 0
    paged = [layer for layer in range(config.layers) if config.kind_of(layer) == "paged"]
    count = max(config.layers - gpu_layers, paged[0] + 1)
    return count if count <= paged[-1] else config.layers


class Offload(NamedTuple):
    """On a CPU alone, the device is the CPU and the host has nothing. A drafter lies wholly on the device."""

    weights: ModelWeights
    host_layers: int
    host_expert_layers: int

    @classmethod
    def of(cls, weights: ModelWeights, settings: Settings) -> "Offload":
        if settings.device != "cuda":
            return cls(weights, 0, 0)
        return cls(weights, host_layers(weights.config, settings.gpu_layers), settings.cpu_moe_layers)

    @property
    def device_layers(self) -> range:
        return range(self.host_layers, self.weights.config.layers)

    @property
    def device_kv(self) -> KvShape:
        return kv_shape(self.weights.config, self.device_layers)

    @property
    def pool_kv(self) -> KvShape:
        """All that the device holds of a sequence."""
        return with_drafter(self.device_kv, self.weights)

    @property
    def host_kv(self) -> KvShape:
        return kv_shape(self.weights.config, range(self.host_layers))

    @property
    def host_weight_bytes(self) -> int:
        return sum(matrix.nbytes for name, matrix in self.weights.matrices.items() if self._is_on_host(name))

    @property
    def device_weight_bytes(self) -> int:
        """Tied embeddings are on both sides."""
        matrices, drafter = self.weights.matrices, self.weights.drafter
        is_tied = self.host_layers and "output.weight" not in matrices
        tied_bytes = matrices["token_embd.weight"].nbytes if is_tied else 0
        drafter_bytes = drafter.without(self.weights).nbytes if drafter else 0
        return self.weights.nbytes - self.host_weight_bytes + tied_bytes + drafter_bytes

    def device_ops(self) -> list[Op]:
        return build_ops(
            self.weights, hidden_states=True, host_expert_layers=self.host_expert_layers, layers=self.device_layers
        )

    def program(self, on_host: Build, device: Program) -> Program:
        """Of the whole model, given one of `device_ops`."""
        if not self.host_layers:
            return device
        ops = build_ops(self.weights, layers=range(self.host_layers))
        host = Half(on_host(ops, self.host_kv), self.host_kv)
        return SplitProgram(host, cast(Embed, ops[0]).out, Half(device, self.device_kv))

    def _is_on_host(self, name: str) -> bool:
        if not name.startswith("blk."):
            return bool(self.host_layers) and name == "token_embd.weight"
        layer = int(name.split(".")[1])
        return layer < self.host_layers or (layer < self.host_expert_layers and "_exps." in name)
