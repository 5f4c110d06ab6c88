"""Runs the operations that pass rows between ranks, in the pauses of a CPU's step."""

from collections.abc import Callable

import torch

from warmslot.kernels import ops
from warmslot.kernels.cpu.runtime.plan import Plan
from warmslot.kernels.ranks.group import Group, add_neighbours


def exchange(op: ops.Collective, plan: Plan, group: Group) -> Callable[[int], None]:
    """Returns a function that runs the operation on a number of rows."""

    def rows(buffer: ops.Buffer) -> torch.Tensor:
        return torch.from_numpy(plan.array(buffer))

    match op:
        case ops.Send():
            return lambda count: group.send(rows(op.x)[:count])
        case ops.Receive():
            return lambda count: group.receive(rows(op.out)[:count])
        case ops.Broadcast():
            return lambda count: group.broadcast(rows(op.out)[:count])
    assert isinstance(op, ops.SumRanks | ops.GatherColumns)
    x, out = rows(op.x), rows(op.out)[:, : op.out.width]
    scratch = torch.from_numpy(plan.scratch("rows of all ranks", group.size, x.numel()))
    if isinstance(op, ops.GatherColumns):
        return lambda count: group.gather_columns(x[:count], op.x.width, scratch, out[:count])
    bias = None if op.bias is None else torch.tensor(op.bias)

    def add(count: int) -> None:
        total = add_neighbours(group.all_gather(x[:count], scratch), 1)[0, :, : op.out.width]
        (out[:count].add_ if op.residual else out[:count].copy_)(total)
        if bias is not None:
            out[:count].add_(bias)

    return add
