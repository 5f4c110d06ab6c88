"""What a server shifts and stores of chats with images, over HTTP."""

import pytest

from tests.multimodal.support import noise, url_of
from tests.multimodal.test_http import chat, drawn, message
from tests.server import Server

pytestmark = pytest.mark.slow

A, B = noise(32, 32), noise(32, 32, 1)
BEFORE, AFTER = "once upon a time " * 8, "the little story " * 8
CONTEXT_TOKENS = 256


@pytest.fixture(scope="module")
def server(folders, tmp_path_factory):
    flags = ["-np", 1, "-c", CONTEXT_TOKENS, "--cache-reuse", 4, "--context-shift", "--image-max-tokens", 4]
    flags += ["--slot-save-path", tmp_path_factory.mktemp("slots")]
    with Server("-m", folders["smol"], "-t", 1, *flags) as server:
        yield server
    assert not [line for line in server.log if "Traceback" in line]


def cached(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_text_is_shifted_and_a_chat_with_a_image_is_not(server):
    chat(server, message(BEFORE, "hello world", AFTER))
    assert chat(server, message(BEFORE, AFTER))["choices"][0]["approximate"]
    assert chat(server, message(BEFORE), max_tokens=CONTEXT_TOKENS)["usage"]["completion_tokens"] == CONTEXT_TOKENS

    chat(server, message(BEFORE, A, AFTER))
    other = chat(server, message(BEFORE, B, AFTER))
    assert drawn(other) == drawn(chat(server, message(BEFORE, B, AFTER), cache_salt="cold"))
    long = chat(server, message(BEFORE, A), max_tokens=CONTEXT_TOKENS)
    assert long["usage"]["total_tokens"] == CONTEXT_TOKENS and long["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize("saves_images", [False, True])
def test_the_disk_has_nothing_past_a_image_without_the_flag(folders, tmp_path, saves_images):
    flags = ["--kv-disk-dir", tmp_path / "kv", "--kv-cache-min-tokens", 1, "--trace", trace := tmp_path / "trace"]
    flags += ["--kv-cache-images"] * saves_images
    asked = message(BEFORE * 2, A, AFTER)
    image = {"role": "user", "content": [{"type": "input_image", "image_url": url_of(A)}]}
    with Server("-m", folders["qwen"], "-t", 1, "-np", 1, "-c", 1024, *flags) as server:
        first, start = chat(server, asked), cached(chat(server, message(BEFORE * 2, B, AFTER)))
        thinks = {"max_output_tokens": 3, "ignore_eos": True, "chat_template_kwargs": {"enable_thinking": True}}
        reasonings = [server.json("/v1/responses", {"input": each} | thinks)["output"][0] for each in ("hi", [image])]
        server.restart()
        again = chat(server, asked)
        assert drawn(again) == drawn(first)
        assert cached(again) > start + 16 if saves_images else 0 < cached(again) <= start

        def is_stored(reasoning):
            """A reply that is not stored is reported as lost."""
            trace.write_text("")
            items = [{"role": "user", "content": "hi"}, reasoning, {"role": "user", "content": "and"}]
            server.json("/v1/responses/input_tokens", {"input": items})
            return "reply_state_lost" not in trace.read_text()

        assert list(map(is_stored, reasonings)) == [True, saves_images]


def test_a_slot_file_ends_before_the_first_image(server):
    chat(server, asked := message(BEFORE, A, AFTER), cache_salt="file")
    start = cached(chat(server, message(BEFORE, B, AFTER), cache_salt="file"))
    body = {"filename": "chat", "cache_salt": "file"}
    assert server.json("/slots/0?action=save", body)["n_saved"] == start > 0
    assert server.json("/slots/0?action=restore", body)["n_restored"] == start
    assert drawn(chat(server, asked, cache_salt="file")) == drawn(chat(server, asked, cache_salt="cold"))
