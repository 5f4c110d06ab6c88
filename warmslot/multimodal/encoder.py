"""Holds a vision encoder's weights, and runs it on threads of its own."""

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as TensorType
from numpy.typing import NDArray
from torch import Tensor

from warmslot.models.loaders.tensors import Tensor as FileTensor
from warmslot.models.vision import VisionModel
from warmslot.multimodal.encoder_pass import EncoderPass, Weights
from warmslot.multimodal.encoders import encoder_families

NICENESS = 5
"""A step waits for the slowest of its threads, so the encoder's threads run at a lower priority."""

_CPU_PIECE_ROWS, _GPU_PIECE_ROWS = 256, 4096
_DTYPES = {TensorType.F32: torch.float32, TensorType.F16: torch.float16, TensorType.BF16: torch.bfloat16}


class VisionEncoder:
    """Turns pixels into embeddings: in bf16 on a GPU that has it, and otherwise in f32. On a GPU it has a stream."""

    def __init__(self, model: VisionModel, on_gpu: bool, threads: int) -> None:
        self._tower, self._family = model.tower, encoder_families()[model.tower.family]
        self._device = torch.device("cuda" if on_gpu else "cpu")
        has_bf16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
        self._dtype = torch.bfloat16 if has_bf16 else torch.float32
        self._piece_rows = _GPU_PIECE_ROWS if on_gpu else _CPU_PIECE_ROWS
        set_up = partial(_set_thread_up, torch.cuda.Stream() if on_gpu else None)
        self._lead = ThreadPoolExecutor(1, "warmslot-vision", set_up)
        self._pool = ThreadPoolExecutor(1 if on_gpu else threads, "warmslot-vision", set_up)
        self._weights = self._lead.submit(self._load, model).result()

    def encode(self, views: NDArray[np.uint8], is_wanted: Callable[[], bool] = lambda: True) -> NDArray[np.float32]:
        """Returns each token's embedding, view after view. Raises CancelledError soon after `is_wanted` fails."""
        return self._lead.submit(self._encode, views, is_wanted).result()

    def close(self) -> None:
        self._lead.shutdown()
        self._pool.shutdown()

    def _load(self, model: VisionModel) -> Weights:
        """Loads the weights in their file's precision. `EncoderPass.section` widens them a block at a time."""
        weights = {name: _read(tensor).to(self._device) for name, tensor in model.tensors.items()}
        self._family.prepare(weights)
        return weights

    def _encode(self, views: NDArray[np.uint8], is_wanted: Callable[[], bool]) -> NDArray[np.float32]:
        def in_pieces(work: Callable[[int, slice], None], length: int) -> None:
            def piece(view: int, start: int) -> None:
                if not is_wanted():
                    raise CancelledError
                work(view, slice(start, start + self._piece_rows))

            starts = range(0, length, self._piece_rows)
            pieces = [self._pool.submit(piece, view, start) for view in range(len(views)) for start in starts]
            wait(pieces)
            for done in pieces:
                done.result()

        run = EncoderPass(self._tower, self._weights, self._dtype, torch.from_numpy(views).to(self._device), in_pieces)
        return self._family.encode(run).flatten(0, 1).numpy()


def _read(tensor: FileTensor) -> Tensor:
    assert isinstance(tensor.type, TensorType)  # the loader refuses quantised safetensors
    stored = tensor.read_rows(0, tensor.rows)
    if tensor.type in _DTYPES:  # copied into torch's aligned memory, since alignment can change the order of a sum
        return torch.from_numpy(stored).view(_DTYPES[tensor.type]).view(tensor.shape).clone()
    return torch.from_numpy(gguf.dequantize(stored, tensor.type)).half().view(tensor.shape)


def _set_thread_up(stream: torch.cuda.Stream | None) -> None:
    torch.set_num_threads(1)
    if stream is not None:
        torch.cuda.set_stream(stream)
    elif sys.platform == "linux":  # elsewhere, a priority is the whole process's
        with suppress(OSError):
            thread = threading.get_native_id()
            os.setpriority(os.PRIO_PROCESS, thread, max(NICENESS, os.getpriority(os.PRIO_PROCESS, thread)))
