"""Loads a chat's images. A dialect leaves a placeholder for each in the text, and its tokens are filled in last.

That step is asynchronous, so neither a slow URL nor a large image holds a thread that other requests need.
"""

import asyncio
import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from warmslot.api.http.errors import ContextOverflowError, unsupported
from warmslot.api.pipeline.image_sources import read_image
from warmslot.api.pipeline.notes import Notes
from warmslot.api.pipeline.prompts import Prompt
from warmslot.chat.tenant_cache import TenantCache
from warmslot.errors import InvalidRequestError
from warmslot.loading.model import Model
from warmslot.models.image_layouts import Markup, Size
from warmslot.models.vision import VisionModel
from warmslot.multimodal.ids import image_ids
from warmslot.requests import ImageInput
from warmslot.settings import MediaSettings
from warmslot.text.escaping import unescaped

if TYPE_CHECKING:
    from warmslot.multimodal.pixels import ImageInfo

MAX_IMAGES = 512
MAX_DATA_BYTES = 48 << 20  # for one request, since an actor call carries at most 64 MiB inline
SEEN_BYTES = 128 << 20
DECODING_THREADS = 2


class Loaded(NamedTuple):
    digest: bytes
    markup: Markup
    data: bytes


class Images:
    """Loads images for all requests. It caches what it learns of a file, which a client sends with every turn."""

    def __init__(self, settings: MediaSettings, model: Model, vision: VisionModel, encoder_digest: bytes) -> None:
        from warmslot.multimodal import pixels

        self.encode = lru_cache(256)(partial(model.tokenizer.encode, add_special=False))  # tokenises image markup
        self.has_opening = vision.opening_token is not None
        self._settings, self._layout, self._pixels = settings, vision.layout, pixels
        self._encoder_digest = encoder_digest
        self._seen = TenantCache(SEEN_BYTES)
        self._decoders = ThreadPoolExecutor(DECODING_THREADS, "warmslot-images")

    async def load(self, tenant: bytes, url: str) -> Loaded:
        file = await read_image(url, self._settings)
        key, info = await asyncio.to_thread(self._recall, tenant, file)
        if not info:
            examine = partial(self._pixels.examine, file, self._layout)
            info = await asyncio.get_running_loop().run_in_executor(self._decoders, examine)
            self._seen.put(tenant, key, msgspec.msgpack.encode(info))
        digest = hashlib.sha256(self._encoder_digest + info.digest).digest()
        return Loaded(digest, self._layout.markup(info.scaled), info.data(file))

    def count_tokens(self, markup: Markup) -> int:
        counts = (piece.area if isinstance(piece, Size) else len(self.encode(piece)) for piece in markup)
        return self.has_opening + sum(counts)

    def _recall(self, tenant: bytes, file: bytes) -> "tuple[str, ImageInfo | None]":
        kept = self._seen.get(tenant, key := hashlib.sha256(file).hexdigest())
        return key, msgspec.msgpack.decode(kept, type=self._pixels.ImageInfo) if kept else None


class ImageInputs:
    """Collects one request's images. In the tokens that it is given, ~n stands for the n-th image."""

    def __init__(self, images: Images | None, model: Model, tenant: bytes) -> None:
        self.notes = Notes()
        self._images, self._model, self._tenant = images, model, tenant
        self._fields: dict[str, str] = {}  # the field in which each URL first occurs
        self._urls: list[str] = []

    def image(self, url: object, part_type: str, field: str, *, is_settled: bool) -> str:
        """Returns the text that stands for an image. `url` is a string, an object that holds one, or nothing."""
        url = url.get("url") if isinstance(url, dict) else url
        if self._images and isinstance(url, str):
            if len(self._urls) == MAX_IMAGES:
                raise InvalidRequestError(f"invalid {field}: a request may have at most {MAX_IMAGES} images")
            self._fields.setdefault(url, field)
            self._urls.append(url)
            return self._model.template.placeholder(len(self._urls) - 1)
        if not is_settled and self._images:
            raise InvalidRequestError(f"invalid {field}: an image needs a URL or data, and cannot be the assistant's")
        if not is_settled and (reason := self._model.no_vision_reason):
            raise InvalidRequestError(f"invalid {field}: this server reads no images: {reason}")
        return self.attachment(part_type, field, is_settled=is_settled)

    def attachment(self, part_type: str, field: str, *, is_settled: bool) -> str:
        """Returns the text that stands for a part that the model cannot read, or refuses the part.

        A user can be told about the message just sent, whereas history and tool results are settled: they come back
        with every request. Some clients move a result's images to the next message, which is then settled too.
        """
        if not is_settled:
            raise unsupported(f"{field} of type {part_type!r}")
        self.notes.add("parts_replaced", part_type)
        kind = "image" if "image" in part_type or "screenshot" in part_type else "attachment"
        return f"[{kind} omitted: this model reads only {'text and inline images' if self._images else 'text'}]"

    def joined(self, texts: Iterable[str]) -> str:
        """Joins texts with line breaks, and puts nothing around an image, as in the model's training."""
        pieces, was_text = [], False
        for text in texts:
            is_text = not (self._urls and self._model.template.is_placeholder(text))
            pieces += ["\n" * (was_text and is_text), text]
            was_text = is_text
        return "".join(pieces)

    def shown(self, prompt: str) -> str:
        return unescaped(self._model.template.without_placeholders(prompt) if self._urls else prompt)

    async def count_tokens(self, tokens: list[int]) -> int:
        return await asyncio.to_thread(self._count, tokens, await self._load()) if self._urls else len(tokens)

    async def filled(self, prompt: Prompt, context_tokens: int) -> Prompt:
        if not self._urls:
            return prompt
        return await asyncio.to_thread(self._fill, prompt, await self._load(), context_tokens)

    async def _load(self) -> list[Loaded]:
        """Loads one image at a time, so that requests take turns and a cancelled one stops."""
        assert self._images
        by_url, data_bytes = {}, 0
        for url, field in self._fields.items():
            try:
                by_url[url] = await self._images.load(self._tenant, url)
            except InvalidRequestError as error:
                raise InvalidRequestError(f"invalid image in {field}: {error}") from None
            if (data_bytes := data_bytes + len(by_url[url].data)) > MAX_DATA_BYTES:
                raise InvalidRequestError(f"invalid {field}: a request's images may have {MAX_DATA_BYTES} bytes in all")
        return [by_url[url] for url in self._urls]

    def _count(self, tokens: list[int], loaded: list[Loaded]) -> int:
        assert self._images
        indexes = [~token for token in tokens if token < 0]
        if dropped := set(range(len(loaded))).difference(indexes):
            field = self._fields[self._urls[min(dropped)]]
            raise InvalidRequestError(f"the chat template leaves out the image in {field}")
        return len(tokens) + sum(self._images.count_tokens(loaded[index].markup) - 1 for index in indexes)

    def _fill(self, prompt: Prompt, loaded: list[Loaded], context_tokens: int) -> Prompt:
        assert self._images
        if (count := self._count(prompt.tokens, loaded)) >= context_tokens:
            raise ContextOverflowError(count, context_tokens)
        tokens: list[int] = []
        images, anchor_tokens = [], prompt.anchor_tokens
        for at, token in enumerate(prompt.tokens):
            if token >= 0:
                tokens.append(token)
                continue
            if not (tokens or self._images.has_opening):
                raise InvalidRequestError("the chat template starts with an image, and this model needs a token first")
            before = None if self._images.has_opening else tokens.pop()
            (digest, markup, data), start = loaded[~token], len(tokens)
            tokens += image_ids(digest, markup, self._images.encode, before)
            images.append(ImageInput(digest, start, len(tokens), data))
            anchor_tokens += (self._images.count_tokens(markup) - 1) * (at < prompt.anchor_tokens)
        return replace(prompt, tokens=tokens, images=tuple(images), anchor_tokens=anchor_tokens)
