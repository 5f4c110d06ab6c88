"""What the cache and the step loop make of the tokens that stand for images."""

from types import SimpleNamespace

import pytest

from tests.engine.rig import Rig, cold, make_request, prompt, stateful_rig
from warmslot.cache.hashes import before_images, pack, unpack
from warmslot.requests import FIRST_IMAGE_TOKEN, ImageInput
from warmslot.settings import DiskSettings

START, END = 100, 200
PLAIN = prompt(0, 300)
SHOWN = [*PLAIN[:START], *(FIRST_IMAGE_TOKEN + token for token in PLAIN[START:END]), *PLAIN[END:]]


class RequestImages:
    plain_prompt, failure, is_encoded = PLAIN, None, True

    @property
    def is_awaited(self):
        return not self.is_encoded

    def ready_tokens(self, position):
        return 1 << 20 if self.is_encoded else START - position

    def two_way_end(self, position):
        return 0

    def insert_into(self, chunk):
        return chunk._replace(
            tokens=[token - FIRST_IMAGE_TOKEN * (token >= FIRST_IMAGE_TOKEN) for token in chunk.tokens]
        )

    def close(self):
        pass


@pytest.fixture(params=[Rig, stateful_rig])
def new_rig(request, steps_in_flight):
    def build(images, **cache):
        rig = request.param(steps_in_flight, **cache)
        rig.engine._encoder_cache = SimpleNamespace(
            images_for=lambda engine_request: images if engine_request.images else None
        )
        return rig

    return build


def with_image():
    return make_request(SHOWN, images=(ImageInput(b"", START, END, b""),))


def test_the_cut_is_at_the_first_such_token():
    tokens = [0x40, 0x4000, 0x7F0000, FIRST_IMAGE_TOKEN - 1]
    for first in ([], [FIRST_IMAGE_TOKEN, 1], [2**31 - 1, 1]):
        assert unpack(before_images(pack(tokens + first))) == tokens


def test_a_sequence_that_waits_for_the_encoder_holds_up_nobody_and_lets_the_loop_sleep(new_rig):
    rig = new_rig(images := RequestImages())
    images.is_encoded, waiting, other = False, with_image(), make_request([*PLAIN[:START], 60])
    assert rig.run(waiting, other) == [[], cold(other)]
    images.is_encoded = True
    rig.settle()
    assert rig.result(waiting) == cold(make_request(PLAIN))


@pytest.mark.parametrize("saves_images", [False, True])
def test_the_disk_gets_a_sequence_up_to_its_first_image(new_rig, saves_images):
    disk = DiskSettings(
        "unused", min_tokens=1, continued_interval_tokens=64, boundary_align_tokens=1, saves_images=saves_images
    )
    rig = new_rig(RequestImages(), disk=disk)
    rig.serve(with_image())
    assert rig.serve(with_image()).cached_tokens == 299
    for seed in range(1, 5):
        rig.serve(make_request([60, *prompt(seed, 450)]))
    rig.engine.drain()
    saves = [save for save in rig.new_saves() if unpack(save.tokens)[0] != 60]
    longest = max(saves, key=lambda save: len(save.tokens))
    assert len(unpack(longest.tokens)) == (307 if saves_images else START)
    assert not rig.engine.checkpoints or START in longest.checkpoints
