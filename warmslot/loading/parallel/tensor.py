"""Tensor parallelism: all ranks work on the same step at once, each with a shard of every layer."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmslot.errors import StartupError
from warmslot.kernels.errors import DeviceLostError
from warmslot.kernels.interface import EngineLimits, KvBlob, ModelRunner, QueuedBlob, SequenceChunk, arrived
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.ops import Op
from warmslot.kernels.sampler_io import SamplerInput, SamplerOutput
from warmslot.kernels.split import JoinedRunner
from warmslot.loading.offload import Offload
from warmslot.loading.parallel.processes import Call, Load, Ranks, without_sampling
from warmslot.loading.parallel.shard_blobs import ShardBlobs
from warmslot.models.spec import ModelWeights
from warmslot.settings import DeviceSettings
from warmslot.speculative.building import LastPart

log = logging.getLogger("warmslot.engine")


class _RanksInStep(JoinedRunner):
    """Has the other ranks run each step of the last rank's runner, which alone embeds tokens and samples."""

    def __init__(self, ranks: Ranks, last: ModelRunner, number: int) -> None:
        """`number` is that of the runner in each other rank."""
        super().__init__(list(zip([*ranks.others, last], [own.device_kv for own in ranks.offloads], strict=True)), last)
        self._ranks, self._number, self._in_flight = ranks, number, 0
        self._blocks_read_inserted = bool(ranks.offloads[0].weights.spec.deepstack_layers)
        self.numerics, self.has_short_sums = last.numerics, last.has_short_sums
        self.steps_in_flight = last.steps_in_flight

    def submit(self, batch: Sequence[SequenceChunk]) -> None:
        self._on_all("submit", [without_sampling(batch, self._blocks_read_inserted)], [batch])
        self._in_flight += 1

    def submit_forward(self, batch: Sequence[SequenceChunk]) -> None:
        self._on_all("submit_forward", [without_sampling(batch, self._blocks_read_inserted)], [batch])
        self._in_flight += 1

    def submit_draws(self, draws: Sequence[SamplerInput]) -> None:
        self.last.submit_draws(draws)

    def fetch_states(self) -> Callable[[], NDArray[np.float32]]:
        return self._on_all("fetch_states", [], [])

    def collect(self) -> list[SamplerOutput]:
        self._in_flight -= 1
        outputs = self.last.collect()
        self._ranks.check(is_idle=False)  # a GPU whose wait was aborted has computed nonsense
        self.last_step_s = self.last.last_step_s
        return outputs

    def close(self) -> None:
        self.last.close()

    def _on_all(self, method: str, for_others: Sequence[object], for_last: Sequence[object]) -> Any:
        self._ranks.tell_others(Call(method, tuple(for_others), self._number))
        try:
            return getattr(self.last, method)(*for_last)
        except DeviceLostError:
            raise
        except Exception as error:  # the others now wait for collectives that it has left out
            raise DeviceLostError(f"a rank has failed in a step: {error}") from error


class TensorParallelRunner(_RanksInStep):
    """Computes the bits of the unsplit model, and takes and gives its blobs."""

    def __init__(
        self, weights: ModelWeights, limits: EngineLimits, settings: DeviceSettings, build: Callable[..., ModelRunner]
    ) -> None:
        def build_last(load: Load) -> ModelRunner:
            own = Offload.of(weights, load.settings)
            self.last_part = LastPart(own.weights, own.device_layers, own.device_ops())
            return build(self.last_part.ops, own.device_kv, limits, load.settings, True, group=load.group)

        ranks = Ranks(weights, limits, settings, build_last)
        if len(ranks.numerics) > 1:  # each rank routes for itself, and all must choose the same experts
            ranks.close()
            kinds = " and ".join(ranks.numerics)
            raise StartupError(f"tensor parallelism needs GPUs of one kind, not {kinds}; use -sm layer")
        super().__init__(ranks, ranks.last, 0)
        self._build, self._settings, whole = build, settings, Offload.of(weights, settings).device_kv
        self._blobs = ShardBlobs(weights.spec, whole, [kv for _, kv in self._parts])
        for number, (rank, own) in enumerate(zip(settings.assigned.ranks, ranks.offloads, strict=True)):
            kv_bytes = limits.pages * own.pool_kv.page_bytes + own.pool_kv.states_bytes(limits)
            log.info(
                "tensor parallel: rank %d of %d runs on %s, with %s MiB of weights and %s MiB of KV",
                *(number, ranks.group.size, f"GPU {rank.gpu}" if rank.gpu else "the CPU"),
                *(f"{count / 2**20:,.0f}" for count in (own.device_weight_bytes, kv_bytes)),
            )

    def build_drafter(self, op_list: Sequence[Op], kv: KvShape, limits: EngineLimits) -> ModelRunner:
        """Builds a drafter on the last rank. One that borrows the KV has a shard on every rank."""
        own = self._build(op_list, kv, limits, self._settings, True, self.last, self._ranks.group)
        return _RanksInStep(self._ranks, own, 1) if kv.is_borrowed else own

    def check(self) -> None:
        self._ranks.check(is_idle=not self._in_flight)

    def read_rows(self, page: int, count: int) -> bytes:
        return bytes(self.queue_read(page, count).result())

    def queue_read(self, page: int, count: int) -> QueuedBlob:
        rows, parts = self._blobs.tokens, [store.queue_read(page, count) for store, _ in self._parts]
        return QueuedBlob(count * rows.row_bytes, lambda: rows.join(list(map(arrived, parts))))

    def write_rows(self, page: int, offset: int, blob: KvBlob, shift: int = 0) -> None:
        for (store, _), part in zip(self._parts, self._blobs.tokens.split(blob), strict=True):
            store.write_rows(page, offset, part, shift)

    def read_state(self, state: int, position: int) -> bytes:
        asked = [other.ask("read_state", state, position) for other in self._ranks.others]
        own = self.last.read_state(state, position)
        return self._blobs.join_state([*(answer.result() for answer in asked), own], position)

    def write_state(self, state: int, position: int, blob: KvBlob) -> None:
        for (store, _), part in zip(self._parts, self._blobs.split_state(blob, position), strict=True):
            store.write_state(state, position, part)

    def close(self) -> None:
        self._ranks.close()
