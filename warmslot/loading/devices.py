"""Chooses a server's device and sizes its engine. Whatever touches a GPU happens in a short-lived child process."""

import asyncio
import logging
import os
import pickle
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec

from warmslot.errors import NotEnoughMemoryError, StartupError
from warmslot.kernels.cuda.runtime.switches import FALLBACKS
from warmslot.kernels.interface import EngineLimits
from warmslot.loading.builder import host_memory, plan_limits, state_choices
from warmslot.loading.gpu import FailedCheckError, NoGpuError, UnusableGpuError, load_driver, named_gpus
from warmslot.loading.offload import Offload, host_layers, split_layers
from warmslot.loading.parallel.shards import shard_of
from warmslot.machine import is_simulated
from warmslot.models.spec import ModelWeights
from warmslot.settings import TENSOR_RANKS, DeviceSettings, Rank

log = logging.getLogger("warmslot.serve")

CHECK_TIMEOUT_S = 600
"""The check of one GPU may take this long. A call to a broken driver may never return."""


async def choose_device(weights: ModelWeights, settings: DeviceSettings) -> tuple[DeviceSettings, EngineLimits]:
    """Returns settings whose device is "cpu" or "cuda", and which have `fast_prefill` only where it takes effect."""
    hardware = settings.hardware
    if host_layers(weights.spec, hardware.gpu_layers) == len(weights.spec.layers):
        log.warning("running on the CPU: -ngl %d leaves a GPU no layer with full attention", hardware.gpu_layers)
    elif hardware.device == "cuda" or (hardware.device == "auto" and not is_simulated()):
        try:
            return await _on_gpu(weights, settings.updated(device="cuda"))
        except UnusableGpuError as error:
            if hardware.device == "cuda":
                raise
            if hardware.gpu_layers or not isinstance(error, NoGpuError):
                log.warning("running on the CPU: %s", error)
    if hardware.fast_prefill:
        log.warning("ignoring --fast-prefill: the model runs on the CPU")
    settings = settings.updated(device="cpu", fast_prefill=False, ranks=_cpu_ranks(weights, settings))
    return settings, plan_limits(weights, settings)


async def _on_gpu(weights: ModelWeights, settings: DeviceSettings) -> tuple[DeviceSettings, EngineLimits]:
    if not (is_simulated() or load_driver()):
        raise NoGpuError
    gpus = named_gpus(settings.hardware.gpus) or named_gpus([0])
    shares = _shares(settings, gpus)
    try:
        settings, limits = await _plan_ranks(weights, settings, shares)
    except NotEnoughMemoryError:
        if settings.hardware.split_mode or settings.hardware.tensor_split or len(shares) == len(gpus):
            raise
        log.info("the model is too large for one GPU, so it is split over %d", len(gpus))
        settings, limits = await _plan_ranks(weights, settings, dict.fromkeys(gpus, 1.0))
    limits = _fitted_to_host(Offload.of(weights, settings), limits, settings)
    if settings.hardware.fast_prefill:
        log.warning("--fast-prefill is not exact: a reply may depend on the cache and on other requests")
    return settings, limits


def _shares(settings: DeviceSettings, gpus: Sequence[str]) -> dict[str, float]:
    """Chooses the GPUs to try first, and the share of the layers that each gets."""
    if settings.hardware.split_mode != "none":
        if len(settings.hardware.tensor_split) > len(gpus):
            log.warning("ignoring the shares of --tensor-split beyond the %d GPUs that are visible", len(gpus))
        if shares := {gpu: share for gpu, share in zip(gpus, settings.hardware.tensor_split, strict=False) if share}:
            return shares
        if settings.hardware.split_mode == "tensor" and not settings.hardware.gpus:
            return dict.fromkeys(gpus[: max(count for count in TENSOR_RANKS if count <= len(gpus))], 1.0)
        if settings.hardware.split_mode or settings.hardware.gpus:
            return dict.fromkeys(gpus, 1.0)
    return {gpus[0]: 1.0}


async def _plan_ranks(
    weights: ModelWeights, settings: DeviceSettings, shares: dict[str, float]
) -> tuple[DeviceSettings, EngineLimits]:
    """Divides the model among the GPUs and checks each. The pool is as large as the tightest of them allows."""
    ranks = _divided(weights, settings, host_layers(weights.spec, settings.hardware.gpu_layers), list(shares.values()))
    on_gpus = [settings.updated(ranks=(rank._replace(gpu=gpu),)) for rank, gpu in zip(ranks, shares, strict=True)]
    each_limits, ranks = zip(*[await _with_fallbacks(weights, own) for own in on_gpus], strict=True)
    tightest = min(each_limits, key=lambda limits: limits.pages)
    switches = tuple(dict.fromkeys(switch for rank in ranks for switch in rank.switches))  # all must pad a step alike
    ranks = tuple(rank._replace(switches=switches) for rank in ranks)
    return settings.updated(ranks=ranks), replace(tightest, states=min(limits.states for limits in each_limits))


def _divided(weights: ModelWeights, settings: DeviceSettings, first: int, shares: Sequence[float]) -> tuple[Rank, ...]:
    """Gives each device its part of the layers from `first` on. Raises StartupError if they do not divide."""
    if settings.hardware.split_mode != "tensor" or (count := len(shares)) == 1:
        return tuple(map(Rank, split_layers(weights.spec, first, shares)))
    if weights.spec.encoder:
        raise StartupError("an encoder cannot be split; use --replicas to run it on several devices")
    if count not in TENSOR_RANKS:
        raise StartupError(f"tensor parallelism takes 2, 4 or 8 devices, not {count}; use -sm layer")
    if len(set(shares)) > 1:
        log.warning("ignoring the sizes in --tensor-split: tensor parallelism gives each device an equal part")
    shard_of(weights, 0, count, settings.hardware.device == "cuda")  # which refuses a shape before any GPU is checked
    return tuple(Rank(range(first, len(weights.spec.layers)), shard=shard, shards=count) for shard in range(count))


def _cpu_ranks(weights: ModelWeights, settings: DeviceSettings) -> tuple[Rank, ...]:
    """Ranks on the CPU gain nothing and serve only to test a split, so all three flags must ask."""
    hardware = settings.hardware
    shares, is_asked = [share for share in hardware.tensor_split if share], hardware.split_mode in ("layer", "tensor")
    if len(shares) > 1 and is_asked and hardware.device == "cpu" and find_spec("torch"):
        return _divided(weights, settings, 0, shares)
    if shares or is_asked:
        log.warning("ignoring --split-mode and --tensor-split: the model runs on the CPU")
    return ()


def _fitted_to_host(offload: Offload, limits: EngineLimits, settings: DeviceSettings) -> EngineLimits:
    """Checks the memory for the CPU's share of the model, and leaves out the copies of states that do not fit there."""
    if not (weight_bytes := offload.host_weight_bytes):
        return limits
    kv, memory = offload.host_kv, host_memory(settings)
    for states in state_choices(limits.states, limits.sequences):
        limits = replace(limits, states=states)
        cache_bytes = limits.pages * kv.page_bytes + kv.states_bytes(limits)
        if (needed_bytes := weight_bytes + cache_bytes + memory.working_bytes(limits)) <= memory.available_bytes:
            log.info("the CPU keeps %.1f GB of weights, with %d whole layers", weight_bytes / 1e9, offload.host_layers)
            return limits
    raise NotEnoughMemoryError(
        f"not enough memory for the CPU's share of the model: {needed_bytes / 1e9:.1f} GB needed, "
        f"{memory.available_bytes / 1e9:.1f} GB available; raise -ngl, or lower --n-cpu-moe or -c",
        needed_bytes - memory.available_bytes,
    )


async def _with_fallbacks(weights: ModelWeights, settings: DeviceSettings) -> tuple[EngineLimits, Rank]:
    """Checks the GPU, with one more switch set after each failure. A fault spoils its process, so each has its own."""
    for count, switch in enumerate(FALLBACKS):
        try:
            return await _preflight(weights, settings, count)
        except FailedCheckError as error:
            log.warning("%s; trying again with %s=1", error, switch)
    try:
        return await _preflight(weights, settings, len(FALLBACKS))
    except FailedCheckError as error:
        advice = "`warmslot doctor --report FILE` runs every check, and --device cpu avoids the GPU"
        raise StartupError(f"refusing to serve wrong numbers: {error}; {advice}") from error


async def _preflight(weights: ModelWeights, settings: DeviceSettings, fallbacks: int) -> tuple[EngineLimits, Rank]:
    """Runs `doctor/preflight.py` on the GPU of the settings' one rank."""
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "warmslot.doctor.preflight"),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=sys.stderr,
        env=os.environ
        | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": settings.assigned.ranks[0].gpu},
        start_new_session=True,  # so that Ctrl-C does not reach it
    )
    try:
        arguments = pickle.dumps((weights, settings, fallbacks))
        answer, _ = await asyncio.wait_for(child.communicate(arguments), CHECK_TIMEOUT_S)
    except TimeoutError as error:
        raise FailedCheckError(f"checking the GPU did not end within {CHECK_TIMEOUT_S} s") from error
    finally:
        if child.returncode is None:
            child.kill()
            await child.wait()
    if not answer:
        raise FailedCheckError(f"checking the GPU ended with status {child.returncode}")
    if isinstance(verdict := pickle.loads(answer), StartupError):
        raise verdict
    return verdict
