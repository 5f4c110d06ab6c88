"""Joins a table of embeddings that a checkpoint stores in many tensors, called NAME.shard_N.weight."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from gguf import GGMLQuantizationType as TensorType
from numpy.typing import NDArray
from xxhash import xxh3_128

from warmslot.errors import StartupError
from warmslot.models.loaders.hf.quantised.matrix import as_floats
from warmslot.models.loaders.hf.safetensors_files import FLOAT_DTYPES
from warmslot.models.loaders.row_files import PickRows, RowFile
from warmslot.models.loaders.tensors import StoredTensor, Tensor

_SHARD = re.compile(r"(.+)\.shard_(\d{1,9})\.weight")


@dataclass(frozen=True, eq=False)
class Sharded(Tensor):
    """Gives its rows as float32. The shards may be in FP8, with one scale for all."""

    shards: tuple[StoredTensor, ...]
    scale: float

    @cached_property
    def _firsts(self) -> NDArray[np.int64]:
        return np.cumsum([0, *(shard.rows for shard in self.shards)])

    def read_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        return self.row_picker({})(np.arange(start, stop))

    def row_picker(self, files: dict[str, RowFile]) -> PickRows:
        return partial(self._pick, [shard.row_picker(files) for shard in self.shards])

    def _pick(self, of_shards: list[PickRows], rows: NDArray[np.int64]) -> NDArray[np.uint8]:
        numbers, first = self._firsts.searchsorted(rows, "right") - 1, self.shards[0]
        stored = np.empty((len(rows), first.nbytes // first.rows), np.uint8)
        for number in np.unique(numbers).tolist():
            stored[numbers == number] = of_shards[number](rows[numbers == number] - self._firsts[number])
        return (as_floats(stored, first.dtype) * np.float32(self.scale)).view(np.uint8)

    def hashed(self) -> xxh3_128:
        return xxh3_128(repr([self.scale, *(shard.hashed().digest() for shard in self.shards)]).encode())


def split_off_tables(stored: Collection[StoredTensor]) -> tuple[list[Tensor], list[StoredTensor]]:
    """Returns the joined tables, and the other tensors."""
    numbered: dict[str, dict[int, StoredTensor]] = defaultdict(dict)
    others = []
    for tensor in stored:
        if match := _SHARD.fullmatch(tensor.name):
            numbered[match[1]][int(match[2])] = tensor
        else:
            others.append(tensor)
    scales = {name: each for each in others if (name := each.name.removesuffix(".weight_scale")) in numbered}
    tables = [_joined(name, shards, scales.get(name)) for name, shards in numbered.items()]
    return tables, [each for each in others if each not in scales.values()]


def _joined(name: str, numbered: dict[int, StoredTensor], scale: StoredTensor | None) -> Tensor:
    if missing := set(range(len(numbered))) - numbered.keys():
        raise StartupError(f"shard {min(missing)} of {name} is missing")
    first, *_ = shards = tuple(numbered[number] for number in range(len(numbered)))
    for shard in shards:
        if len(shard.shape) != 2 or not shard.nbytes or (shard.dtype, shard.shape[1]) != (first.dtype, first.shape[1]):
            raise StartupError(f"tensor {shard.name} is not a matrix of the other shards' type and width")
    if first.dtype not in FLOAT_DTYPES and not (first.dtype == "F8_E4M3" and scale):
        raise StartupError(f"tensor {first.name} must hold floats, or FP8 with one weight_scale for all shards")
    if scale and np.prod(scale.shape) != 1:
        raise StartupError(f"tensor {scale.name} must hold one number")
    factor = replace(scale, shape=(1,)).read_vector().item() if scale else 1.0
    return Sharded(
        f"{name}.weight", TensorType.F32, (sum(shard.rows for shard in shards), first.shape[1]), shards, factor
    )
