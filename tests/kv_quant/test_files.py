"""Quantised KV in the disk tier and in slot files, with a real slot."""

import hashlib
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import pytest

from tests.engine.rig import make_request, prompt
from tests.engine.slot_rig import InlineSlot
from tests.kv_quant.support import case, case_id
from warmslot.cache.blobs import are_rows_finite, is_state_finite
from warmslot.cache.checkpoints.keys import TRAIL_STEP_TOKENS
from warmslot.cache.disk.slot_files import SlotFile
from warmslot.cache.disk.store import DiskStore
from warmslot.engine.messages import ActionResult
from warmslot.kernels.drafted_kv import DraftedKv
from warmslot.kernels.interface import SequenceChunk
from warmslot.kernels.kv_codec import encode, sides
from warmslot.kernels.kv_format import GROUP_TOKENS, KvFormat
from warmslot.kernels.kv_spec import KvShape
from warmslot.scheduler.messages import SlotAction
from warmslot.settings import DiskSettings

CASES = [
    case("plain", "q8_0", "bf16"),
    case("plain", "q4_0", tail_tokens=64),
    case("plain", "kvarn4"),
    case("window", "kvarn3", "q4_0", 256, "bf16"),
    case("hybrid", "q4_0", "q8_0"),
    case("hybrid", "kvarn4", tail_tokens=256),
]
every_case = pytest.mark.parametrize("bench", CASES, ids=case_id, indirect=True)


def save(slot, path):
    slot.slot.begin(SlotAction(-1, 0, "save", slot.cache_info.identity.namespace(b""), path))
    assert isinstance(slot.news.pop(), ActionResult)


@contextmanager
def started(bench, folder, has_disk_tier=True):
    disk = DiskSettings(str(folder) * has_disk_tier, min_tokens=100, boundary_align_tokens=128)
    with bench.rig(slots=1, disk=disk, slot_save_path=str(folder)) as rig, closing(DiskStore(folder, 1 << 28)) as store:
        yield InlineSlot(rig, store if has_disk_tier else None)


@every_case
def test_a_chat_resumes_from_the_disk_after_a_restart(bench, tmp_path):
    with started(bench, tmp_path) as slot:
        slot.serve(first := make_request(prompt(0, 500), 30))
        history = first.prompt + slot.rig.tokens(first)
    for each, cached_tokens in (make_request([*history, 70], 60), 529), (make_request(first.prompt), 499):
        with started(bench, tmp_path) as slot:
            assert slot.serve(each) >= cached_tokens - TRAIL_STEP_TOKENS * bench.kv.has_state
            assert [slot.rig.result(each)] == bench.cold(each)


@every_case
def test_a_slot_file_resumes_a_chat(bench, tmp_path):
    with started(bench, tmp_path, has_disk_tier=False) as slot:
        slot.serve(first := make_request(prompt(0, 440), 30))
        save(slot, path := tmp_path / "chat")
        saved = first.prompt + slot.rig.tokens(first)[:-1]
    assert SlotFile(path).token_bytes == bench.kv.token_bytes
    with started(bench, tmp_path, has_disk_tier=False) as slot:
        assert slot.serve(make_request(saved, 0), slot_file=path) >= len(saved) - TRAIL_STEP_TOKENS
        assert slot.serve(turn := make_request([*saved, 70], 60)) == len(saved)
        assert [slot.rig.result(turn)] == bench.cold(turn)


def test_files_of_another_format_miss(models, tmp_path):
    """Neighbours here have rows of one size."""
    formats = [("f16", "f16"), ("bf16", "bf16"), ("q8_0", "q4_0"), ("q4_0", "q8_0"), ("q4_0", "q8_0", 64)]
    formats += [("q4_0", "q8_0", 64, "f16"), ("kvarn4", "kvarn4"), ("kvarn4", "kvarn4", 256)]
    tokens, path = prompt(0, 400), None
    for number, kv_format in enumerate(formats):
        bench = models.bench(*case("plain", *kv_format))
        if path:
            with started(bench, tmp_path, has_disk_tier=False) as slot:
                assert slot.serve(restored := make_request(tokens), slot_file=path) == 0
                assert [slot.rig.result(restored)] == bench.cold(restored)
        with started(bench, tmp_path) as slot:
            assert slot.serve(make_request(tokens, 1)) == 0
            save(slot, path := tmp_path / f"{number}")


@pytest.mark.parametrize("bench", [case("plain", "f16")], ids=case_id, indirect=True)
def test_pages_in_f16_keep_the_hashes_that_they_were_stored_under(bench, tmp_path):
    with bench.rig(slot_save_path=str(tmp_path)) as rig:
        runner = rig.runner.runner
        runner.run([SequenceChunk([1, bench.weights.spec.vocab_size // 2], 0, [1])])
        described = f"{runner.numerics} kv=f16 fast_prefill=False".encode() + runner.read_rows(1, 2)
        assert rig.engine.identity.numerics == hashlib.sha256(described).digest()


def noise_blob(kv):
    blob = np.zeros((GROUP_TOKENS, kv.token_bytes), np.uint8)
    kv_heads, head_size = kv.paged[0]
    heads = np.random.default_rng(0).standard_normal((len(kv.paged), kv_heads, GROUP_TOKENS, head_size), np.float32)
    for rows, kind, is_key in zip(sides(kv, blob), kv.format.types, (True, False), strict=True):
        rows[:] = encode(kind, heads, is_key)
    return blob


@pytest.mark.parametrize(("kind", "a_float"), [("bf16", 6), ("q8_0", 34), ("q4_0", 18), ("kvarn3", 26)])
def test_a_float_that_is_not_finite_is_refused_and_any_code_is_taken(kind, a_float):
    kv = KvShape.uniform(2, 2, 64, format=KvFormat.of(kind, kind))
    drafted, blob = DraftedKv.of(replace(kv, format=KvFormat()), kv, 0), noise_blob(kv)

    def verdicts():
        beside_target = np.concatenate([noise_blob(drafted.target), blob], 1)
        return {are_rows_finite(kv, blob.tobytes()), are_rows_finite(drafted, beside_target.tobytes())}

    row = sides(kv, blob)[1][1, 1, 100]
    row[2:4] = (0, 0x7E) if kind == "bf16" else (0xFF, 0xFF)  # neither is finite as f16
    assert verdicts() == {True}
    row[a_float : a_float + 2] = 0xFF
    assert verdicts() == {False}


def test_a_tail_that_is_not_finite_is_refused():
    kv = KvShape.uniform(1, 1, 64, 1, 24, format=KvFormat.of("q4_0", "q4_0", 64))
    blob = bytes(kv.state_blob_bytes(200) - 2)
    assert is_state_finite(kv, blob + b"\x00\x7e", 200)
    assert not is_state_finite(kv, blob + b"\x80\x7f", 200)
