"""Window layers that hold only their window in any family, also where that leaves a model no paged layer."""

from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache

import pytest

from tests.engine.rig import make_request, prompt
from tests.engine.slot_rig import InlineSlot
from tests.kv_quant.test_files import save
from tests.models.support import load
from tests.tiny_models import write_tiny_model
from tests.together import combinations
from warmslot.cache.blobs import can_shift
from warmslot.cache.checkpoints.keys import TRAIL_STEP_TOKENS
from warmslot.cache.disk.slot_files import SlotFile
from warmslot.cache.disk.store import DiskStore
from warmslot.flags.parsing import parse_flags
from warmslot.kernels.kv_format import KvFormat
from warmslot.loading import builder
from warmslot.loading.model import open_model
from warmslot.loading.offload import host_layers, split_layers
from warmslot.models.architecture import kv_shape
from warmslot.settings import DiskSettings, Rank, Settings

SWITCHED_ON = {"use_sliding_window": True, "sliding_window": 24}
MODELS = {
    # name: its configuration, and how many of its two layers have a window
    "mistral": ({}, 2),
    "qwen2": (SWITCHED_ON | {"max_window_layers": 1}, 1),
    "qwen3": (SWITCHED_ON | {"max_window_layers": 0}, 2),
    "qwen3_moe": (SWITCHED_ON, 2),
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda family: write_tiny_model(tmp_path_factory.mktemp(family), family, **MODELS[family][0]))


def settings_of(folder, **fields):
    return Settings.of(model=str(folder), device="cpu", threads=1, cache_ram_mb=0, checkpoint_ram_mb=32, **fields)


@contextmanager
def started(folder, disk_folder, **fields):
    disk = DiskSettings(str(disk_folder), min_tokens=100, boundary_align_tokens=128)
    settings = settings_of(folder, slots=1, disk=disk, slot_save_path=str(disk_folder), **fields)
    with combinations.serving(settings) as rig, closing(DiskStore(disk_folder, 1 << 28)) as store:
        yield InlineSlot(rig, store)


def on_whole_layers(folder, request):
    with combinations.serving(settings_of(folder, swa_full=True)) as rig:
        assert not rig.kv.has_state
        return rig.run(request)[0]


@pytest.mark.parametrize("family", MODELS)
def test_the_window_cache_gives_the_bits_of_whole_layers_and_resumes_a_chat(folder_of, family):
    with combinations.serving(settings_of(folder := folder_of(family))) as rig:
        assert (len(rig.kv.sliding), rig.kv.window) == (MODELS[family][1], 24)
        rig.serve(first := make_request(prompt(0, 200), 30))
        second = make_request([*first.prompt, *rig.tokens(first), 70], 30)
        assert rig.serve(second, slot_id=1).cached_tokens == 229
        assert rig.result(second) == on_whole_layers(folder, second)


@pytest.mark.parametrize(
    ("fields", "is_used"),
    [
        ({"context_tokens": 481}, True),  # four slots have 20 states
        ({"context_tokens": 480}, False),
        ({"checkpoints": 0}, False),
        ({"context_tokens": 121, "slots": 1}, True),
        ({"slots": 18}, False),
        ({"slots": 18, "kv_unified": False}, True),
        ({"swa_full": True}, False),
        ({"kv_format": KvFormat.of("q8_0", "q8_0")}, False),
    ],
)
def test_the_window_cache_is_used_where_it_saves_memory(folder_of, fields, is_used):
    assert bool(kv_shape(load(folder_of("mistral"), **fields).weights.spec).sliding) == is_used


@pytest.mark.parametrize(
    ("flags", "shifts"), [("--context-shift", True), ("--cache-reuse 16", True), ("--no-context-shift", False)]
)
def test_a_launch_line_that_asks_for_shifts_keeps_whole_layers(folder_of, flags, shifts):
    settings, _ = parse_flags(["-m", str(folder_of("mistral")), "-np", "1", *flags.split()], {})
    for own in settings, settings.for_device():
        assert can_shift(kv_shape(open_model(own).weights.spec)) == shifts


def test_a_long_context_takes_little_more_than_its_windows(tmp_path):
    folder, sizes = write_tiny_model(tmp_path, "mistral", context=1 << 16, num_hidden_layers=8), []
    for swa_full in (False, True):
        settings = settings_of(folder, swa_full=swa_full, context_tokens=1 << 16)
        weights = load(folder, swa_full=swa_full).weights
        kv, limits = kv_shape(weights.spec), builder.plan_limits(weights, settings)
        sizes.append(limits.pages * kv.page_bytes + kv.states_bytes(limits))
    assert 10 * sizes[0] < sizes[1]


@pytest.mark.parametrize(("tier", "drafters"), [("ram", ("ngram-simple",)), ("pool", ("draft-simple",)), ("disk", ())])
def test_tiers_drafts_and_cancellation_without_a_paged_layer(tmp_path, tier, drafters):
    fixed = {"family": "mistral", "tier": tier, "drafters": drafters, "cancel_step": 9, "kv_format": KvFormat()}
    seen = combinations.check(1, ["f16"], tmp_path, **fixed)
    assert seen[f"hits, {tier}"] and bool(seen["accepted"]) == bool(drafters)


@pytest.mark.parametrize("saved_whole", [False, True])
def test_slot_files_open_and_are_recomputed_if_their_layers_were_whole(folder_of, tmp_path, saved_whole):
    """Whole layers are what earlier versions stored. tests/models/test_digests.py has their older slot files."""
    with started(folder := folder_of("mistral"), tmp_path / "before", swa_full=saved_whole) as slot:
        slot.serve(first := make_request(prompt(0, 200), 30))
        save(slot, path := tmp_path / "chat")
        saved = first.prompt + slot.rig.tokens(first)[:-1]
    with started(folder, tmp_path / ("before" if saved_whole else "empty")) as slot:
        assert slot.cache_info.identity.is_model_of(SlotFile(path).identity)
        assert (slot.serve(make_request(saved, 0), slot_file=path) > 0) != saved_whole
        assert slot.serve(turn := make_request([*saved, 70], 30)) == len(saved)
        assert slot.rig.result(turn) == on_whole_layers(folder, turn)
    with started(folder, tmp_path / "before", swa_full=saved_whole) as slot:
        assert slot.serve(make_request([*saved, 71], 1)) >= len(saved) - TRAIL_STEP_TOKENS


def test_a_model_without_a_paged_layer_is_split_anywhere(folder_of):
    weights, settings = load(folder := folder_of("mistral")).weights, settings_of(folder)
    assert (host_layers(weights.spec, 1), split_layers(weights.spec, 0, (1, 1))) == (1, [range(1), range(1, 2)])
    first = settings.updated(ranks=(Rank(range(1)),))
    assert builder.plan_limits(weights, first) == builder.plan_limits(weights, settings)


def test_heads_that_a_format_does_not_suit_are_no_fault_in_the_window_cache(tmp_path):
    folder = write_tiny_model(tmp_path, "gpt_oss", layer_types=["sliding_attention"] * 4)
    spec = load(folder, kv_format=KvFormat.of("kvarn4", "kvarn4")).weights.spec
    assert spec == replace(load(folder).weights.spec, kv_format=KvFormat())
