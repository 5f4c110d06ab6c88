"""Chooses a server's device and sizes its engine. Whatever touches a GPU happens in a short-lived child process."""

import asyncio
import logging
import os
import pickle
import sys
from dataclasses import replace

from warmslot.engine.gpu import NoGpuError, UnusableGpuError, is_simulated, load_driver
from warmslot.engine.loading import host_memory, plan_capacity
from warmslot.engine.offload import Offload, host_layers
from warmslot.errors import StartupError
from warmslot.kernels.interface import Capacity
from warmslot.models.config import ModelWeights
from warmslot.settings import Settings

log = logging.getLogger("warmslot.serve")


async def choose_device(weights: ModelWeights, settings: Settings) -> tuple[Settings, Capacity]:
    """The settings that come back name "cpu" or "cuda", and have `fast_prefill` only where it takes effect."""
    if host_layers(weights.config, settings.gpu_layers) == weights.config.layers:
        log.warning("running on the CPU: -ngl %d leaves a GPU no layer with full attention", settings.gpu_layers)
    elif settings.device == "cuda" or (settings.device == "auto" and not is_simulated()):
        try:
            return await _on_gpu(weights, replace(settings, device="cuda"))
        except UnusableGpuError as error:
            if settings.device == "cuda":
                raise
            if settings.gpu_layers or not isinstance(error, NoGpuError):
                log.warning("running on the CPU: %s", error)
    if settings.fast_prefill:
        log.warning("ignoring --fast-prefill: the model runs on the CPU")
    settings = replace(settings, device="cpu", fast_prefill=False)
    return settings, plan_capacity(weights, settings)


async def _on_gpu(weights: ModelWeights, settings: Settings) -> tuple[Settings, Capacity]:
    if not (is_simulated() or load_driver()):
        raise NoGpuError
    _show_only_gpu(settings.gpu_index)
    capacity = await _admit(weights, settings)
    _check_host_share(Offload.of(weights, settings), capacity, settings)
    if settings.fast_prefill:
        log.warning("--fast-prefill is not exact: a reply may depend on the cache and on other requests")
    return settings, capacity


def _check_host_share(offload: Offload, capacity: Capacity, settings: Settings) -> None:
    if not (weight_bytes := offload.host_weight_bytes):
        return
    kv, memory = offload.host_kv, host_memory(settings)
    cache_bytes = capacity.pages * kv.page_bytes + kv.states_bytes(capacity)
    if (needed_bytes := weight_bytes + cache_bytes + memory.working_bytes(capacity)) > memory.available_bytes:
        raise StartupError(
            f"not enough memory for the CPU's share of the model: {needed_bytes / 1e9:.1f} GB needed, "
            f"{memory.available_bytes / 1e9:.1f} GB available; raise -ngl, or lower --n-cpu-moe or -c"
        )
    log.info("the CPU keeps %.1f GB of weights, with %d whole layers", weight_bytes / 1e9, offload.host_layers)


def _show_only_gpu(index: int) -> None:
    """Every later process inherits the variable, the device actor too, and takes the first GPU that it names."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    os.environ["CUDA_VISIBLE_DEVICES"] = str(index) if visible is None else "".join(visible.split(",")[index:][:1])


async def _admit(weights: ModelWeights, settings: Settings) -> Capacity:
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "warmslot.doctor.admission"),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        start_new_session=True,  # out of Ctrl-C's reach
    )
    try:
        answer, _ = await child.communicate(pickle.dumps((weights, settings)))
    finally:
        if child.returncode is None:
            child.kill()
            await child.wait()
    if not answer:
        raise StartupError(
            f"checking the GPU ended with status {child.returncode}; see `warmslot doctor`, or use --device cpu"
        )
    if isinstance(verdict := pickle.loads(answer), StartupError):
        raise verdict
    return verdict
