"""What requests become, where no answer would show it."""

import gc
import itertools
import math
import shutil
import weakref
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock

import msgspec
import pytest

from tests.tiny_models import write_gguf
from warmslot.actors.supervision.output_stream import OutputStream
from warmslot.api.app_state import AppState
from warmslot.api.dialects.chat import ChatCompletionsWriter
from warmslot.api.dialects.chat_body import ChatBody, to_request
from warmslot.api.http.tenants import accepted_key, tenant_of
from warmslot.api.pipeline.generation import _stream
from warmslot.api.pipeline.request import MAX_UNSTREAMED_SHIFTED_TOKENS
from warmslot.kernels.interface import EngineLimits
from warmslot.loading.model import open_model
from warmslot.requests import ContextShift, EngineOutput
from warmslot.settings import DiskSettings, Settings

DISK = DiskSettings(folder="anywhere")
PLAIN = "{% for m in messages %}{{ m.role }} says {{ m.content | trim }}. {% endfor %}"
SYSTEM_IN_LAST_TURN = (
    "{% for m in messages[1:] %}[{% if loop.last %}{{ messages[0].content }}: {% endif %}{{ m.content }}]{% endfor %}"
)


def chat(*turns):
    roles = {"s": "system", "u": "user", "a": "assistant"}
    return [{"role": roles[turn[0]], "content": turn[2:]} for turn in turns]


def writer_for(tiny_model, body, **settings):
    settings = Settings.of(model=str(tiny_model), **settings)
    runtime = SimpleNamespace(new_request_id=itertools.count().__next__)
    app = AppState(settings, open_model(settings), EngineLimits(512, 2, 2048, 32), runtime)
    body = msgspec.convert({"messages": chat("u hi")} | body, ChatBody)
    return ChatCompletionsWriter(to_request(app, b"", body).render().tokenise())


@pytest.mark.parametrize(
    ("template", "messages", "shared"),
    [
        (None, chat("s rules", "u hello"), "<|im_start|>system\nrules<|im_end|>\n<|im_start|>user\n"),
        (None, chat("u files", "u 0 or 1", "a 1", "u why"), "<|im_start|>user\nfiles<|im_end|>\n<|im_start|>user\n"),
        (None, chat("s rules", "a hello", "u hello"), ""),
        (PLAIN, chat("s rules", "u  0", "a yes", "u more"), "system says rules. user says "),
        (SYSTEM_IN_LAST_TURN, chat("s rules", "u X"), "[rules: "),
        (SYSTEM_IN_LAST_TURN, chat("s rules", "u X", "a Y", "u Z"), "["),
        ("{{ raise_exception('no') if messages | length < 2 else 'yes' }}", chat("u X", "a Y", "u Z"), ""),
    ],
)
async def test_the_anchor_is_where_the_opening_question_begins(tiny_model, template, messages, shared):
    writer = writer_for(tiny_model, {"messages": messages}, chat_template=template, disk=DISK)
    (request,) = await writer.request.engine_requests()
    assert writer.app.model.tokenizer.decode(request.prompt[: request.anchor_tokens]) == shared


@pytest.mark.parametrize(
    ("settings", "body", "max_tokens", "shift"),
    [
        ({"context_shift": False}, {"n_keep": 5}, -1, None),
        ({"keep_tokens": 7}, {"stream": True}, -1, ContextShift(7, 0)),
        ({"keep_tokens": 7}, {"n_keep": -1, "n_discard": 3, "max_tokens": 9}, 9, ContextShift(2, 3)),
        ({}, {}, MAX_UNSTREAMED_SHIFTED_TOKENS, ContextShift(0, 0)),
        ({"max_tokens": -2}, {}, -1, None),
        ({"max_tokens": -2}, {"max_tokens": 9}, 9, ContextShift(0, 0)),
    ],
)
async def test_how_a_reply_meets_the_end_of_its_context(tiny_model, settings, body, max_tokens, shift):
    settings = {"context_shift": True, "chat_template": "{{ 12 }}"} | settings
    (request,) = await writer_for(tiny_model, body, **settings).request.engine_requests()
    assert (request.max_tokens, request.context_shift) == (max_tokens, shift)


@pytest.mark.parametrize(("body", "tokens"), [({}, 256), ({"n_cache_reuse": 0}, 0), ({"cache_prompt": False}, 0)])
async def test_a_request_can_decline_cache_reuse(tiny_model, body, tokens):
    (request,) = await writer_for(tiny_model, body, cache_reuse=256).request.engine_requests()
    assert request.cache_reuse == tokens


async def test_a_prompt_is_not_called_cached_because_a_later_choice_computed_it(tiny_model):
    writer = writer_for(tiny_model, {"n": 2}, chat_template="{{ 12345 }}")
    writer.add_choices(await writer.request.engine_requests())
    for choice, cached_tokens in zip(writer.choices, (4, 1), strict=True):
        choice.advance(EngineOutput(choice.request.id, 0, cached_tokens, 5, 1.0, 0.0, 70, None, (), "limit"))
    assert writer.usage()["prompt_tokens_details"] == {"cached_tokens": 1}
    assert ((timings := writer.measures()["timings"])["cache_n"], timings["prompt_n"]) == (1, 4)


async def answered(writer):
    """Takes the writer's one choice through two tokens."""
    writer.add_choices(await writer.request.engine_requests())
    outputs, ctx = (
        OutputStream([0], MagicMock(), MagicMock()),
        SimpleNamespace(send_events=AsyncMock(), interruption=None),
    )
    for token, finish in (70, None), (71, "limit"):
        outputs.deliver(EngineOutput(0, 0, 0, 5, 1.0, 0.0, token, None, (), finish))
    await _stream(outputs, writer, ctx, SimpleNamespace(record=lambda event: None))
    return writer.choices[0]


@pytest.mark.parametrize("stream", [False, True])
async def test_only_an_unstreamed_response_keeps_its_events(tiny_model, stream):
    choice = await answered(writer := writer_for(tiny_model, {"stream": stream}))
    assert (list(choice.token_ids), len(writer.events[choice])) == ([70, 71], 0 if stream else 2)


async def test_an_unstreamed_reply_is_freed_without_the_collector(tiny_model, request):
    gc.disable()
    request.addfinalizer(gc.enable)
    choice = weakref.ref(await answered(writer_for(tiny_model, {})))
    assert choice() is None


def test_no_two_pairs_of_key_and_salt_are_one_tenant():
    parts = ["", "a", "b", "ab", "a\0", "\0b", "é", "\udce9"]
    assert len({tenant_of(*pair) for pair in itertools.product(parts, parts)}) == len(parts) ** 2


def test_only_an_accepted_key_names_the_tenant():
    assert accepted_key({"Authorization": "Bearer wrong", "X-Api-Key": "b"}, ["a", "b"]) == "b"
    assert accepted_key({"Authorization": "Bearer a"}, []) == ""


@pytest.mark.parametrize("source", ["folder", "gguf"])
async def test_tokens_that_the_models_files_suppress_are_banned_whatever_the_bias(tiny_model, tmp_path, source):
    if source == "gguf":
        model = write_gguf(tiny_model, tmp_path / "m.gguf", metadata={"tokenizer.ggml.suppress_tokens": [7, 9999]})
    else:
        model = shutil.copytree(tiny_model, tmp_path / "model")
        (model / "generation_config.json").write_text('{"suppress_tokens": [7, 9999]}')
    (request,) = await writer_for(model, {"logit_bias": {"7": 100}}).request.engine_requests()
    assert request.sampling.logit_bias == ((7, 100), (7, -math.inf))
