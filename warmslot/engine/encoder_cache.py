"""Encodes the images of prompts off the step loop, and only when their tokens have to be computed."""

import logging
import time
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmslot.errors import GenerationError, WarmslotError
from warmslot.kernels.interface import Inserted, SequenceChunk
from warmslot.machine import usable_cores
from warmslot.models.spec import ModelWeights
from warmslot.multimodal import ids
from warmslot.multimodal.numerics import runs_on_gpu
from warmslot.requests import FIRST_IMAGE_TOKEN, EngineRequest, ImageInput
from warmslot.settings import DeviceSettings

log = logging.getLogger("warmslot.vision")

CACHED_ROW_BYTES = 128 << 20
"""The budget for embeddings that no request is reading. They save encoding when the text before an image changes."""


@dataclass(eq=False)
class _Encoding:
    """One image's embeddings, or the work in progress on them."""

    key: tuple[bytes, bytes]  # the tenant, and the image's digest
    readers: int = 0  # if this falls to 0 before the image is encoded, the work is cancelled for good
    rows: NDArray[np.float32] | None = None
    failure: WarmslotError | None = None


class _Span(NamedTuple):
    """The positions in a prompt that take one image's embeddings."""

    start: int
    end: int
    earlier_rows: int  # the embeddings of the images before it in the prompt
    image: ImageInput


class EncoderCache:
    """Encodes one image at a time, in the order in which the step loop claims them, and keeps recent results."""

    def __init__(self, weights: ModelWeights, settings: DeviceSettings, wake: Callable[[], None]) -> None:
        """`wake` is called, from any thread, when an image is ready or has failed."""
        self.vision, self.wake, self._embedding_scale = weights.vision, wake, weights.spec.embedding_scale
        self._encodings: OrderedDict[tuple[bytes, bytes], _Encoding] = OrderedDict()  # least recently read first
        self._worker = ThreadPoolExecutor(1, "warmslot-images")
        if self.vision:
            from warmslot.multimodal.encoder import VisionEncoder
            from warmslot.multimodal.pixels import views

            self._views, on_gpu = views, runs_on_gpu(settings)
            self._encoder = VisionEncoder(self.vision, on_gpu, settings.hardware.threads or usable_cores())
            most_tokens = self.vision.layout.most_tokens
            log.info("images are encoded on the %s, into at most %d tokens", "GPU" if on_gpu else "CPU", most_tokens)

    def images_for(self, request: EngineRequest) -> "RequestImages | None":
        return RequestImages(request, self) if request.images else None

    def claim(self, tenant: bytes, image: ImageInput) -> _Encoding:
        if encoding := self._encodings.get(key := (tenant, image.digest)):
            encoding.readers += 1
        else:
            encoding = self._encodings[key] = _Encoding(key, readers=1)
            self._worker.submit(self._encode, encoding, image.data)
        return encoding

    def release(self, encoding: _Encoding) -> None:
        encoding.readers -= 1
        self._encodings.move_to_end(encoding.key)
        spare_bytes = CACHED_ROW_BYTES
        for unread in [each for each in reversed(self._encodings.values()) if not each.readers]:
            if (rows := unread.rows) is None or rows.nbytes > spare_bytes:
                del self._encodings[unread.key]
            else:
                spare_bytes -= max(rows.nbytes, CACHED_ROW_BYTES // 256)  # at most 256 images are kept

    def close(self) -> None:
        for encoding in self._encodings.values():
            encoding.readers = 0
        self._worker.shutdown(cancel_futures=True)
        if self.vision:
            self._encoder.close()

    def _encode(self, encoding: _Encoding, data: bytes) -> None:
        if not encoding.readers or not self.vision:
            return
        started_at = time.perf_counter()
        try:
            rows = self._encoder.encode(self._views(data, self.vision.layout), lambda: encoding.readers > 0)
            rows /= self._embedding_scale  # the model multiplies every row by it, though it is meant only for text
            if not np.isfinite(rows).all():
                raise GenerationError("its rows are not finite, so the encoder's weights may be damaged")
            log.info("encoded an image into %d tokens in %.2f s", len(rows), time.perf_counter() - started_at)
            encoding.rows = rows
        except CancelledError:
            return
        except Exception as error:
            log.error("an image could not be encoded", exc_info=error)
            cause = str(error).partition("\n")[0] or type(error).__name__
            encoding.failure = GenerationError(f"an image could not be encoded: {cause}")
        self.wake()


class RequestImages:
    """Feeds one request's images to its prefill. It holds the embeddings of one image at a time."""

    def __init__(self, request: EngineRequest, encoder_cache: EncoderCache) -> None:
        prompt, vision = np.array(request.prompt, np.int32), encoder_cache.vision
        assert vision
        self._encoder_cache, self._tenant = encoder_cache, request.tenant
        self._plain_tokens = vision.opening_token, vision.pad_token
        self.plain_prompt = ids.plain(prompt, *self._plain_tokens)  # with real tokens in place of the image ids
        self._positions = ids.embedding_positions(prompt)
        self._spans = [self._span(image) for image in request.images]
        self._coordinates = ids.coordinates(prompt) if vision.layout.has_axes else None
        self._is_two_way = bool(vision.two_way_tokens)
        self._reading: tuple[_Span, _Encoding] | None = None

    @property
    def failure(self) -> WarmslotError | None:
        return self._reading[1].failure if self._reading else None

    @property
    def is_awaited(self) -> bool:
        """Whether the prefill has come to an image that is not encoded yet."""
        return self._reading is not None and self._reading[1].rows is None

    def ready_tokens(self, position: int) -> int:
        """Returns how many tokens from `position` can be computed now. An image at `position` starts to encode."""
        index = bisect_right(self._spans, position, key=lambda span: span.end)
        if index < len(self._spans) and (span := self._spans[index]).start <= position:
            if self._rows_of(span) is None:
                return 0
            index += 1
        else:
            self.close()
        return self._spans[index].start - position if index < len(self._spans) else FIRST_IMAGE_TOKEN

    def two_way_end(self, position: int) -> int:
        """Returns the end of the image at `position` if its tokens see each other, or else 0.

        A chunk must reach that end. It may well start inside the image, as after a cache hit: the KV before it was
        computed with the whole image too, which is what the ids in its pages' hashes stand for.
        """
        index = bisect_right(self._spans, position, key=lambda span: span.end)
        is_inside = index < len(self._spans) and self._spans[index].start <= position
        return self._spans[index].end if is_inside and self._is_two_way else 0

    def insert_into(self, chunk: SequenceChunk) -> SequenceChunk:
        """Returns the chunk with real tokens for its image ids, the images' embeddings and the M-RoPE positions."""
        start, end = chunk.position, chunk.position + len(chunk.tokens)
        if max(chunk.tokens) >= FIRST_IMAGE_TOKEN:
            tokens = np.array(chunk.tokens, np.int32)
            chunk = chunk._replace(tokens=ids.plain(tokens, *self._plain_tokens))
            if len(indexes := ids.embedding_positions(tokens)):
                assert self._reading
                span, encoding = self._reading
                assert encoding.rows is not None
                first = int(np.searchsorted(self._positions, start)) - span.earlier_rows
                inserted = Inserted(indexes, encoding.rows[first : first + len(indexes)])
                chunk = chunk._replace(inserted=inserted, two_way_end=self.two_way_end(start))
                assert chunk.two_way_end <= end
        if self._reading and end >= self._reading[0].end:
            self.close()
        if self._coordinates is not None and end > self._spans[0].start:
            positions = np.arange(start, end, dtype=np.int32)
            known = np.minimum(positions, len(self._coordinates) - 1)
            chunk = chunk._replace(coordinates=self._coordinates[known] + (positions - known)[:, None])
        return chunk

    def close(self) -> None:
        """Releases the image that the request is reading."""
        if self._reading:
            self._encoder_cache.release(self._reading[1])
            self._reading = None

    def _span(self, image: ImageInput) -> _Span:
        first, last = np.searchsorted(self._positions, [image.start, image.end]).tolist()
        return _Span(int(self._positions[first]), int(self._positions[last - 1]) + 1, first, image)

    def _rows_of(self, span: _Span) -> NDArray[np.float32] | None:
        if not self._reading or self._reading[0] is not span:
            self.close()
            self._reading = span, self._encoder_cache.claim(self._tenant, span.image)
        return self._reading[1].rows
