"""Converts between the blobs of an unsplit model and those of its tensor-parallel ranks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.interface import KvBlob
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.split import state_sections
from warmslot.loading.parallel.shards import Runs, own_channels, own_heads
from warmslot.models.spec import LinearAttentionSpec, ModelSpec


class _Rows(NamedTuple):
    """Says where each rank's bytes lie in the rows of a blob. A head that several ranks have is alike on all."""

    row_bytes: int
    by_rank: list[Runs]

    def split(self, blob: KvBlob) -> list[bytes]:
        if not len(blob):
            return [b""] * len(self.by_rank)
        rows = _as_rows(blob, self.row_bytes)
        return [np.concatenate([rows[:, run.start : run.stop] for run in runs], 1).tobytes() for runs in self.by_rank]

    def join(self, blobs: Sequence[KvBlob]) -> bytes:
        if not len(blobs[0]):
            return b""
        parts = [_as_rows(blob, sum(map(len, runs))) for blob, runs in zip(blobs, self.by_rank, strict=True)]
        rows = np.empty((len(parts[0]), self.row_bytes), np.uint8)
        for part, runs in zip(parts, self.by_rank, strict=True):
            first = 0
            for run in runs:
                rows[:, run.start : run.stop] = part[:, first : first + len(run)]
                first += len(run)
        return rows.tobytes()


def _as_rows(blob: KvBlob, row_bytes: int) -> NDArray[np.uint8]:
    return np.frombuffer(blob, np.uint8).reshape(-1, row_bytes)


def _alike_on_all(row_bytes: int, ranks: int) -> _Rows:
    """The last rank's bytes count, since only its history has the tokens."""
    return _Rows(row_bytes, [[range(row_bytes)]] * ranks)


def _token_rows(kv: KvShape, shard: KvShape, ranks: int) -> _Rows:
    by_rank, first = [Runs() for _ in range(ranks)], 0
    for layer, (own, of_shard) in enumerate(zip(kv.paged, shard.paged, strict=True)):
        for size in kv.group_of(layer).row_bytes:
            for rank, runs in enumerate(by_rank):
                heads = range(own.kv_heads) if own == of_shard else own_heads(own.kv_heads, rank, ranks)
                runs.append(range(first + heads.start * size, first + heads.stop * size))
            first += own.kv_heads * size
    return _Rows(first, by_rank)


def _recurrent_rows(spec: ModelSpec, shard: KvShape, ranks: int) -> _Rows:
    """A row is the state of one layer."""
    layer = next((each.mixer for each in spec.layers if isinstance(each.mixer, LinearAttentionSpec)), None)
    if not layer or layer.value_heads == shard.recurrent.value_heads:
        return _alike_on_all(shard.recurrent_bytes, ranks)
    channels, head_floats = layer.shape().channels, layer.key_size * layer.value_size

    def runs_of(rank: int) -> Runs:
        own, heads = own_channels(layer, rank, ranks), own_heads(layer.value_heads, rank, ranks)
        places = [(tap * channels + run.start, len(run)) for tap in range(layer.taps - 1) for run in own]
        places.append(((layer.taps - 1) * channels + heads.start * head_floats, len(heads) * head_floats))
        return [range(4 * first, 4 * (first + count)) for first, count in places]

    return _Rows(4 * layer.shape().layer_floats, list(map(runs_of, range(ranks))))


class ShardBlobs:
    def __init__(self, spec: ModelSpec, whole: KvShape, shards: Sequence[KvShape]) -> None:
        self._whole, self._shards, ranks = whole, shards, len(shards)
        self.tokens = _token_rows(whole, shard := shards[0], ranks)
        self._sections = (
            _recurrent_rows(spec, shard, ranks),
            _alike_on_all(whole.history.blob_bytes, ranks),
            _token_rows(whole.window_ring.pages, shard.window_ring.pages, ranks),
            _token_rows(whole.tail_ring.pages, shard.tail_ring.pages, ranks),
        )

    def split_state(self, blob: KvBlob, position: int) -> list[bytes]:
        sections = map(_Rows.split, self._sections, state_sections(self._whole, blob, position))
        return [b"".join(own) for own in zip(*sections, strict=True)]

    def join_state(self, blobs: Sequence[KvBlob], position: int) -> bytes:
        by_rank = (state_sections(kv, blob, position) for kv, blob in zip(self._shards, blobs, strict=True))
        return b"".join(map(_Rows.join, self._sections, zip(*by_rank, strict=True)))
