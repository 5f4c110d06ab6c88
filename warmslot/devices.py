"""Chooses a server's device and sizes its engine. Whatever touches a GPU happens in a short-lived child process."""

import asyncio
import logging
import os
import pickle
import sys
from dataclasses import replace

from warmslot.engine.gpu import NoGpuError, UnusableGpuError, is_simulated, load_driver
from warmslot.engine.loading import plan_capacity
from warmslot.errors import StartupError
from warmslot.kernels.interface import Capacity
from warmslot.models.config import ModelWeights
from warmslot.settings import Settings

log = logging.getLogger("warmslot.serve")


async def choose_device(weights: ModelWeights, settings: Settings) -> tuple[Settings, Capacity]:
    """The settings that come back name "cpu" or "cuda", and have `fast_prefill` only where it takes effect."""
    if settings.device == "cuda" or (settings.device == "auto" and not is_simulated()):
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
    if 0 < settings.gpu_layers < weights.config.layers:
        layers = weights.config.layers
        log.warning(
            "ignoring -ngl %d: a model is never split, so all %d layers are on the GPU", settings.gpu_layers, layers
        )
    if settings.fast_prefill:
        log.warning("--fast-prefill is not exact: a reply may depend on the cache and on other requests")
    return settings, capacity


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
