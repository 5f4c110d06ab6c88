"""The actor that owns the weights, the page pool and the step loop.

Whoever holds a handle to an actor imports its module. Slots do, so the engine is imported only when it is loaded.
"""

import asyncio
import logging
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import ray
from ray.actor import ActorHandle

from warmslot.actors.ray_host.timers import slow_ray_timers
from warmslot.actors.supervision.liveness import Watched
from warmslot.actors.transport.shared_buffer import BufferAddress
from warmslot.actors.transport.step_loop import StepLoop
from warmslot.actors.transport.token_server import Credentials
from warmslot.actors.transport.token_socket import DeviceEnd
from warmslot.cache.checkpoints.keys import TRAIL_LEAD_TOKENS
from warmslot.cache.disk.store import DiskStore, prepare_folder
from warmslot.engine.commands import Loaded
from warmslot.logs import Throttle, start_logging
from warmslot.settings import DeviceSettings
from warmslot.slot.calls import Call, KvCacheInfo
from warmslot.structured.vocabulary import Vocabulary

if TYPE_CHECKING:
    from warmslot.engine.device_slot import RegionStatus
    from warmslot.engine.stats import EngineStats
    from warmslot.kernels.interface import EngineLimits
    from warmslot.models.spec import ModelWeights


class DeviceConfig(NamedTuple):
    """All that a device loads."""

    weights: "ModelWeights"  # whose files lie on its node
    settings: DeviceSettings  # with the device chosen
    limits: "EngineLimits"
    disk_bytes: int


class DeviceActor(Watched):
    """Calls that wait for the end of a step have threads of their own, so they hold up no command.

    With one thread for each direction, at most two bufferfuls of pages are copied between two steps.
    """

    THREADS: ClassVar = Watched.THREADS | {"steps": 1, "answers": 16, "fills": 1, "exports": 1}

    def __init__(self) -> None:
        slow_ray_timers()
        self._throttles = defaultdict[str, Throttle](Throttle)
        self._measuring_disk, self._disk_used_bytes = threading.Lock(), 0
        self._load_clock: int | None = None  # counts the CPU time of the thread that is loading

    @ray.method(concurrency_group="liveness")
    def pulse(self) -> None:
        """During a load it answers only once the loading thread has run, so a load that hangs counts as frozen."""
        if (clock := self._load_clock) is not None:
            used_s = time.clock_gettime(clock)
            while self._load_clock is not None and time.clock_gettime(clock) == used_s:
                time.sleep(0.1)

    @ray.method(concurrency_group="steps")
    def connect(self, credentials: Credentials, verbose: bool) -> None:
        connection, stderr = credentials.connect()
        self._channel = DeviceEnd(connection)
        sys.stderr = stderr or sys.stderr  # Python's alone: what Ray writes to descriptor 2 stays in its logs
        start_logging(verbose)

    def node_id(self) -> str:
        return ray.get_runtime_context().get_node_id()

    @ray.method(concurrency_group="steps")
    def admit(self, settings: DeviceSettings, hf_token: str) -> DeviceConfig:
        """Finds the model on this node, and sizes an engine for the devices that Ray has given this actor."""
        from warmslot.loading.devices import choose_device
        from warmslot.loading.model import open_model
        from warmslot.machine import available_memory_bytes, usable_cores

        weights = open_model(settings.updated(hf_token=hf_token)).weights
        threads = settings.hardware.threads or max(1, usable_cores() // settings.assigned.host_replicas)
        share_bytes = settings.assigned.host_share_bytes or available_memory_bytes() // settings.assigned.host_replicas
        settings = settings.updated(threads=threads, host_share_bytes=share_bytes)
        settings, limits = asyncio.run(choose_device(weights, settings))
        return DeviceConfig(weights, settings, limits, prepare_folder(settings.disk) if settings.disk.folder else 0)

    @ray.method(concurrency_group="steps")
    def load(self, device_config: DeviceConfig, vocabulary: Vocabulary | None) -> KvCacheInfo:
        if sys.platform == "linux":
            self._load_clock = time.pthread_getcpuclockid(threading.get_ident())
        try:
            return self._load(device_config, vocabulary)
        finally:
            self._load_clock = None

    def _load(self, device_config: DeviceConfig, vocabulary: Vocabulary | None) -> KvCacheInfo:
        from warmslot.engine.encoder_cache import EncoderCache
        from warmslot.loading.builder import load_engine
        from warmslot.structured.manager import GrammarManager

        (weights, settings, limits, disk_bytes), channel = device_config, self._channel
        # Building the guides holds the GIL, so doing it for the first grammar would pause the streams of the time.
        grammars = GrammarManager(vocabulary, limits.sequences, channel.wake) if vocabulary else None
        engine = load_engine(weights, limits, settings, grammars, EncoderCache(weights, settings, channel.wake))
        self._loop = StepLoop(engine, channel)
        self._disk = settings.disk.folder, disk_bytes
        cache_info = KvCacheInfo(engine.identity, engine.token_bytes, limits.context_tokens, disk_bytes=disk_bytes)
        if engine.checkpoints is None:
            return cache_info
        channel.gathered_tokens = TRAIL_LEAD_TOKENS // 2
        state_bytes = engine.checkpoints.settings.kv.largest_state_blob_bytes(limits.context_tokens)
        return cache_info._replace(state_bytes=state_bytes, checkpoints=settings.cache.checkpoints)

    @ray.method(concurrency_group="steps")
    def run(self) -> None:
        self._loop.run()

    def report_to(self, scheduler: ActorHandle, replica: int) -> None:
        self._loop.report_to(lambda changes: scheduler.update_index.remote(changes, replica))

    def add_slot(self, slot_id: int, slot: ActorHandle) -> None:
        self._loop.add_slot(slot_id, lambda save: slot.save.remote(save))

    def tell(self, call: Call) -> None:
        self._loop.tell(call)

    def log(self, name: str, level: int, message: str) -> None:
        """For the slots. A failing disk fails for them all, and is worth one line."""
        if level < logging.WARNING or self._throttles[name].admits():
            logging.getLogger(name).log(level, "%s", message)

    @ray.method(concurrency_group="answers")
    def ask(self, call: Call) -> Any:
        return self._loop.ask(call).result()

    @ray.method(concurrency_group="fills")
    def fill(self, call: Call, buffer: BufferAddress, sizes: Sequence[int]) -> Loaded:
        return self._loop.ask(call._replace(arguments=(*call.arguments, buffer.read(sizes)))).result()

    @ray.method(concurrency_group="exports")
    def export(self, call: Call, buffer: BufferAddress) -> list[int]:
        return buffer.write(self._loop.ask(call).result())

    @ray.method(concurrency_group="exports")
    def lend(self, call: Call) -> Any:
        """For a slot of another replica."""
        return self._loop.ask(call).result()

    @ray.method(concurrency_group="answers")
    def reap(self, slot_id: int, incarnation: int) -> int | None:
        return self._loop.reap(slot_id, incarnation).result()

    @ray.method(concurrency_group="answers")
    def regions(self) -> list["RegionStatus"]:
        return self._loop.regions().result()

    @ray.method(concurrency_group="answers")
    def stats(self, tenant: bytes | None) -> "EngineStats":
        stats, (folder, disk_bytes) = self._loop.stats(tenant).result(), self._disk
        if folder and self._measuring_disk.acquire(blocking=False):  # a disk that hangs may hold only one thread
            try:
                with closing(DiskStore(folder, disk_bytes)) as store:
                    self._disk_used_bytes = store.used_bytes()
            finally:
                self._measuring_disk.release()
        if folder:
            stats.tiers["disk"] = self._disk_used_bytes, disk_bytes
        return stats

    @ray.method(concurrency_group="answers")
    def drain(self) -> None:
        self._loop.drain()
