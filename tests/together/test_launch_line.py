"""One launch line with quantised KV, a tail, drafts, a projector, sharing and shifting."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, chdir, closing
from itertools import islice

import pytest

from benchmarks.launch_line import CHAT_TOKENS, LAUNCH_LINE, SYSTEM_TOKENS, with_ngrams
from tests.engine.rig import Rig, make_request, prompt
from tests.http.wire import SMOL, busy_slots, fresh_salt, post, random_tokens, response, sampled, wait_for_decoding
from tests.multimodal.support import noise, url_of
from tests.server import Server
from tests.tiny_mtp import write_model_and_projector
from warmslot.flags.parsing import parse_flags
from warmslot.kernels.drafted_kv import row_parts
from warmslot.kernels.kv_codec import sides
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.loading import builder
from warmslot.loading.model import open_model
from warmslot.models.architecture import kv_shape
from warmslot.speculative.building import with_drafter

pytestmark = pytest.mark.slow

UNDRAFTED = {"speculative.n_max": 0}
SYSTEM = {"role": "system", "content": "0123456789" * (SYSTEM_TOKENS // 10)}  # the tiny vocabulary has a token for each


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model, _ = write_model_and_projector(tmp_path_factory.mktemp("line"))
    return model.parent


@pytest.fixture(scope="module")
def hybrid(folder):
    with chdir(folder):
        server = Server(*LAUNCH_LINE.split())
    with server:
        yield server


def chat(server, number, content, max_tokens, fields):
    body = {"messages": [SYSTEM, {"role": "user", "content": content}], "seed": number, "max_tokens": max_tokens}
    answer = server.json("/v1/chat/completions", body | {"ignore_eos": True, "logprobs": True} | fields)
    return answer["choices"][0], answer["usage"], answer["timings"]


def test_four_chats_share_their_system_message_and_equal_their_lone_runs(hybrid):
    def ask(number, fields):
        return chat(hybrid, number, f"{number}?", CHAT_TOKENS - SYSTEM_TOKENS, fields)

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(ask, range(4), [fresh_salt()] * 4))
    for number, (choice, usage, timings) in enumerate(together):
        assert choice["finish_reason"] == "length" and usage["total_tokens"] >= CHAT_TOKENS
        assert timings["draft_n"] > 0
        assert choice == ask(number, fresh_salt() | UNDRAFTED)[0]
    assert sum(timings["cache_n"] >= SYSTEM_TOKENS for *_, timings in together) == 3


def test_a_image_is_cached_on_that_server(hybrid):
    content, salt = [{"type": "image_url", "image_url": {"url": url_of(noise(64, 32))}}], fresh_salt()
    (first, *_), (again, _, timings) = (chat(hybrid, 0, content, 20, salt) for _ in range(2))
    assert first == again == chat(hybrid, 0, content, 20, fresh_salt() | UNDRAFTED)[0]
    assert timings["prompt_n"] == 1


def test_its_groups_are_sealed_and_only_sealed_pages_are_shared(folder, free_drafts):
    with chdir(folder):
        settings, _ = parse_flags([*LAUNCH_LINE.split(), "--device", "cpu", "-t", "1"], {})
        weights = open_model(settings).weights
        rig = Rig(1, limits := builder.plan_limits(weights, settings))
        rig.engine = builder.load_engine(weights, limits, settings)
    kv = with_drafter(kv_shape(weights.spec), weights)
    system = prompt(0, SYSTEM_TOKENS)
    with closing(rig.engine):
        rig.run(
            *(make_request([*system, n, *prompt(n + 1, 1000)], CHAT_TOKENS - SYSTEM_TOKENS - 1000) for n in range(4))
        )
        sealed = {node.page for node in rig.engine.cache.tree if node.is_full}
        regions = rig.engine.regions()
        assert len({region.pages[:3] for region in regions}) == 1
        own = [page for region in regions for page in region.pages[3:]]
        assert len(set(own)) == len(own)
        for tokens, pages, _ in regions:
            assert tokens == CHAT_TOKENS and sealed >= set(pages[: tokens // PAGE_TOKENS]) and pages[-1] not in sealed
            for page in pages[3:-1]:  # all that hold half a group
                target, _ = row_parts(kv, rig.engine.cache.runner.read_rows(page, PAGE_TOKENS))
                assert all(side.any() for side in sides(*target))


def drawn_in(answer):
    for line in answer:
        if line.startswith(b"data:"):
            yield from json.loads(line[5:]).get("completion_probabilities", [])


def test_a_shift_beside_three_live_sharers_changes_none_of_them():
    system, aside, note = random_tokens(0, SYSTEM_TOKENS), random_tokens(1, 300), random_tokens(2, 900)
    fields = {"ignore_eos": True, "n_probs": 3, "temperature": 0}
    sharers = [fields | {"prompt": [*system, *aside, *note, 50 + n], "id_slot": n} for n in (1, 2, 3)]
    with Server(*with_ngrams(SMOL), "--quantize", "q8_0") as server:
        server.json("/completion", fields | {"prompt": system + aside + note, "n_predict": 1, "id_slot": 0})
        with ExitStack() as stack:
            sockets = [stack.enter_context(post(server, "/completion", body | {"stream": True})) for body in sharers]
            answers = [stack.enter_context(response(each)) for each in sockets]
            wait_for_decoding(server, 3)
            shifted = server.json("/completion", fields | {"prompt": [*system, *note, 9], "n_predict": 4, "id_slot": 0})
            assert len(busy_slots(server)) == 3
            slots = server.json("/slots")
            count = 16 + max(slot["next_token"][0]["n_decoded"] for slot in slots)
            live = [list(islice(drawn_in(answer), count)) for answer in answers]
        assert shifted["approximate"] and shifted["timings"]["cache_n"] >= len(note)
        for body, drawn in zip(sharers, live, strict=True):
            assert drawn == sampled(server, body | fresh_salt() | UNDRAFTED | {"n_predict": count})[0]
