"""Frees an engine's weights and KV pool, and loads them again. Its cache waits in RAM meanwhile."""

from collections.abc import Callable
from typing import NamedTuple

from warmslot.collector import release_garbage
from warmslot.engine.encoder_cache import EncoderCache
from warmslot.engine.engine import Engine
from warmslot.engine.messages import MemoryUse
from warmslot.errors import NotEnoughMemoryError
from warmslot.kernels.interface import EngineLimits
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.loading.builder import GPU_RESERVE_BYTES, device_weight_bytes, gpu_memory, host_memory, load_runner
from warmslot.loading.cache_setup import CHECKPOINT_SHARE, RAM_TIER_SHARE
from warmslot.loading.offload import Offload
from warmslot.models.spec import ModelWeights
from warmslot.settings import DeviceSettings


class Sleeper(NamedTuple):
    """Holds what an engine was built from. The methods run on the thread that steps it."""

    engine: Engine
    weights: ModelWeights
    limits: EngineLimits
    settings: DeviceSettings

    def sleep(self) -> None:
        """A RAM tier that the user has not sized is sized anew, from the memory that is free now."""
        cache, free_bytes = self.settings.cache, host_memory(self.settings.updated(reserved_bytes=0)).available_bytes
        self.engine.sleep(
            int(free_bytes * RAM_TIER_SHARE) if cache.cache_ram_mb is None else 0,
            int(free_bytes * CHECKPOINT_SHARE) if cache.checkpoint_ram_mb is None else 0,
        )
        release_garbage(is_unloading=True)
        if self._is_on_gpu:
            from warmslot.kernels.cuda.runtime import device

            device.release_memory()

    def wake(self, on_image: Callable[[], None], reserved_bytes: int, least_tokens: int) -> None:
        """Raises NotEnoughMemoryError before it loads anything, if other models have taken the room."""
        self._require_room(reserved_bytes, least_tokens)
        encoder_cache = EncoderCache(self.weights, self.settings, on_image)
        self.engine.wake(load_runner(self.weights, self.limits, self.settings), encoder_cache)
        release_garbage()

    def memory_use(self) -> MemoryUse:
        tiers = self.engine.stats(None).tiers
        cache_bytes = sum(tiers[name][0] for name in ("ram", "checkpoints") if name in tiers)
        used_bytes, pool_bytes = tiers["device"][0], tiers["device"][1] or 0
        if self.engine.is_asleep:
            return MemoryUse(GPU_RESERVE_BYTES * self._is_on_gpu, 0, cache_bytes)  # it keeps its CUDA context
        if self._is_on_gpu:
            return MemoryUse(self._gpu_bytes, Offload.of(self.weights, self.settings).host_weight_bytes, cache_bytes)
        return MemoryUse(0, self._cpu_bytes(pool_bytes), cache_bytes, pool_bytes - used_bytes)

    @property
    def _is_on_gpu(self) -> bool:
        return self.settings.hardware.device == "cuda"

    @property
    def _gpu_bytes(self) -> int:
        """Counts what the last rank takes, if the model is split."""
        settings = self.settings.updated(ranks=self.settings.assigned.ranks[-1:])
        pool_bytes = self.limits.pages * Offload.of(self.weights, settings).pool_kv.page_bytes
        working_bytes = gpu_memory(self.weights, settings, 0).working_bytes(self.limits)
        return device_weight_bytes(self.weights, settings) + pool_bytes + working_bytes

    def _cpu_bytes(self, pool_bytes: int) -> int:
        states_bytes = Offload.of(self.weights, self.settings).pool_kv.states_bytes(self.limits)
        return device_weight_bytes(self.weights, self.settings) + pool_bytes + states_bytes

    def _require_room(self, reserved_bytes: int, least_tokens: int) -> None:
        """A CPU's pool takes memory only as it fills, so it needs room for just `least_tokens`."""
        host_bytes = host_memory(self.settings.updated(reserved_bytes=reserved_bytes)).available_bytes
        if not self._is_on_gpu:
            pool_bytes = min(least_tokens, self.limits.pages * PAGE_TOKENS) * self.engine.cache.token_bytes
            _require(self._cpu_bytes(pool_bytes), host_bytes, is_on_gpu=False)
            return
        from warmslot.kernels.cuda.runtime import device

        gpu = device.describe()
        assert gpu
        _require(self._gpu_bytes - GPU_RESERVE_BYTES // 2, gpu.free_bytes, is_on_gpu=True)  # its kernels are loaded
        _require(Offload.of(self.weights, self.settings).host_weight_bytes, host_bytes, is_on_gpu=False)


def _require(needed_bytes: int, available_bytes: int, is_on_gpu: bool) -> None:
    if needed_bytes > available_bytes:
        sizes = f"{needed_bytes / 1e9:.1f} GB needed, {available_bytes / 1e9:.1f} GB available"
        message = f"not enough {'GPU ' * is_on_gpu}memory to wake: {sizes}"
        raise NotEnoughMemoryError(message, needed_bytes - available_bytes, is_on_gpu)
