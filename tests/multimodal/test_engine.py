"""When an image is encoded, and that nothing else changes a reply to it."""

from dataclasses import replace

import numpy as np
import pytest

from tests.multimodal.support import Rig, noise, prompt_of, request_of
from warmslot.api.pipeline.prompts import Prompt
from warmslot.engine import encoder_cache
from warmslot.errors import GenerationError
from warmslot.models.image_layouts import Size
from warmslot.multimodal.encoder import VisionEncoder
from warmslot.multimodal.ids import image_ids
from warmslot.requests import FIRST_IMAGE_TOKEN
from warmslot.settings import Settings

A, B = noise(64, 64), noise(64, 64, 1)
TEXT = Prompt(list(range(10, 40)))


@pytest.fixture
def smol(models):
    return models["smol"]


def test_a_cached_image_is_not_encoded_and_a_changed_pixel_misses(smol, monkeypatch):
    monkeypatch.setattr(encoder_cache, "CACHED_ROW_BYTES", 0)
    changed = A.copy()
    changed.putpixel((5, 5), tuple(value ^ 1 for value in A.getpixel((5, 5))))
    first, again, other = (prompt_of(smol, "hello", *parts) for parts in ([A, "the"], [A, "story"], [changed, "the"]))
    with Rig(smol) as rig:
        rig.run(request_of(first))
        rig.run(request := request_of(again), 1)
        assert len(rig.encoded) == 1 and rig.cached_tokens(request) >= again.images[0].end
        rig.run(request := request_of(other), 2)
        assert len(rig.encoded) == 2 and rig.cached_tokens(request) == other.images[0].start


def test_embeddings_are_kept_for_their_tenant_within_a_budget(model, monkeypatch):
    with Rig(model) as rig:
        rig.run(request_of(prompt_of(model, "one", A)))
        monkeypatch.setattr(encoder_cache, "CACHED_ROW_BYTES", rig.encoded[0] * 64 * 4)
        for image, tenant, count in ((A, b"", 1), (A, b"other", 2), (B, b"other", 3), (A, b"other", 4)):
            rig.run(request_of(prompt_of(model, f"{count} of them", image), tenant=tenant))
            assert len(rig.encoded) == count


def test_others_go_on_while_a_image_is_encoded_and_its_readers_share_it(model):
    with Rig(model) as rig:
        rig.may_encode.clear()
        first, second = (rig.begin(request_of(prompt_of(model, f"{n} of", A)), n) for n in range(2))
        assert len(rig.run(request_of(TEXT, 6), 2)) == 6
        assert rig.has_begun.wait(60) and not rig.is_over(first) and not rig.is_over(second)
        rig.may_encode.set()
        assert rig.finish(first) and rig.finish(second) and len(rig.encoded) == 1


def test_a_cancelled_requests_images_are_not_encoded(model):
    with Rig(model) as rig:
        rig.may_encode.clear()
        prompts = [prompt_of(model, f"{n} of", noise(64, 64, n), noise(64, 64, 5 + n)) for n in range(3)]
        _, _, last = (rig.begin(request_of(prompt), n) for n, prompt in enumerate(prompts))
        rig.advance()
        assert rig.has_begun.wait(60)  # so one is being encoded, and another waits its turn
        rig.engine.end(rig.leases[0], 0)
        rig.engine.end(rig.leases[1], 0)
        rig.may_encode.set()
        assert rig.finish(last) and len(rig.encoded) == 2
        assert rig.run(request_of(prompts[0])) and len(rig.encoded) == 4


def test_a_failed_encoding_fails_its_request_alone_and_is_tried_again(model):
    with Rig(model) as rig:
        working, rig.real_encode = rig.real_encode, lambda *_: np.full((3, 64), np.nan, np.float32)
        broken, text = rig.begin(request_of(prompt_of(model, A))), rig.begin(request_of(TEXT), 1)
        assert not rig.finish(broken) and rig.finish(text)
        assert isinstance(failure := rig.failures[broken.id], GenerationError) and "not finite" in str(failure)
        rig.real_encode = working
        assert rig.run(request_of(prompt_of(model, A)))


def test_rows_do_not_depend_on_the_threads_or_the_other_views(model):
    views = np.stack([np.asarray(noise(*[32 if model.name.startswith("smol") else 136] * 2, n)) for n in range(3)])
    lone, wide = (VisionEncoder(model.weights.vision, False, threads) for threads in (1, 3))
    assert np.array_equal(wide.encode(views), np.concatenate([lone.encode(view[None]) for view in views]))
    lone.close()
    wide.close()


def test_ids_depend_on_the_pixels_the_layout_and_the_encoder(model):
    vision = model.weights.vision

    def ids(image, settings=None, **changes):
        changed = replace(model, weights=replace(model.weights, vision=replace(vision, **changes)))
        tokens = prompt_of(changed, "hello", image, settings=settings).tokens
        assert max(tokens) < 2**31
        return {token for token in tokens if token >= FIRST_IMAGE_TOKEN}

    usual = ids(A)
    assert ids(A.convert("RGBA")) == usual
    others = [
        ids(B),
        ids(noise(128, 32)),  # the same bytes
        ids(A, digest=b"other weights"),
        ids(A, layout=vision.layout.limited(0, 20)),
        ids(A, Settings.of(device="cuda")),
    ]
    assert not any(usual & other for other in others)


def test_the_stored_form_of_ids():
    ids = image_ids(b"digest", [Size(2, 2), "end"], lambda text: [7])
    assert ids == [0x4FD93544, 0x66C711A5, 0x5F7213A4, 0x6FDA4A38, 0x532F5F38, 7]
