"""Holds a runner's activations, weights and scratch on the device. Nothing is allocated after the runner is built."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from warmslot.kernels.cuda.matmul.activations import F32
from warmslot.kernels.cuda.matmul.packing import Packed, Stack, pack, packed_codebook, packed_shape, packed_type, stacks
from warmslot.kernels.cuda.runtime.device import Allocate
from warmslot.kernels.interface import EngineLimits
from warmslot.kernels.layouts import BLOCK, WeightType
from warmslot.kernels.ops import Buffer, ClusteredLogits, Embed, Experts, HiddenStates, Matmul, MatmulByHead, Op, Vector
from warmslot.kernels.progress import Progress
from warmslot.kernels.weights import Weight


def _padded(width: int) -> int:
    return -(-width // BLOCK) * BLOCK


def stride_of(buffer: Buffer) -> int:
    return _padded(buffer.width)


def stacks_of(op_list: Sequence[Op]) -> Iterator[Stack]:
    """Yields the stacks of weights that these operations keep on the device."""
    for op in op_list:
        match op:
            case Embed(table=table) if table:
                yield (table,)
            case Matmul():
                yield from stacks(op.weights)
            case Experts(on_host=False):
                yield from [*stacks(op.ups), (op.down,)]
            case ClusteredLogits() | MatmulByHead():
                yield (op.weight,)
            case HiddenStates():
                yield from stacks_of(op.ops)


class Storage:
    def __init__(self, limits: EngineLimits, allocate: Allocate, borrowed: Mapping[Stack, Packed]) -> None:
        """`borrowed` has the weights of another runner, which this one uses in place of its own copies."""
        self._limits, self._allocate, self.weights = limits, allocate, dict(borrowed)
        self._rows: dict[tuple[Buffer, int], torch.Tensor] = {}
        self._own_stacks: list[Stack] = []
        self._vectors: list[tuple[Vector | NDArray[np.int32], torch.Tensor]] = []
        self._tables: list[tuple[Callable[[], NDArray[np.int32]], torch.Tensor]] = []
        self._codebooks: dict[WeightType, torch.Tensor] = {}
        self._scratch_words: dict[str, int] = {}
        self.scratch: dict[str, torch.Tensor] = {}

    def most_rows(self, buffer: Buffer) -> int:
        return self._limits.draws if buffer.sampled_only else self._limits.batch_tokens

    def rows(self, buffer: Buffer, form: int = F32) -> torch.Tensor:
        if (buffer, form) not in self._rows:
            dtype = torch.float32 if form == F32 else torch.int16
            self._rows[buffer, form] = self._allocate(self.most_rows(buffer), stride_of(buffer), dtype=dtype)
        return self._rows[buffer, form]

    def packed(self, stack: Stack, experts: int = 1) -> Packed:
        """Returns the stack's memory on the device. Tied weights are held once."""
        if stack not in self.weights:
            data, rows = self._allocate(*packed_shape(stack), dtype=torch.uint8), sum(weight.rows for weight in stack)
            factors = self._allocate(rows, dtype=torch.float32) if any(weight.has_factors for weight in stack) else None
            order = self._allocate(experts, stack[0].columns, dtype=torch.int32) if stack[0].read_order else None
            self.weights[stack] = Packed(packed_type(stack[0]), rows, data, factors, order, self._codebook(stack[0]))
            self._own_stacks.append(stack)
        return self.weights[stack]

    def _codebook(self, weight: Weight) -> torch.Tensor | None:
        """Returns the codebook's memory, which all weights of the type share."""
        if weight.codebook is not None and weight.type not in self._codebooks:
            self._codebooks[weight.type] = tensor = self._allocate(len(weight.codebook), dtype=torch.int32)
            self._vectors.append((packed_codebook(weight.codebook), tensor))
        return self._codebooks.get(weight.type)

    def vector(self, values: Vector | NDArray[np.int32]) -> torch.Tensor:
        dtype = torch.int32 if values.dtype == np.int32 else torch.float32
        self._vectors.append((values, tensor := self._allocate(_padded(len(values)), dtype=dtype)))
        return tensor

    def table(self, words: int, read: Callable[[], NDArray[np.int32]]) -> torch.Tensor:
        """Returns memory that is filled when the weights are, so that sizing a runner reads nothing."""
        self._tables.append((read, tensor := self._allocate(words, dtype=torch.int32)))
        return tensor

    def reserve(self, name: str, words: int) -> None:
        """Reserves scratch. All users of a name share its memory, so its contents last only until the next user."""
        self._scratch_words[name] = max(words, self._scratch_words.get(name, 0))

    def allocate_scratch(self) -> None:
        self.scratch = {name: self._allocate(words, dtype=torch.float32) for name, words in self._scratch_words.items()}

    def upload(self, show_progress: bool) -> None:
        for values, tensor in self._vectors:
            tensor[: len(values)] = torch.tensor(values)
        for read, tensor in self._tables:
            tensor[:] = torch.tensor(read())
        total = sum(self.weights[stack].data.nbytes for stack in self._own_stacks)
        with Progress(
            None, "Loading weights", total, disable=not show_progress, delay=1, unit="B", unit_scale=True
        ) as bar:
            for stack in self._own_stacks:
                for count in pack(stack, self.weights[stack]):
                    bar.update(count)
