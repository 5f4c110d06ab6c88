"""The size to which each family scales an image, and the tokens that stand for it, as in transformers' processors."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

from warmslot.errors import StartupError

MAX_TILES_A_SIDE = 6  # SmolVLM has no row and column tokens for more


class Size(NamedTuple):
    width: int
    height: int

    @property
    def area(self) -> int:
        return self.width * self.height


Markup = list[str | Size]
"""What follows an image's opening token: text, and grids of tokens that the vision encoder embeds."""


@dataclass(frozen=True)
class TileLayout:
    """SmolVLM's layout: square tiles that are encoded separately, and then the whole image as one more tile."""

    tile: int  # a tile's side in pixels
    tile_tokens: int  # a tile's side in tokens
    longest_edge: int  # the pixels to which an image's longer side is scaled
    resample: int = 1  # Pillow's Lanczos filter
    min_tokens: int = 0
    max_tokens: int = 0

    opening: ClassVar = "<fake_token_around_image>"
    pad: ClassVar = "<image>"
    marker: ClassVar = pad  # what a template writes for an image
    gap: ClassVar = ""  # what the processor adds to the texts on both sides of an image
    has_axes: ClassVar = False

    def limited(self, min_tokens: int, max_tokens: int) -> "TileLayout":
        _require_room(max_tokens, self.tile_tokens**2)
        return replace(self, min_tokens=min_tokens, max_tokens=max_tokens)

    @property
    def most_tokens(self) -> int:
        edge = MAX_TILES_A_SIDE * self.tile if self.min_tokens else self.longest_edge
        return min(self.max_tokens or 2**30, self._tokens(self._scaled(Size(1, 1), edge)[-1]))

    def sizes(self, size: Size) -> list[Size]:
        """Returns the sizes to which an image is scaled, one after the other."""
        edge = self.longest_edge
        while self._tokens(self._scaled(size, edge)[-1]) < self.min_tokens and edge < MAX_TILES_A_SIDE * self.tile:
            edge += self.tile - edge % self.tile
        while self.max_tokens and self._tokens(self._scaled(size, edge)[-1]) > self.max_tokens:
            edge -= edge % self.tile or self.tile
        return self._scaled(size, edge)

    def markup(self, scaled: Size) -> Markup:
        grid, pieces = Size(self.tile_tokens, self.tile_tokens), list[str | Size]()
        rows, columns = scaled.height // self.tile, scaled.width // self.tile
        for row in range(1, rows + 1) if rows * columns > 1 else ():
            for column in range(1, columns + 1):
                line_ends = "\n" * ((column == columns) * (1 + (row == rows)))
                pieces += [f"<row_{row}_col_{column}>", grid, line_ends + self.opening]
        return [*pieces, "<global-img>", grid, self.opening]

    def _tokens(self, scaled: Size) -> int:
        tiles = scaled.area // self.tile**2
        return (tiles + (tiles > 1)) * self.tile_tokens**2

    def _scaled(self, size: Size, edge: int) -> list[Size]:
        fitted = _with_longer_side(size, edge)
        fitted = Size(*(side if side == max(fitted) else max(1, side + side % 2) for side in fitted))
        covering = _with_longer_side(fitted, math.ceil(max(fitted) / self.tile) * self.tile)
        return [fitted, Size(*(max(1, math.ceil(side / self.tile)) * self.tile for side in covering))]


def _require_room(max_tokens: int, least: int) -> None:
    if 0 < max_tokens < least:
        raise StartupError(f"--image-max-tokens is {max_tokens}, and an image takes at least {least}")


def _with_longer_side(size: Size, side: int) -> Size:
    ratio = size.width / size.height
    return Size(side, int(side / ratio)) if size.width >= size.height else Size(int(side * ratio), side)


@dataclass(frozen=True)
class GridLayout:
    """Qwen's layout: the whole image at about its own size, with a token for each cell."""

    cell: int  # a cell's side in pixels
    min_pixels: int
    max_pixels: int
    resample: int = 3  # Pillow's bicubic filter

    opening: ClassVar = "<|vision_start|>"
    pad: ClassVar = "<|image_pad|>"
    marker: ClassVar = "<|vision_start|><|image_pad|><|vision_end|>"
    gap: ClassVar = ""
    has_axes: ClassVar = True  # the text model gives its tokens M-RoPE positions

    def limited(self, min_tokens: int, max_tokens: int) -> Self:
        least = min_tokens * self.cell**2 or self.min_pixels
        most = max_tokens * self.cell**2 or max(least, self.max_pixels)
        return replace(self, min_pixels=min(least, most), max_pixels=most)

    @property
    def most_tokens(self) -> int:
        return max(1, self.max_pixels // self.cell**2)

    def sizes(self, size: Size) -> list[Size]:
        """Returns the size to scale to. Unlike transformers, it squeezes a very thin image to keep to the maximum."""
        cell = self.cell
        cells = Size(*(round(side / cell) for side in size))
        if cells.area * cell**2 < self.min_pixels:
            growth = math.sqrt(self.min_pixels / size.area)
            cells = Size(*(math.ceil(side * growth / cell) for side in size))
        if cells.area > self.most_tokens:
            excess = math.sqrt(size.area / self.max_pixels)
            cells = Size(*(min(max(1, math.floor(side / excess / cell)), self.most_tokens) for side in size))
        return [Size(cells.width * cell, cells.height * cell)]

    def markup(self, scaled: Size) -> Markup:
        return [Size(scaled.width // self.cell, scaled.height // self.cell), "<|vision_end|>"]


@dataclass(frozen=True, kw_only=True)
class RowLayout(GridLayout):
    """Pixtral's layout: a grid whose longer side is bounded, with a marker after each row and none before the first."""

    longest_edge: int  # in pixels

    opening: ClassVar = ""
    pad: ClassVar = "[IMG]"
    marker: ClassVar = pad
    has_axes: ClassVar = False

    def sizes(self, size: Size) -> list[Size]:
        excess = max(1, max(size) / self.longest_edge)
        scaled = Size(*(math.ceil(max(1, int(side / excess)) / self.cell) * self.cell for side in size))
        return [scaled] if self.min_pixels <= scaled.area <= self.max_pixels else super().sizes(scaled)

    def markup(self, scaled: Size) -> Markup:
        row: Markup = [Size(scaled.width // self.cell, 1), "[IMG_BREAK]"]
        return [*(row * (scaled.height // self.cell))[:-1], "[IMG_END]"]


@dataclass(frozen=True)
class SquareLayout:
    """Gemma 3's layout: the whole image, squeezed into one square."""

    side: int  # in pixels
    side_tokens: int
    resample: int = 2  # Pillow's bilinear filter

    opening: ClassVar = "<start_of_image>"
    pad: ClassVar = "<pad>"  # many GGUF files lack <image_soft_token>
    marker: ClassVar = opening
    gap: ClassVar = "\n\n"
    has_axes: ClassVar = False

    def limited(self, min_tokens: int, max_tokens: int) -> "SquareLayout":
        _require_room(max_tokens, self.most_tokens)
        return self

    @property
    def most_tokens(self) -> int:
        return self.side_tokens**2

    def sizes(self, size: Size) -> list[Size]:
        return [Size(self.side, self.side)]

    def markup(self, scaled: Size) -> Markup:
        return [Size(self.side_tokens, self.side_tokens), "<end_of_image>"]


@dataclass(frozen=True)
class BudgetLayout:
    """Gemma 4's layout: the whole image, scaled up or down to nearly a budget of tokens, with a token for each cell."""

    cell: int  # a cell's side in pixels
    most_tokens: int
    longest_side: int  # the encoder has positions for so many cells in a line, which is how a thin image's all lie
    resample: int = 3  # Pillow's bicubic filter

    opening: ClassVar = "<|image>"
    pad: ClassVar = "<pad>"
    marker: ClassVar = "<|image|>"
    gap: ClassVar = ""
    has_axes: ClassVar = False

    def limited(self, min_tokens: int, max_tokens: int) -> "BudgetLayout":
        """The maximum is the budget. Rounding sides down costs up to about half of it, so a minimum is doubled."""
        return replace(self, most_tokens=min(max_tokens or max(self.most_tokens, 2 * min_tokens), self.longest_side))

    def sizes(self, size: Size) -> list[Size]:
        factor = math.sqrt(self.most_tokens * self.cell**2 / size.area)
        cells = [math.floor(factor * side / self.cell) for side in size]
        if not min(cells):
            cells = [min(side // min(size), self.most_tokens) for side in size]
        return [Size(*(side * self.cell for side in cells))]

    def markup(self, scaled: Size) -> Markup:
        return [Size(scaled.width // self.cell, scaled.height // self.cell), "<image|>"]


Layout = TileLayout | GridLayout | SquareLayout | BudgetLayout
