"""The actor that owns the weights, the page pool and the step loop.

Whoever holds a handle to an actor imports its module. Slots do, so the engine is imported only when it is loaded.
"""

import asyncio
import logging
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

import psutil
import ray

from warmslot.actors.ray_host.timers import slow_ray_timers
from warmslot.actors.supervision.liveness import Watched
from warmslot.actors.transport.remote import on_threads
from warmslot.actors.transport.shared_buffer import BufferAddress
from warmslot.actors.transport.step_loop import Sender, StepLoop
from warmslot.actors.transport.token_server import Credentials
from warmslot.actors.transport.token_socket import DeviceEnd
from warmslot.cache.checkpoints.keys import TRAIL_LEAD_TOKENS
from warmslot.cache.disk.store import DiskStore, prepare_folder
from warmslot.collector import release_garbage
from warmslot.engine.commands import Command, DeviceCommands, Loaded
from warmslot.kernels.thread_names import LOADING_THREADS
from warmslot.loading.early import EarlyLoad
from warmslot.logs import Throttle, start_logging
from warmslot.settings import DeviceSettings
from warmslot.slot.transfers import Export, KvCacheInfo, Load
from warmslot.structured.vocabulary import Vocabulary

if TYPE_CHECKING:
    from warmslot.engine.messages import EngineStats, MemoryUse
    from warmslot.kernels.interface import EngineLimits, ModelRunner
    from warmslot.models.spec import ModelWeights

T = TypeVar("T")

SAVES_TIMEOUT_S = 20
"""Before it sleeps, a device waits this long for the disk. Saves that take longer go on from the RAM tier."""

LEASE_TIMEOUT_S = 2
"""It also waits this long for the slots to say how much of the last replies was delivered."""

SLOWEST_TOKEN_S = 1
"""A device that takes longer than this for each token of a long step counts as frozen."""

MIN_WAKING_S, SLOWEST_READ_BYTES = 600, 10**7
"""Sleeping and waking block the step loop. They may take this long, and a second more for that many bytes."""


class DeviceConfig(NamedTuple):
    """All that a device loads."""

    weights: "ModelWeights"  # their files lie on the device's node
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
        self._sleeping = threading.Lock()  # held while it goes to sleep or wakes
        self._load_clock: int | None = None  # counts the CPU time of the thread that is loading

    @ray.method(concurrency_group="liveness")
    def pulse(self) -> None:
        """During a load it answers only once a loading thread has run, so a load that hangs counts as frozen."""
        if (clock := self._load_clock) is not None:
            with suppress(OSError):  # the thread of an early load has ended
                used_s = _load_time_s(clock)
                while self._load_clock == clock and _load_time_s(clock) == used_s:
                    time.sleep(0.1)

    @on_threads("steps")
    def connect(self, credentials: Credentials, verbose: bool) -> None:
        connection, stderr = credentials.connect()
        self._channel = DeviceEnd(connection)
        sys.stderr = stderr or sys.stderr  # Python's alone: what Ray writes to descriptor 2 stays in its logs
        start_logging(verbose)

    @on_threads("answers")
    def connect_front_end(self, number: int, credentials: Credentials) -> None:
        self._channel.add_front_end(number, credentials.connect()[0])

    def node_id(self) -> str:
        return ray.get_runtime_context().get_node_id()

    @on_threads("steps")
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

    @on_threads("steps")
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
        from warmslot.loading.gpu import visible_to
        from warmslot.loading.sleep import Sleeper
        from warmslot.structured.manager import GrammarManager

        (weights, settings, limits, disk_bytes), channel = device_config, self._channel
        if settings.hardware.device == "cuda" and (ranks := settings.assigned.ranks):  # this process runs the last
            os.environ["CUDA_VISIBLE_DEVICES"] = visible_to(ranks[-1], ranks)
        # Building the grammars' tokenizer holds the GIL, so doing it for the first grammar would stall running streams.
        grammars = GrammarManager(vocabulary, limits.sequences, channel.wake) if vocabulary else None
        encoder_cache = EncoderCache(weights, settings, channel.wake)
        engine = load_engine(weights, limits, settings, grammars, encoder_cache, self._early_runner())
        engine.report_long_steps_to(lambda tokens: channel.announce_long_step(tokens * SLOWEST_TOKEN_S))
        release_garbage()
        self._loop, self._sleeper = StepLoop(engine, channel), Sleeper(engine, weights, limits, settings)
        self._disk, name = (settings.disk.folder, disk_bytes), settings.source.given_name
        if folder := settings.disk.folder:
            with closing(DiskStore(folder, disk_bytes, numerics=engine.identity.runner_numerics, model=name)) as store:
                store.mark_outdated(engine.identity.namespace(b""))
        info = KvCacheInfo(engine.identity, engine.cache.token_bytes, limits.context_tokens, disk_bytes=disk_bytes)
        info = info._replace(model_name=name)
        if engine.checkpoints is None:
            return info
        channel.gathered_tokens = TRAIL_LEAD_TOKENS // 2
        state_bytes = engine.checkpoints.settings.kv.largest_state_blob_bytes(limits.context_tokens)
        return info._replace(state_bytes=state_bytes, checkpoints=settings.cache.checkpoints)

    def _early_runner(self) -> "ModelRunner | None":
        """Waits for the runner that this process began to build before it was an actor, if it did."""
        if not (early := EarlyLoad.claim()):
            return None
        own_clock, self._load_clock = self._load_clock, early.clock
        runner = early.runner.result()
        self._load_clock = own_clock
        del early.runner  # the frame that began the load lives on, and would keep the weights during sleep
        return runner

    @on_threads("steps")
    def run(self) -> None:
        self._loop.run()

    def tell(self, command: Command[Any], sender: Sender | None = None) -> None:
        self._loop.tell(command, sender)

    def report_index(self) -> None:
        """Reports all that is cached, for a new scheduler, and from then on what changes."""
        self._loop.tell(Command(DeviceCommands.report_to, self._channel.queue_index))

    def log(self, name: str, level: int, message: str) -> None:
        """Logs a slot's line. A failing disk fails for them all, and is worth one line."""
        if level < logging.WARNING or self._throttles[name].admits():
            logging.getLogger(name).log(level, "%s", message)

    @on_threads("answers")
    def ask(self, command: Command[T], sender: Sender | None = None) -> T:
        return self._loop.ask(command, sender).result()

    @on_threads("fills")
    def fill(self, command: Load, sender: Sender, buffer: BufferAddress, sizes: Sequence[int]) -> Loaded:
        command.blobs = buffer.read(sizes)
        return self._loop.ask(command, sender).result()

    @on_threads("exports")
    def export(self, command: Export, sender: Sender, buffer: BufferAddress) -> list[int]:
        return buffer.write(self._loop.ask(command, sender).result())

    @on_threads("exports")
    def answer_replica(self, command: Command[T]) -> T:
        """Answers a slot of another replica."""
        return self._loop.ask(command).result()

    @on_threads("answers")
    def stats(self, namespace: bytes | None) -> "EngineStats":
        stats, (folder, disk_bytes) = self._loop.ask(Command(DeviceCommands.stats, namespace)).result(), self._disk
        if folder and self._measuring_disk.acquire(blocking=False):  # a disk that hangs may hold only one thread
            try:
                with closing(DiskStore(folder, disk_bytes)) as store:
                    self._disk_used_bytes = store.used_bytes()
            finally:
                self._measuring_disk.release()
        if folder:
            stats.tiers["disk"] = self._disk_used_bytes, disk_bytes
        return stats

    @on_threads("answers")
    def drain(self) -> None:
        self._loop.ask(Command(DeviceCommands.drain)).result().wait()

    @on_threads("answers")
    def sleep(self) -> None:
        engine, deadline = self._sleeper.engine, time.monotonic() + LEASE_TIMEOUT_S
        with self._sleeping:
            while engine.has_open_lease and time.monotonic() < deadline:
                time.sleep(0.005)
            self._loop.call(engine.prepare_to_sleep).result()
            self._loop.ask(Command(DeviceCommands.drain)).result().wait(SAVES_TIMEOUT_S)
            self._as_long_step(self._sleeper.sleep)

    @on_threads("answers")
    def wake(self, reserved_bytes: int, least_tokens: int) -> None:
        with self._sleeping:
            self._as_long_step(lambda: self._sleeper.wake(self._channel.wake, reserved_bytes, least_tokens))

    @on_threads("answers")
    def memory_use(self) -> "MemoryUse":
        return self._loop.call(self._sleeper.memory_use).result()

    def _as_long_step(self, work: Callable[[], None]) -> None:
        def run() -> None:
            self._channel.announce_long_step(MIN_WAKING_S + self._sleeper.weights.nbytes // SLOWEST_READ_BYTES)
            try:
                work()
            finally:
                self._channel.announce_long_step(0)

        self._loop.call(run).result()


def _load_time_s(clock: int) -> float:
    """Returns the CPU time of the thread with this clock, and of those that read weights for it."""
    helpers = {thread.native_id for thread in threading.enumerate() if thread.name.startswith(LOADING_THREADS)}
    times = (each.user_time + each.system_time for each in psutil.Process().threads() if each.id in helpers)
    return time.clock_gettime(clock) + sum(times)
