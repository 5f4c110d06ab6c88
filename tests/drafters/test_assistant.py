"""Gemma 4's assistant: its drafts against transformers' own, its files, and what is said of one that does not suit."""

import json
import pickle
import shutil
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from tests.drafters.support import Sequence, drafted, generate, read, running, step, undrafted
from tests.drafters.test_finding import complaint
from tests.drafters.test_mtp_head import DEPTH, draft_with_logits
from tests.engine.rig import prompt
from tests.models.reference import TOLERANCES, error_of
from tests.models.support import edit_json, refusal
from tests.models.test_location import REPO, files_of, hub  # noqa: F401 - a fixture
from tests.tiny_assistant import write_assistant, write_assistant_gguf
from tests.tiny_models import write_gguf
from warmslot.kernels.kv_format import KvFormat
from warmslot.kernels.ops import UNCHOSEN_LOGIT
from warmslot.loading.builder import plan_limits
from warmslot.loading.model import open_model

# ruff: noqa: F811

CLUSTERED = {"use_ordered_embeddings": True, "num_centroids": 10, "centroid_intermediate_top_k": 3}
VARIANTS = {
    "plain": ("gemma4_moe", {}),
    "clustered": ("gemma4", CLUSTERED),
    "unified": ("gemma4_moe", {"model_type": "gemma4_unified_assistant", "tie_word_embeddings": False, **CLUSTERED}),
}


@pytest.fixture(scope="module")
def pair_of(folder_of, tmp_path_factory):
    """The folders of a target and of its assistant."""

    @cache
    def write(variant):
        target = folder_of(VARIANTS[variant][0])
        return target, write_assistant(tmp_path_factory.mktemp(variant), target, **VARIANTS[variant][1])

    return write


def assisted(target, assistant, **settings):
    return drafted(target, assistant, kind="draft-mtp", **settings)


@cache
def model_of(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def expected_logits(target, assistant, tokens, draft):
    """As transformers drafts, but with the keys that the pending token has in its window, as in llama.cpp."""
    model, logits = model_of(target), []
    outputs = model(torch.tensor([tokens[:-1]]), output_hidden_states=True, return_shared_kv_states=True)
    hidden, shared = outputs.hidden_states[-1][:, -1:], dict(outputs.shared_kv_states)
    shared["sliding_attention"] = [
        side[:, :, 1 - model.config.sliding_window :] for side in shared["sliding_attention"]
    ]
    for token in [tokens[-1], *draft][:DEPTH]:
        joined = torch.cat([model.get_input_embeddings()(torch.tensor([[token]])), hidden], -1)
        position = torch.tensor([[len(tokens) - 1]])
        drawn = model_of(assistant)(inputs_embeds=joined, position_ids=position, shared_kv_states=shared)
        hidden = drawn.last_hidden_state
        logits.append(drawn.logits[0, 0].numpy())
    return np.stack(logits)


def error_of_drafts(runner, sequence, target, assistant):
    """transformers gives the tokens outside the chosen clusters a logit below all others."""
    draft, logits = draft_with_logits(runner, sequence.chunk())
    expected = expected_logits(target, assistant, sequence.tokens, draft)
    assert draft == logits.argmax(1).tolist()
    if (is_left_out := logits == UNCHOSEN_LOGIT).any():
        assert np.array_equal(is_left_out, expected == expected.min(1, keepdims=True))
    step(runner, {sequence: sequence.chunk(draft)})
    return error_of(*(np.where(is_left_out, 0, each) for each in (logits, expected)))


@pytest.mark.parametrize(("variant", "swa_full"), [*((name, False) for name in VARIANTS), ("clustered", True)])
def test_logits_match_transformers(pair_of, variant, swa_full):
    settings = assisted(*pair_of(variant), swa_full=swa_full)
    with running(settings, pickle.loads(pickle.dumps(open_model(settings).weights))) as runner:
        for length in 1, 22, 127:  # the later drafts follow a rejected one, and cross the window's or a page's end
            sequence = read(runner, Sequence(prompt(0, length), [5, 2, 7], state=1))
            for _ in range(3):
                assert error_of_drafts(runner, sequence, *pair_of(variant)) < TOLERANCES["f32"]


def test_logits_match_transformers_from_gguf_files(pair_of, tmp_path):
    target, assistant = pair_of("plain")
    paths = write_gguf(target, tmp_path / "m.gguf", "f32"), write_assistant_gguf(assistant, tmp_path / "mtp-m.gguf")
    with running(assisted(*paths)) as runner:
        sequence = read(runner, Sequence(prompt(0, 70), [0, 1]))
        assert error_of_drafts(runner, sequence, target, assistant) < TOLERANCES["f32"]


def test_it_drafts_what_transformers_generate_drafts(pair_of):
    """Within the window, where transformers' own loop and llama.cpp's agree on the keys."""
    (target, assistant), tokens, logits = pair_of("clustered"), prompt(0, 12), []
    model_of(assistant).generation_config.num_assistant_tokens = 4
    hook = model_of(assistant).register_forward_hook(lambda module, inputs, out: logits.append(out.logits[0, 0]))
    with hook:
        model_of(target).generate(torch.tensor([tokens]), assistant_model=model_of(assistant), max_new_tokens=6)
    with running(assisted(target, assistant)) as runner:
        [draft] = runner.propose([read(runner, Sequence(tokens, [0])).chunk()], [4])
    assert draft == [int(each.argmax()) for each in logits[:4]]


def test_under_the_rope_flags_it_drafts_as_if_both_files_had_those_settings(pair_of, tmp_path):
    target = shutil.copytree(pair_of("plain")[0], tmp_path / "target")
    ropes = json.loads((target / "config.json").read_text())["rope_parameters"]
    ropes["full_attention"] |= {"factor": 2.0, "rope_theta": 50.0}
    edit_json(target / "config.json", rope_parameters=ropes)
    assistant = write_assistant(tmp_path / "assistant", target, **VARIANTS["plain"][1])

    def error_under(**flags):
        with running(assisted(*pair_of("plain"), **flags)) as runner:
            return error_of_drafts(runner, read(runner, Sequence(prompt(0, 70), [0, 1])), target, assistant)

    assert error_under(rope_scaling="linear", rope_scale=2.0, rope_freq_base=50.0) < TOLERANCES["f32"]
    assert error_under() > 10 * TOLERANCES["f32"]


@pytest.mark.parametrize(
    "options", [{}, {"swa_full": True}, {"kv_format": KvFormat.of("kvarn4", "kvarn4")}, {"quantize": "q8_0"}], ids=str
)
def test_drafts_are_the_same_in_any_batch_and_change_no_answer(pair_of, options):
    settings = assisted(*pair_of("clustered"), **options)
    lengths, counts = (378, 5, 125), (4, 1, 3)  # a group leaves the tail at 384

    def started(runner):
        each = (Sequence(prompt(n, length), range(8 * n, 8 * n + 8), n) for n, length in enumerate(lengths))
        return [read(runner, sequence) for sequence in each]

    with running(settings) as runner, running(undrafted(settings)) as plain:
        sequences = started(runner)
        for _ in range(8):
            heads = [sequence.chunk() for sequence in sequences]
            drafts = runner.propose(heads, counts)
            assert drafts == [runner.propose([head], [count])[0] for head, count in zip(heads, counts, strict=True)]
            assert tuple(map(len, drafts)) == counts
            step(runner, {each: each.chunk(draft) for each, draft in zip(sequences, drafts, strict=True)})
        for sequence, alone in zip(sequences, started(plain), strict=True):
            generate(plain, alone, len(sequence.answers))
            assert sequence.answers == alone.answers


def test_a_restored_sequence_drafts_as_the_original_does_after_one_more_draw(pair_of):
    with running(assisted(*pair_of("clustered"), kv_format=KvFormat.of("q4_0", "q4_0", 64))) as runner:
        first = read(runner, Sequence(prompt(0, 191), [0, 1, 2, 3]))
        second = Sequence(first.tokens, [4, 5, 6, 7], 1, first.position)
        for page, count in enumerate((64, 64, 63)):
            runner.write_rows(4 + page, 0, runner.read_rows(page, count))
        runner.write_state(1, 191, runner.read_state(0, 191))
        assert list(map(len, runner.propose([first.chunk(), second.chunk()], [2, 2]))) == [2, 0]
        step(runner, {each: each.chunk() for each in (first, second)})
        found, expected = (draft_with_logits(runner, each.chunk())[1] for each in (second, first))
    assert np.array_equal(found, expected)


def test_it_needs_no_spec_type_and_takes_no_room_in_the_pool(pair_of):
    settings = drafted(*pair_of("clustered"), context_tokens=512)
    weights, plain = open_model(settings).weights, open_model(undrafted(settings)).weights
    limits, without = plan_limits(weights, settings), plan_limits(plain, undrafted(settings))
    assert weights.has_assistant and (limits.draft_tokens, limits.pages) == (3, without.pages)
    assert "target_embd.weight" not in weights.drafter.without(weights).matrices


def test_it_is_fetched_beside_its_model_or_from_a_repository_of_its_own(hub, pair_of, tmp_path):
    target, assistant = pair_of("clustered")
    paths = write_gguf(target, tmp_path / "m-Q8_0.gguf"), write_assistant_gguf(assistant, tmp_path / "mtp-m.gguf")
    hub.repos = {REPO: {path.name: path.read_bytes() for path in paths}, "owner/assistant": files_of(assistant)}
    hub.repos["owner/assistant-GGUF"] = {"assistant-Q8_0.gguf": paths[1].read_bytes()}
    assert "pass it with -md" in refusal("owner/assistant") and hub.downloads == ["config.json"]
    for offline in False, True:
        assert open_model(drafted("", hf_repo=REPO, offline=offline)).weights.has_assistant
        for name in "owner/assistant", "owner/assistant-GGUF":
            assert open_model(drafted(target, name, offline=offline)).weights.has_assistant


def test_one_that_does_not_suit_is_a_warning(pair_of, folder_of, tmp_path, caplog):
    target, original = pair_of("clustered")
    assert "pass it with -md" in refusal(write_assistant_gguf(original, tmp_path / "a.gguf"))
    assert "is not its assistant, which -md names" in complaint(drafted(target), caplog)
    assert "for a gemma4 model, and this is a llama model" in complaint(assisted(folder_of("llama"), original), caplog)
    assert "width 64, and this one has 96" in complaint(assisted(folder_of("gemma4", hidden_size=96), original), caplog)
    assert "has shape" in complaint(assisted(folder_of("gemma4", head_dim=64), original), caplog)
    assistant = shutil.copytree(original, tmp_path / "assistant")
    edit_json(assistant / "config.json", centroid_intermediate_top_k=11)
    assert "cannot use 11 of 10 clusters" in complaint(assisted(target, assistant), caplog)
    edit_json(assistant / "config.json", **CLUSTERED)
    tensors = load_file(assistant / "model.safetensors")
    save_file(tensors | {"masked_embedding.token_ordering": np.arange(1, 321)}, assistant / "model.safetensors")
    assert "must hold each token once" in complaint(assisted(target, assistant), caplog)
