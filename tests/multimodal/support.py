"""Images, prompts that hold them, and an engine on the reference runner that reads those."""

import asyncio
import base64
import io
import itertools
import threading
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image

from tests.engine.rig import SteadyCosts
from warmslot.api.pipeline.images import ImageInputs, Images
from warmslot.api.pipeline.prompts import Prompt
from warmslot.engine import step_budget
from warmslot.engine.encoder_cache import EncoderCache
from warmslot.engine.messages import Lease
from warmslot.kernels.reference.runner import ReferenceRunner
from warmslot.loading import builder
from warmslot.multimodal.numerics import encoder_digest
from warmslot.requests import EngineRequest, SamplingParams
from warmslot.settings import Settings

CAT = Path(__file__).with_name("cat.jpg")  # a photo by Stefan van der Walt, CC0, from scikit-image's data

_numbers = itertools.count()


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def base64_of(image):
    return base64.b64encode(image if isinstance(image, bytes) else file_of(image)).decode()


def url_of(image):
    return f"data:image/png;base64,{base64_of(image)}"


def images_of(model, settings=None):
    settings, vision = settings or Settings(), model.weights.vision
    return Images(settings.media, model, vision, encoder_digest(vision, settings))


def prompt_of(model, *parts, settings=None):
    """Returns the prompt of one user message with texts and images."""
    image_inputs = ImageInputs(images_of(model, settings), model, b"")
    texts = [
        p if isinstance(p, str) else image_inputs.image(url_of(p), "image", "image", is_settled=False) for p in parts
    ]
    tokens = model.encode_chat(model.template.render([{"role": "user", "content": image_inputs.joined(texts)}]))
    return asyncio.run(image_inputs.filled(Prompt(tokens), 1 << 20))


def request_of(prompt, max_tokens=4, **fields):
    fields = {"top_logprobs": 3, "images": prompt.images} | fields
    return EngineRequest(next(_numbers), prompt.tokens, SamplingParams(seed=0, temperature=0), max_tokens, **fields)


class Rig:
    """Encodings wait for `may_encode`, and `encoded` has the number of tokens of each that finished."""

    def __init__(self, model, on_reference=True, **settings):
        settings = Settings.of(slots=3, context_tokens=2048, threads=1, device="cpu").updated(**settings)
        self.woken, self.may_encode, self.has_begun = threading.Event(), threading.Event(), threading.Event()
        self.may_encode.set()
        self.encoded, self.outputs, self.failures = [], {}, {}
        self.encoder_cache = EncoderCache(model.weights, settings, self.woken.set)
        if model.weights.vision:
            self.real_encode, self.encoder_cache._encoder.encode = self.encoder_cache._encoder.encode, self._encode
        limits = builder.plan_limits(model.weights, settings)
        build = (lambda ops, kv, *_, **__: ReferenceRunner(ops, kv)) if on_reference else builder.build_runner
        steady = patch.object(step_budget, "DecodeCosts", SteadyCosts)  # or the clock decides whether drafts pay
        with patch.object(builder, "build_runner", build), steady:
            self.engine = builder.load_engine(model.weights, limits, settings, None, self.encoder_cache)
        self.leases = {}

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.may_encode.set()
        self.engine.close()

    def begin(self, request, slot_id=0):
        self.leases[slot_id], self.outputs[request.id] = Lease(slot_id, 0, next(_numbers)), []
        self.engine.begin(self.leases[slot_id], request)
        return request

    def advance(self):
        """Steps the engine as far as it goes without waiting."""
        self.woken.clear()
        while outputs := self.engine.step():
            for output in outputs:
                self.outputs[output.request_id].append(output)
        self.failures.update(self.engine.take_failures())

    def is_over(self, request):
        return request.id in self.failures or any(output.finish for output in self.outputs[request.id])

    def finish(self, request):
        """Runs the request, and returns the outputs that must never vary."""
        while self.advance() or not self.is_over(request):
            assert self.woken.wait(60)
        return [(o.token, o.logprob, o.top) for o in self.outputs[request.id] if o.token is not None]

    def run(self, request, slot_id=0):
        drawn = self.finish(self.begin(request, slot_id))
        self.engine.end(self.leases[slot_id], 1 << 20)
        return drawn

    def cached_tokens(self, request):
        return self.outputs[request.id][-1].cached_tokens

    def _encode(self, views, is_wanted):
        self.has_begun.set()
        assert self.may_encode.wait(60)
        rows = self.real_encode(views, is_wanted)
        self.encoded.append(len(rows))
        return rows
