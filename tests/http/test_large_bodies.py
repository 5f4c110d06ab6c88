"""Large bodies and answers take another way than small ones, so as not to stall other streams."""

import asyncio
import base64
import gc
import json
import random
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.http.wire import HELLO
from warmslot.api.dialects.chat import ChatBody
from warmslot.api.dialects.native import NativeBody
from warmslot.api.http.bodies import SLICE_ITEMS, decode_body, encode_in_slices, has_long_field
from warmslot.api.http.workers import Workers
from warmslot.errors import InvalidRequestError
from warmslot.text import json_reader

pytestmark = pytest.mark.slow

PADDING = b" " * json_reader.SMALL_BYTES


def outcome(data, body_type):
    try:
        return repr(decode_body(data, body_type))  # which tells 1 from 1.0 and from True
    except InvalidRequestError as error:
        return error.args


@pytest.mark.parametrize(
    ("body_type", "data"),
    [
        (NativeBody, b'\xef\xbb\xbf{"prompt": ["\xc3\xa9", [1]], "temperature": 1, "stop": "a", "unknown": [{}]}'),
        (NativeBody, b'{"prompt": "a", "logit_bias": {"1": false, "b": 2}, "samplers": ["top_k"], "logprobs": true}'),
        (NativeBody, b'{"prompt": "a", "logit_bias": [[1, -1], ["b", false]], "seed": null}'),
        (NativeBody, b'{"prompt": "a", "top_k": "1"}'),
        (NativeBody, b'{"prompt": "a", "top_p": 2}'),
        (NativeBody, b'{"prompt": [1.0]}'),
        (NativeBody, b'{"prompt": "\xff"}'),
        (NativeBody, b'{"prompt": "a", "unknown": "\xff"}'),
        (NativeBody, b'{"prompt": "a"} x'),
        (NativeBody, b'{"x": ' + b"[" * 10**5),
        (ChatBody, json.dumps({"messages": HELLO, "chat_template_kwargs": {"a": [1e3, 10**30, None]}}).encode()),
        (ChatBody, b'{"messages": [{"content": "a"}]}'),
    ],
    ids=lambda value: value[:40].decode(errors="replace") if isinstance(value, bytes) else "",
)
def test_a_body_means_the_same_at_any_size_and_in_either_process(body_type, data, monkeypatch):
    assert outcome(data + PADDING, body_type) == outcome(data, body_type)
    monkeypatch.setattr(json_reader, "MAX_IN_PROCESS_COST", 0)
    assert outcome(data + PADDING, body_type) == outcome(data, body_type)


def photos():
    urls = [f"data:image/jpeg;base64,{base64.b64encode(random.Random(n).randbytes(2**22)).decode()}" for n in range(4)]
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}} for url in urls]}]


@pytest.mark.parametrize(
    ("make", "children"),
    [
        (photos, 0),
        (
            lambda: [{"role": "user", "content": 'Run `f([1, 2])`, say "voilà" 🙂 and then stop there.\n' * 40}] * 1500,
            0,
        ),
        (lambda: [[]] * 600_000, 1),
        (lambda: [10**3999] * 600, 1),
        (lambda: "a" * json_reader.MAX_IN_PROCESS_COST, 1),
        (lambda: "\n" * 2**22, 1),
        (lambda: "日" * 3 * 2**20, 1),
    ],
    ids=["photos", "a long chat", "many values", "long numbers", "a huge string", "many escapes", "non-ASCII text"],
)
def test_only_a_costly_body_starts_a_process(make, children, monkeypatch):
    started, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *args, **options: started.append(args) or start(*args, **options))
    data = json.dumps(value := make(), ensure_ascii=False).encode()
    assert len(data) > json_reader.SMALL_BYTES
    assert decode_body(bytearray(data), Any) == value
    assert len(started) == children


def test_other_threads_run_while_a_body_is_half_decoded():
    count = 10**6
    data = json.dumps([{"a": index + 1000} for index in range(count // 2)] + [0]).encode()
    before, seen = sys.getallocatedblocks(), []
    with ThreadPoolExecutor(1) as worker:
        decoding = worker.submit(decode_body, data, Any)
        while not decoding.done():
            seen.append(sys.getallocatedblocks() - before)
    assert len(decoding.result()) == count // 2 + 1
    assert any(count / 10 < blocks < max(seen) * 0.9 for blocks in seen)


async def test_the_collector_never_meets_a_huge_body_even_one_that_is_refused():
    collections, bodies = [], []

    class Body(list):
        pass

    def work():
        before = gc.get_stats()
        body = Body([] for _ in range(10**5))
        bodies.append(weakref.ref(body))
        collections.append(gc.get_stats() != before)
        raise InvalidRequestError("refused")

    workers = Workers()
    with pytest.raises(InvalidRequestError) as refusal:
        await asyncio.wait_for(workers.run(work, 2**25), 60)
    workers.close()
    assert refusal.value.__traceback__
    assert (collections, bodies[0](), gc.isenabled()) == ([False], None, True)


@pytest.mark.parametrize("length", [SLICE_ITEMS + 1, 2 * SLICE_ITEMS])
def test_a_long_answer_is_encoded_as_a_short_one_is(length):
    answer = {"text": ('é"\n🙂' * length)[:length], "none": None, "list": [{"id": [1]}] * length, "empty": []}
    assert has_long_field(answer)
    assert encode_in_slices(answer) == msgspec.json.encode(answer)


def test_a_long_text_comes_back_from_its_tokens(pinged):
    text = "€" * SLICE_ITEMS  # the slices of its tokens end within characters
    tokens = pinged.json("/tokenize", {"content": text})["tokens"]
    assert len(tokens) == 3 * SLICE_ITEMS
    assert pinged.json("/detokenize", {"tokens": tokens[:-1]}) == {"content": text[:-1] + "\ufffd"}


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(["\ud83d", "\ude00", "\\", "ud83d", "u", '"', "é", "🙂"])).map("".join), st.booleans())
def test_a_lone_surrogate_becomes_a_replacement_character_whether_escaped_or_not(text, is_escaped):
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    data = json.dumps({text: [text]}, ensure_ascii=is_escaped).encode(errors="surrogatepass")
    assert decode_body(data, Any) == {expected: [expected]}


def test_so_it_does_in_a_large_body_and_in_a_field_that_is_skipped():
    data = rb'{"prompt": "\uD83D cut \ud83d", "unknown": "\udc00"}'
    assert decode_body(data, NativeBody).prompt == decode_body(data + PADDING, NativeBody).prompt == "\ufffd cut \ufffd"
