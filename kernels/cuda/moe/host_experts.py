"""Runs the experts that are offloaded to the CPU. A step waits for them, so such a runner captures no graph."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from warmslot.kernels.cuda.runtime import device
from warmslot.kernels.ops import Experts, HiddenStates, Op

if TYPE_CHECKING:
    from warmslot.kernels.cpu.moe.experts import HostExperts


def _moe_ops(op_list: Sequence[Op]) -> Iterator[Experts]:
    for op in op_list:
        if isinstance(op, HiddenStates):
            yield from _moe_ops(op.ops)
        elif isinstance(op, Experts):
            yield op


class HostMoeLayers:
    """The offloaded layers. No weights are read and no CPU kernels imported until `open` finds any."""

    def __init__(self, op_list: Sequence[Op]) -> None:
        self._places = {op: index for index, op in enumerate(_moe_ops(op_list)) if op.on_host}
        self.ops = list(self._places)
        self.numerics, self.has_short_sums = "", False
        self._experts: HostExperts | None = None

    def open(self, most_rows: int, threads: int) -> None:
        if not self.ops:
            return
        from warmslot.kernels.cpu.moe.experts import HostExperts
        from warmslot.kernels.cpu.runner import CpuRunner

        self._experts, self.has_short_sums = HostExperts(self.ops, most_rows, threads), CpuRunner.has_short_sums
        mask = sum(1 << index for index in self._places.values())
        self.numerics = f"/experts-{mask:x}-on-{CpuRunner.numerics}"

    def add(self, op: Experts, x: torch.Tensor, scores: torch.Tensor, out: torch.Tensor) -> None:
        assert self._experts
        inputs = device.to_host(x[:, : op.x.width], scores[:, : op.scores.width])
        out[:, : op.out.width].add_(device.to_device(self._experts.compute(op, *inputs)))

    def close(self) -> None:
        if self._experts:
            self._experts.close()
