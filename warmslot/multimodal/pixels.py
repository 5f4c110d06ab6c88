"""Turns an image file into the pixels that a vision encoder reads. Only this module imports Pillow."""

import hashlib
import io
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from warmslot.errors import InvalidRequestError
from warmslot.models.image_layouts import Layout, Size, TileLayout

MAX_PIXELS = 2**26
MAX_SIDE = 2**16 - 1

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_AS_GIVEN, _SCALED = b"g", b"s"  # `ImageInput.data` is one of these bytes and then an image file
_BAND_PIXELS = 1 << 18  # the pixels are hashed in bands, since copying them holds the GIL


class ImageInfo(NamedTuple):
    """What the front end learns from decoding an image once."""

    digest: bytes  # covers the decoded pixels and how they are scaled
    scaled: Size
    smaller: bytes  # the data to send the device instead, if the file is larger than its scaled pixels

    def data(self, file: bytes) -> bytes:
        return self.smaller or _AS_GIVEN + file


def examine(file: bytes, layout: Layout) -> ImageInfo:
    image = _decoded(file)
    sizes = layout.sizes(Size(*image.size))
    digest = hashlib.sha256(repr((image.size, [tuple(size) for size in sizes], layout.resample)).encode())
    lines = max(1, _BAND_PIXELS // image.width)
    for top in range(0, image.height, lines):
        digest.update(image.crop((0, top, image.width, min(top + lines, image.height))).tobytes())
    smaller = io.BytesIO()
    if len(file) > 3 * sizes[-1].area:
        smaller.write(_SCALED)
        bare = _scaled(image, layout)
        bare.info = {}
        bare.save(smaller, "PNG", compress_level=1)
    return ImageInfo(digest.digest(), sizes[-1], smaller.getvalue())


def views(data: bytes, layout: Layout) -> NDArray[np.uint8]:
    """Returns the parts of an image that are encoded separately, as (view, line, column, colour)."""
    if data.startswith(_SCALED):
        image: Image.Image = Image.open(io.BytesIO(data[1:]), formats=["PNG"])
    else:
        image = _scaled(_decoded(data[1:]), layout)
    whole = np.array(image)[None]
    if not isinstance(layout, TileLayout) or image.size == (layout.tile, layout.tile):
        return whole
    side = layout.tile
    tiles = whole.reshape(-1, side, image.width // side, side, 3).swapaxes(1, 2).reshape(-1, side, side, 3)
    return np.concatenate([tiles, np.asarray(image.resize((side, side), layout.resample))[None]])


def _scaled(image: Image.Image, layout: Layout) -> Image.Image:
    for size in layout.sizes(Size(*image.size)):
        image = image.resize(size, layout.resample)
    return image


def _decoded(file: bytes) -> Image.Image:
    """Decodes an image, or an animation's first frame, as upright RGB on a white background."""
    try:
        image: Image.Image = Image.open(io.BytesIO(file), formats=_FORMATS)
        width, height = image.size
        if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
            raise InvalidRequestError(
                f"it has {width} x {height} pixels; the limits are {MAX_PIXELS} in all and {MAX_SIDE} a side"
            )
        image.load()
        with suppress(Exception):  # damaged EXIF data is no reason to refuse the pixels
            ImageOps.exif_transpose(image, in_place=True)
        return _in_rgb(image)
    except InvalidRequestError:
        raise
    except Image.DecompressionBombError:
        raise InvalidRequestError(f"it has too many pixels; the limit is {MAX_PIXELS}") from None
    except UnidentifiedImageError:
        raise InvalidRequestError("it is damaged, or no PNG, JPEG, WebP, GIF or BMP image") from None
    except Exception as error:  # Pillow's decoders share no exception class
        raise InvalidRequestError(f"it is damaged: {str(error)[:200] or type(error).__name__}") from None


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits of grey, which Pillow would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
