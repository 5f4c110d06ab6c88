"""Turns operations into phases of kernels, bound to their memory."""

from collections.abc import Iterator, Sequence
from functools import singledispatchmethod
from itertools import groupby

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from warmslot.kernels import ops
from warmslot.kernels.cpu import attention, rows
from warmslot.kernels.cpu.isa import HAS_SHORT_SUMS
from warmslot.kernels.cpu.matmul import embed_kernel, matmul_kernel
from warmslot.kernels.cpu.memory import reserve_bytes, reserve_floats
from warmslot.kernels.cpu.panels import PANEL_ROWS, Panels, pack, packed_bytes
from warmslot.kernels.cpu.pool import Pool
from warmslot.kernels.cpu.quantise import input_block_bytes, quantise
from warmslot.kernels.cpu.sampling import Sampler
from warmslot.kernels.cpu.stage import Argument, Stage
from warmslot.kernels.cpu.step_inputs import (
    ANY_SAMPLED,
    ANY_STATES,
    ANY_TOKENS,
    PIECES,
    SAMPLED,
    STATES,
    TOKENS,
    StepInputs,
)
from warmslot.kernels.cpu.workers import Phase
from warmslot.kernels.interface import Capacity, KvShape
from warmslot.kernels.weights import BLOCK, QUANTISED, Weight

Stack = tuple[Weight, ...]
TASK_BYTES = 1 << 19
"""Of weights. Each task starts a new stream from memory, so smaller ones cost more than they even out."""

ATTENTION_TASKS_PER_THREAD = 16


def _stacks(op: ops.Op) -> Iterator[Stack]:
    """Neighbouring weights of one type are multiplied as one."""
    if isinstance(op, ops.Embed) and op.table:
        yield (op.table,)
    elif isinstance(op, ops.Matmul):
        yield from (tuple(stack) for _, stack in groupby(op.weights, lambda weight: weight.type))
    elif isinstance(op, ops.HiddenStates):
        yield from (stack for part in op.ops for stack in _stacks(part))


def pack_weights(program: Sequence[ops.Op], show_progress: bool) -> dict[Stack, Panels]:
    """Into one allocation, so that all of it can lie in huge pages."""
    sizes = {stack: packed_bytes(stack) for op in program for stack in _stacks(op)}
    room, packed = reserve_bytes(sum(sizes.values())), {}
    with tqdm(desc="Loading weights", total=len(room), unit="B", unit_scale=True, disable=not show_progress) as bar:
        for stack, size in sizes.items():
            packed[stack], room = pack(stack, room[:size]), room[size:]
            bar.update(size)
    return packed


def _scalar(value: float) -> NDArray[np.float32]:
    return np.array([value], np.float32)


class Lowering:
    """Collects `phases`, one operation at a time."""

    def __init__(self, packed: dict[Stack, Panels], kv: KvShape, capacity: Capacity, threads: int) -> None:
        self._packed, self._kv, self._capacity, self._threads = packed, kv, capacity, threads
        self._frequencies: dict[ops.Buffer, ops.Vector] = {}
        self._buffers: dict[ops.Buffer, NDArray[np.float32]] = {}
        self._scratch: dict[tuple[str, int, int], NDArray[np.float32]] = {}
        self.pool = Pool(kv, capacity.pages)
        self.inputs = StepInputs(capacity)
        self.phases: list[Phase] = []
        self.sampler: Sampler | None = None
        self.states: ops.Buffer | None = None

    def array(self, buffer: ops.Buffer) -> NDArray[np.float32]:
        """Rows have room for a whole panel past their end, which also keeps their stride off powers of two."""
        if buffer not in self._buffers:
            count = self._capacity.sequences if buffer.sampled_only else self._capacity.batch_tokens
            self._buffers[buffer] = reserve_floats(count, (-(-buffer.width // PANEL_ROWS) + 1) * PANEL_ROWS)
        return self._buffers[buffer]

    def _stride(self, buffer: ops.Buffer) -> int:
        return self.array(buffer).shape[1]

    def _counters(self, buffer: ops.Buffer) -> tuple[int, int]:
        """Of its rows, and of whether it has any."""
        if self.states:
            return STATES, ANY_STATES
        return (SAMPLED, ANY_SAMPLED) if buffer.sampled_only else (TOKENS, ANY_TOKENS)

    def _shared_scratch(self, purpose: str, count: int, floats: int) -> NDArray[np.float32]:
        if (purpose, count, floats) not in self._scratch:
            self._scratch[purpose, count, floats] = reserve_floats(count, floats)
        return self._scratch[purpose, count, floats]

    def _by_rows(self, buffer: ops.Buffer, stage: Stage) -> None:
        """Consecutive stages on the same rows need no barrier between them."""
        counter, _ = self._counters(buffer)
        if not self.phases or self.phases[-1].counter != counter:
            self.phases.append(Phase(counter, 1, self._threads))
        self.phases[-1].stages.append(stage)

    @singledispatchmethod
    def add(self, op: ops.Op) -> None:
        raise TypeError(f"no CPU kernel for {type(op).__name__}")

    @add.register
    def _embed(self, op: ops.Embed) -> None:
        assert op.table
        stage = embed_kernel(op.table.type).stage(
            table=self._packed[op.table,].data,
            blocks=op.table.columns // BLOCK,
            tokens=self.inputs.tokens,
            out=self.array(op.out),
            out_stride=self._stride(op.out),
        )
        self._by_rows(op.out, stage)

    @add.register
    def _rms_norm(self, op: ops.RmsNorm) -> None:
        stage = rows.rms_norm.stage(
            x=self.array(op.x),
            weight=op.weight,
            width=op.x.width,
            stride=self._stride(op.x),
            eps=_scalar(op.eps),
            out=self.array(op.out),
        )
        self._by_rows(op.x, stage)

    @add.register
    def _matmul(self, op: ops.Matmul) -> None:
        out, column = self.array(op.out), 0
        counter, any_rows = self._counters(op.x)
        for stack in _stacks(op):
            panels = self._packed[stack]
            x = self._quantised(op.x, panels) if panels.type in QUANTISED else self.array(op.x)
            stage = matmul_kernel(panels.type).stage(
                weights=panels.data,
                columns=panels.columns,
                x=x,
                x_stride=x.strides[0],
                row_count=self.inputs.counts[counter:],
                out=out[0, column:],
                out_stride=out.shape[1],
                residual=op.residual,
            )
            tasks = self._threads * max(1, panels.data.nbytes // TASK_BYTES // self._threads)
            self.phases.append(Phase(any_rows, len(panels.data), tasks, [stage]))
            column += sum(weight.rows for weight in stack)
        if op.bias is not None:
            self._by_rows(op.out, rows.add_bias.stage(x=out, bias=op.bias, width=op.out.width, stride=out.shape[1]))

    def _quantised(self, x: ops.Buffer, panels: Panels) -> NDArray[np.float32]:
        """Its first axis is the one that the matmul strides over: blocks where sums are short, and rows otherwise."""
        count, blocks, floats = len(self.array(x)), x.width // BLOCK, input_block_bytes(panels.type) // 4
        if HAS_SHORT_SUMS:  # an odd count keeps a row's blocks out of each other's sets in the cache
            out = self._shared_scratch("quantised", blocks, (count | 1) * floats)
            steps = {"row_step": 4 * floats, "block_step": out.strides[0]}
        else:
            out = self._shared_scratch("quantised", count, blocks * floats)
            steps = {"row_step": out.strides[0], "block_step": 4 * floats}
        stage = quantise.stage(
            x=self.array(x), x_stride=self._stride(x), blocks=blocks, is_q8=panels.type == "q8_0", out=out, **steps
        )
        self._by_rows(x, stage)
        return out

    @add.register
    def _gate(self, op: ops.Gate) -> None:
        stage = rows.gate.stage(
            x=self.array(op.x),
            x_stride=self._stride(op.x),
            width=op.out.width,
            out=self.array(op.out),
            stride=self._stride(op.out),
        )
        self._by_rows(op.x, stage)

    @add.register
    def _rope_angles(self, op: ops.RopeAngles) -> None:
        self._frequencies[op.out] = op.frequencies
        stage = rows.rope_angles.stage(
            positions=self.inputs.positions,
            frequencies=op.frequencies,
            pairs=len(op.frequencies),
            gain=_scalar(op.gain),
            out=self.array(op.out),
            stride=self._stride(op.out),
        )
        self._by_rows(op.out, stage)

    @add.register
    def _rope_store(self, op: ops.RopeStore) -> None:
        self.pool.frequencies[op.layer] = self._frequencies.get(op.angles, 0)
        stage = rows.rope_store.stage(
            qkv=self.array(op.qkv),
            qkv_stride=self._stride(op.qkv),
            angles=self.array(op.angles),
            angles_stride=self._stride(op.angles),
            heads=op.heads,
            kv_heads=self._kv.kv_heads,
            head_size=self._kv.head_size,
            query_norm=op.query_norm,
            key_norm=op.key_norm,
            eps=_scalar(op.eps),
            positions=self.inputs.positions,
            row_pages=self.inputs.row_pages,
            layer_kv=self.pool.pages[0, op.layer],
            page_stride=self.pool.pages[0].size,
        )
        self._by_rows(op.qkv, stage)

    @add.register
    def _attention(self, op: ops.Attention) -> None:
        group, head_size, inputs = op.heads // self._kv.kv_heads, self._kv.head_size, self.inputs
        scratch = self._shared_scratch("attention", self._threads, attention.scratch_floats(group, head_size))
        common: dict[str, Argument] = {
            "positions": inputs.positions,
            "heads": op.heads,
            "head_size": head_size,
            "window": op.window,
            "scratch": scratch,
            "scratch_stride": scratch.shape[1],
            "kept_shares": self._shared_scratch(
                "shares", inputs.max_shares, op.heads * attention.share_floats(head_size)
            ),
            "out": self.array(op.out),
            "out_stride": self._stride(op.out),
        }
        stage = attention.attend.stage(
            pieces=inputs.pieces,
            piece_count=inputs.counts[PIECES:],
            page_table=inputs.page_table,
            qkv=self.array(op.qkv),
            qkv_stride=self._stride(op.qkv),
            layer_kv=self.pool.pages[0, op.layer],
            page_stride=self.pool.pages[0].size,
            group=group,
            **common,
        )
        self.phases.append(Phase(PIECES, self._kv.kv_heads, self._threads * ATTENTION_TASKS_PER_THREAD, [stage]))
        self._by_rows(op.out, attention.fold_kept_shares.stage(first_shares=inputs.first_shares, **common))

    @add.register
    def _select_sampled(self, op: ops.SelectSampled) -> None:
        stage = rows.select_rows.stage(
            x=self.array(op.x), sources=self.inputs.sampled_rows, stride=self._stride(op.x), out=self.array(op.out)
        )
        self._by_rows(op.out, stage)

    @add.register
    def _sample(self, op: ops.Sample) -> None:
        self.sampler = Sampler(self.array(op.logits), op.logits.width, self._threads)
        self._by_rows(op.logits, self.sampler.stage)

    @add.register
    def _hidden_states(self, op: ops.HiddenStates) -> None:
        self.states = op.out
        for part in op.ops:
            self.add(part)
