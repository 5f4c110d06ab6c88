"""Carries rows between the ranks of one machine through torch.distributed: NCCL between GPUs, and otherwise gloo."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed

from warmslot.kernels.errors import RANK_DIED, DeviceLostError

_DISTRIBUTED: Any = torch.distributed  # its stubs lack much of what the process groups have

NCCL_DEFAULTS = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_RUNTIME_CONNECT": "0",  # or a collective might have to connect while a graph is being captured
    "NCCL_GRAPH_REGISTER": "0",  # so that one rank may capture a step again while another replays it
    "TORCH_NCCL_ENABLE_MONITORING": "0",  # these two would read the store, whose file is gone once all have joined
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
}


@contextmanager
def _as_device_lost() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise DeviceLostError(f"{RANK_DIED}, or cannot be reached ({cause})") from error


class Group:
    """All ranks must make the same calls in the same order, with contiguous tensors of the same size.

    On a GPU a call is only queued on the current stream, so a CUDA graph can hold it. Otherwise it blocks.
    """

    def __init__(self, folder: str, rank: int, size: int) -> None:
        """The ranks find each other through a file in the folder."""
        self._folder, self.rank, self.size = folder, rank, size
        self._backend: Any = None
        self._is_aborted = False

    @_as_device_lost()
    def join(self, uses_nccl: bool, is_pipeline: bool = False) -> None:
        """Waits for the other ranks and opens the connections. Once the last rank has, nobody needs the folder.

        A pipeline only sends and receives, and other groups never do. NCCL takes memory for each kind that it opens.
        """
        store, place = _DISTRIBUTED.FileStore(f"{self._folder}/ranks", self.size), (self.rank, self.size)
        if uses_nccl:
            os.environ.update(NCCL_DEFAULTS | dict(os.environ))
            self._backend = _DISTRIBUTED.ProcessGroupNCCL(store, *place, _DISTRIBUTED.ProcessGroupNCCL.Options())
        else:
            options = _DISTRIBUTED.ProcessGroupGloo._Options()
            options._devices = [_DISTRIBUTED.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
            self._backend = _DISTRIBUTED.ProcessGroupGloo(store, *place, options)
        rows = torch.zeros(1 + self.size, 1, device="cuda" if uses_nccl else "cpu")
        if is_pipeline:
            if self.rank:
                self.receive(rows[:1])
            if self.rank + 1 < self.size:
                self.send(rows[:1])
        else:
            self.broadcast(rows[:1])
            self.all_gather(rows[:1], rows[1:])
        rows.cpu()  # which waits for a GPU

    @_as_device_lost()
    def send(self, rows: torch.Tensor) -> None:
        """Sends to the next rank, and ends only once that has asked for the rows."""
        self._backend.send([rows], self.rank + 1, 0).wait()

    @_as_device_lost()
    def receive(self, rows: torch.Tensor) -> None:
        self._backend.recv([rows], self.rank - 1, 0).wait()

    @_as_device_lost()
    def broadcast(self, rows: torch.Tensor) -> None:
        """Copies the last rank's rows over those of the others."""
        options = _DISTRIBUTED.BroadcastOptions()
        options.rootRank, options.asyncOp = self.size - 1, False
        _finish(self._backend.broadcast([rows], options))

    @_as_device_lost()
    def all_gather(self, rows: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        """Fills the start of `out` with every rank's rows, and returns that part as (rank, row, column)."""
        options, gathered = _DISTRIBUTED.distributed_c10d.AllgatherOptions(), out.view(-1)[: self.size * rows.numel()]
        options.asyncOp = False
        _finish(self._backend._allgather_base(gathered, rows.view(-1), options))
        return gathered.view(self.size, *rows.shape)

    def gather_columns(self, rows: torch.Tensor, width: int, scratch: torch.Tensor, out: torch.Tensor) -> None:
        """Fills `out` with the first `width` columns of each rank's rows. The last rank may have fewer to give."""
        parts, whole = self.all_gather(rows, scratch), out.shape[1] // width
        out[:, : whole * width].unflatten(1, (whole, width)).copy_(parts[:whole, :, :width].transpose(0, 1))
        if whole < self.size:
            out[:, whole * width :].copy_(parts[whole, :, : out.shape[1] % width])

    def abort(self) -> None:
        """Ends the calls that wait on a GPU for a rank that has died. Any thread may call it."""
        was_aborted, self._is_aborted = self._is_aborted, True
        if self._backend and not was_aborted:
            self._backend.abort()


def _finish(work: Any) -> None:
    """NCCL returns no work for a call that it has queued on the current stream."""
    if work is not None:
        work.wait()


def add_neighbours(parts: torch.Tensor, left: int) -> torch.Tensor:
    """Adds the parts as the lowest levels of a balanced tree, in place, until at most `left` remain."""
    while len(parts) > left:
        parts = parts[::2].add_(parts[1::2])
    return parts
