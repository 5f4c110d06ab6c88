"""The vision encoders of SmolVLM and Qwen3.5, in plain torch.

The work is cut into pieces of a fixed size, and on a CPU each piece runs on a single thread. So the embeddings have the
same bits for any number of threads, little memory is needed beside the image's own activations, and the work can be
cancelled between pieces.
"""

import math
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
from torch.nn import functional

from warmslot.models.loaders.tensors import StoredTensor
from warmslot.models.vision import VisionModel
from warmslot.multimodal.loader import QWEN

NICENESS = 5
"""A step waits for the slowest of its threads, so the encoder's threads run at a lower priority."""

_CPU_PIECE_ROWS, _GPU_PIECE_ROWS = 256, 4096
_ROPE_BASE = 10000.0
_DTYPES = {TensorType.F32: torch.float32, TensorType.F16: torch.float16, TensorType.BF16: torch.bfloat16}

Weights = dict[str, Tensor]


class VisionEncoder:
    """Turns pixels into embeddings: in f32 on a CPU, and in bf16 on a GPU, where it has its own stream."""

    def __init__(self, model: VisionModel, on_gpu: bool, threads: int) -> None:
        self._tower = model.tower
        self._device = torch.device("cuda" if on_gpu else "cpu")
        self._dtype = torch.bfloat16 if on_gpu else torch.float32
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
        """Loads the weights in their file's precision. `_section` widens them a block at a time."""
        weights = {name: _read(tensor).to(self._device) for name, tensor in model.tensors.items()}
        frames = weights["v.patch_embd.weight"].float() + weights.pop("v.patch_embd.weight.1", torch.tensor(0)).float()
        weights["v.patch_embd.weight"] = (frames.sum(2) if frames.ndim == 5 else frames).flatten(1)  # 2 equal frames
        for name in [name for name in weights if ".attn_q." in name]:
            parts = [weights.pop(name.replace("attn_q", f"attn_{part}")) for part in "qkv"]
            weights[name.replace("attn_q", "attn_qkv")] = torch.cat(parts)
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

        tower, patch = self._tower, self._tower.patch
        lines, columns = views.shape[1] // patch, views.shape[2] // patch
        pixels = torch.from_numpy(views).to(self._device)[:, : lines * patch, : columns * patch]
        patches = pixels.unflatten(2, (columns, patch)).unflatten(1, (lines, patch)).permute(0, 1, 3, 5, 2, 4)
        x = self._in_squares(self._positions(lines, columns)).repeat(len(views), 1, 1)
        length = x.shape[1]
        in_pieces(partial(self._embed, self._in_squares(patches), x), length)

        angles = self._angles(lines, columns) if tower.family == QWEN else None
        qkv = x.new_empty(len(views), 3, tower.heads, length, tower.width // tower.heads, dtype=self._dtype)
        for layer in range(tower.layers):
            block = self._section(f"v.blk.{layer}.")
            in_pieces(partial(self._project, block, angles, x, qkv), length)
            in_pieces(partial(self._attend, block, qkv, x), length)
        del qkv

        squares, projector = x.unflatten(1, (-1, tower.merge**2)), self._section("mm.")
        width = len(projector["2.weight" if tower.family == QWEN else "model.fc.weight"])
        out = torch.empty(*squares.shape[:2], width)
        in_pieces(partial(self._merge, projector, squares, out), squares.shape[1])
        return out.flatten(0, 1).numpy()

    def _in_squares(self, grid: Tensor) -> Tensor:
        """Reorders (view, line, column, ...) as (view, patch, ...), with each token's patches together."""
        merge = self._tower.merge
        return grid.unflatten(2, (-1, merge)).unflatten(1, (-1, merge)).transpose(2, 3).flatten(1, 4)

    def _positions(self, lines: int, columns: int) -> Tensor:
        table = self._weights["v.position_embd.weight"].float()
        grid = table.T.unflatten(1, (math.isqrt(len(table)), -1))[None]
        return functional.interpolate(grid, (lines, columns), mode="bilinear", align_corners=True).permute(0, 2, 3, 1)

    def _angles(self, lines: int, columns: int) -> Tensor:
        """Returns the angles of 2D RoPE: half of a head's pairs rotate with the line, and half with the column."""
        pairs = self._tower.width // self._tower.heads // 4
        positions = torch.cartesian_prod(torch.arange(lines), torch.arange(columns)).view(1, lines, columns, 2)
        frequencies = 1 / _ROPE_BASE ** (torch.arange(pairs) / pairs)
        return (self._in_squares(positions)[0, :, :, None] * frequencies).flatten(1).to(self._device)

    def _section(self, prefix: str) -> Weights:
        return {n.removeprefix(prefix): w.to(self._dtype) for n, w in self._weights.items() if n.startswith(prefix)}

    def _embed(self, patches: Tensor, x: Tensor, view: int, rows: slice) -> None:
        mean, deviation = (x.new_tensor(values)[:, None, None] for values in (self._tower.mean, self._tower.deviation))
        normal = ((patches[view, rows] / 255 - mean) / deviation).flatten(1)
        weight, bias = (self._weights[f"v.patch_embd.{part}"].float() for part in ("weight", "bias"))
        x[view, rows] += functional.linear(normal, weight, bias)

    def _project(self, block: Weights, angles: Tensor | None, x: Tensor, qkv: Tensor, view: int, rows: slice) -> None:
        heads = _linear(block, "attn_qkv", self._norm(block, "ln1", x[view, rows]))
        heads = heads.unflatten(1, (3, self._tower.heads, -1)).permute(1, 2, 0, 3)
        if angles is not None:
            (a, b), cos, sin = heads[:2].float().chunk(2, -1), angles[rows].cos(), angles[rows].sin()
            heads[:2] = torch.cat([a * cos - b * sin, b * cos + a * sin], -1)
        qkv[view, :, :, rows] = heads

    def _attend(self, block: Weights, qkv: Tensor, x: Tensor, view: int, rows: slice) -> None:
        (queries, keys, values), own = qkv[view, :, None], x[view, rows]
        mixed = functional.scaled_dot_product_attention(queries[:, :, rows], keys, values)
        own += _linear(block, "attn_out", mixed[0].transpose(0, 1).flatten(1))
        opened = functional.gelu(_linear(block, "ffn_up", self._norm(block, "ln2", own)), approximate="tanh")
        own += _linear(block, "ffn_down", opened)

    def _merge(self, projector: Weights, squares: Tensor, out: Tensor, view: int, rows: slice) -> None:
        merged = self._norm(self._weights, "v.post_ln", squares[view, rows]).flatten(1)
        if self._tower.family == QWEN:
            out[view, rows] = _linear(projector, "2", functional.gelu(_linear(projector, "0", merged)))
        else:
            out[view, rows] = _linear(projector, "model.fc", merged)

    def _norm(self, weights: Weights, name: str, x: Tensor) -> Tensor:
        weight, bias = weights[f"{name}.weight"].float(), weights[f"{name}.bias"].float()
        return functional.layer_norm(x, weight.shape, weight, bias, self._tower.eps).to(self._dtype)


def _linear(weights: Weights, name: str, x: Tensor) -> Tensor:
    return functional.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))


def _read(tensor: StoredTensor) -> Tensor:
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
