"""The arithmetic that vision encoders are made of, in plain torch.

The work is cut into pieces of a fixed size, and on a CPU each piece runs on a single thread. So the embeddings have the
same bits for any number of threads, little memory is needed beside the image's own activations, and the work can be
cancelled between pieces.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from warmslot.models.vision import VisionTower

Weights = dict[str, Tensor]
InPieces = Callable[[Callable[[int, slice], None], int], None]
"""Calls a function with each view and each piece of so many rows, on several threads."""


class EncoderPass:
    """One image on its way through an encoder. The residual stream, `x`, is (view, patch, width) in f32."""

    def __init__(
        self, tower: VisionTower, weights: Weights, dtype: torch.dtype, views: Tensor, in_pieces: InPieces
    ) -> None:
        self.tower, self.weights, self.dtype, self._in_pieces = tower, weights, dtype, in_pieces
        patch = tower.patch
        self.lines, self.columns = lines, columns = views.shape[1] // patch, views.shape[2] // patch
        pixels = views[:, : lines * patch, : columns * patch]
        patches = pixels.unflatten(2, (columns, patch)).unflatten(1, (lines, patch)).permute(0, 1, 3, 5, 2, 4)
        self._patches = self._in_squares(patches)

    def section(self, prefix: str) -> Weights:
        """Returns the weights whose names start so, widened for use, under the rest of their names."""
        return {n.removeprefix(prefix): w.to(self.dtype) for n, w in self.weights.items() if n.startswith(prefix)}

    def scaled_positions(self) -> Tensor:
        """Returns the square table of positions, scaled to the image, as (line, column, width)."""
        table = self.weights["v.position_embd.weight"].float()
        grid = table.T.unflatten(1, (math.isqrt(len(table)), -1))[None]
        scaled = functional.interpolate(grid, (self.lines, self.columns), mode="bilinear", align_corners=True)
        return scaled[0].permute(1, 2, 0)

    def embedded(self, positions: Tensor, embed: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Returns `positions` plus the projection of each patch's normalised pixels, or plus `embed` of them."""
        x = self._in_squares(positions[None]).repeat(len(self._patches), 1, 1)
        mean, deviation = (x.new_tensor(values)[:, None, None] for values in (self.tower.mean, self.tower.deviation))
        weights = {name: weight.float() for name, weight in self.weights.items() if name.startswith("v.patch_embd.")}

        def work(view: int, rows: slice) -> None:
            normal = ((self._patches[view, rows] / 255 - mean) / deviation).flatten(1)
            x[view, rows] += embed(normal) if embed else self.linear(weights, "v.patch_embd", normal)

        self._in_pieces(work, x.shape[1])
        return x

    def angles(self, base: float) -> Tensor:
        """Returns the angles of 2D RoPE, as (patch, axis, pair). The line's axis comes before the column's."""
        pairs = self.tower.width // self.tower.heads // 4
        positions = torch.cartesian_prod(torch.arange(self.lines), torch.arange(self.columns))
        positions = self._in_squares(positions.view(1, self.lines, self.columns, 2))[0]
        return (positions[:, :, None] * (1 / base ** (torch.arange(pairs) / pairs))).to(self._patches.device)

    def block(self, layer: int, x: Tensor, angles: Tensor | None = None) -> None:
        """Adds one of SigLIP's blocks to the stream. `angles` turn the queries and keys, and are (patch, pair)."""
        block = self.section(f"v.blk.{layer}.")
        for part in ("weight", "bias") if "attn_q.weight" in block else ():
            block[f"attn_qkv.{part}"] = torch.cat([block.pop(f"attn_{each}.{part}") for each in "qkv"])

        def project(own: Tensor, rows: slice, heads: Tensor) -> None:
            qkv = self.linear(block, "attn_qkv", self.layer_norm(block, "ln1", own))
            heads[:] = qkv.unflatten(1, (3, self.tower.heads, -1)).permute(1, 2, 0, 3)
            if angles is not None:
                heads[:2] = self.turned(heads[:2], angles[rows])

        def finish(own: Tensor, mixed: Tensor) -> None:
            own += self.linear(block, "attn_out", mixed)
            opened = self.gelu(self.linear(block, "ffn_up", self.layer_norm(block, "ln2", own)))
            own += self.linear(block, "ffn_down", opened)

        self.attend(x, project, finish)

    def attend(
        self,
        x: Tensor,
        project: Callable[[Tensor, slice, Tensor], None],
        finish: Callable[[Tensor, Tensor], None],
        scale: float | None = None,
    ) -> None:
        """Lets each patch attend to all of its view.

        `project` gets some rows of the stream, their indexes, and the (3, head, row, size) to write their queries, keys
        and values to. `finish` gets some rows of the stream to add to, and their mixed values.
        """
        views, length, width = x.shape
        qkv = x.new_empty(views, 3, self.tower.heads, length, width // self.tower.heads, dtype=self.dtype)

        def mix(view: int, rows: slice) -> None:
            queries, keys, values = qkv[view, :, None]
            mixed = functional.scaled_dot_product_attention(queries[:, :, rows], keys, values, scale=scale)
            finish(x[view, rows], mixed[0].transpose(0, 1).flatten(1))

        self._in_pieces(lambda view, rows: project(x[view, rows], rows, qkv[view, :, :, rows]), length)
        self._in_pieces(mix, length)

    def for_each_token(self, x: Tensor, project: Callable[[Tensor], Tensor], width: int) -> Tensor:
        """Returns (view, token, width) in the host's memory. `project` gets the stream as (token, patch, width)."""
        squares = x.unflatten(1, (-1, self.tower.merge**2))
        out = torch.empty(*squares.shape[:2], width)

        def work(view: int, rows: slice) -> None:
            out[view, rows] = project(squares[view, rows])

        self._in_pieces(work, squares.shape[1])
        return out

    def layer_norm(self, weights: Weights, name: str, x: Tensor, eps: float | None = None) -> Tensor:
        weight, bias = weights[f"{name}.weight"].float(), weights[f"{name}.bias"].float()
        return functional.layer_norm(x, weight.shape, weight, bias, eps or self.tower.eps).to(self.dtype)

    def rms_norm(self, x: Tensor, weight: Tensor | None = None) -> Tensor:
        factors = None if weight is None else weight.float()
        return functional.rms_norm(x.float(), x.shape[-1:], factors, self.tower.eps).to(self.dtype)

    @staticmethod
    def side_by_side(parts: list[Tensor]) -> Tensor:
        return torch.cat(parts, -1)

    @staticmethod
    def linear(weights: Weights, name: str, x: Tensor) -> Tensor:
        return functional.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    @staticmethod
    def gelu(x: Tensor, approximate: str = "tanh") -> Tensor:
        return functional.gelu(x, approximate=approximate)

    @staticmethod
    def turned(x: Tensor, angles: Tensor) -> Tensor:
        """Applies RoPE in f32. A pair has one value in each half of the last axis."""
        (a, b), cos, sin = x.float().chunk(2, -1), angles.cos(), angles.sin()
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    def _in_squares(self, grid: Tensor) -> Tensor:
        """Reorders (view, line, column, ...) as (view, patch, ...), with each token's patches together."""
        merge = self.tower.merge
        return grid.unflatten(2, (-1, merge)).unflatten(1, (-1, merge)).transpose(2, 3).flatten(1, 4)
