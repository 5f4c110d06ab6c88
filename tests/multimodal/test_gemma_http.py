"""Gemma's images through a real server, and a step that outlasts the device's timeout."""

import asyncio
import socket

import openai
import pytest

from tests.multimodal.gemma_models import TOKENS, write_gemma, write_gemma_projector, write_text_half
from tests.multimodal.support import noise, url_of
from tests.multimodal.test_http import chat, drawn, message
from tests.server import Server
from warmslot.actors.transport.token_socket import DeviceEnd, FrontEnd
from warmslot.engine.messages import RequestFailure


@pytest.mark.slow
def test_gguf_files_through_the_official_client(tmp_path):
    folder, image = write_gemma(tmp_path / "model", "gemma4_moe"), noise(64, 48)
    files = ["-m", write_text_half(folder, tmp_path / "m.gguf"), "--image-max-tokens", TOKENS]
    files += ["--mmproj", write_gemma_projector(folder, "gemma4_moe", tmp_path / "p.gguf")]
    with Server(*files, "-t", 1, "-np", 2, "-c", 1024, "-ub", 8) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        asked = [{"type": "input_text", "text": "hello"}, {"type": "input_image", "image_url": url_of(image)}]
        usage = client.responses.create(
            model="m", input=[{"role": "user", "content": asked}], max_output_tokens=4
        ).usage
        turns = message("hello", image), {"role": "assistant", "content": "the story"}, message(image, "and this")
        warm, cold = chat(server, *turns), chat(server, *turns, cache_prompt=False)
        turned = chat(server, *turns[:2], message(image.rotate(180), "and this"))
    assert usage.input_tokens > warm["usage"]["prompt_tokens_details"]["cached_tokens"] > 9 * 7
    assert drawn(warm) == drawn(cold) != drawn(turned)
    assert not [line for line in server.log if "Traceback" in line]


@pytest.mark.asyncio
async def test_an_announced_step_excuses_the_devices_silence_until_it_ends():
    (ours, theirs), heard = socket.socketpair(), asyncio.Queue()
    _, front_end = await asyncio.get_running_loop().create_connection(
        lambda: FrontEnd(lambda news, _: heard.put_nowait(news)), sock=ours
    )

    async def overdue_after(tokens, pings):
        device.announce_long_step(tokens)
        device.queue_news(RequestFailure(1, "", True))  # it arrives after the announcement
        device.exchange(wait=False)
        await heard.get()
        for _ in range(1 + pings):  # the first finds that the device has just been heard
            front_end.ping()
        return front_end.overdue_pings

    with theirs:
        device = DeviceEnd(theirs)
        async with asyncio.timeout(30):
            assert [await overdue_after(tokens, 100) for tokens in (256, 70, 0)] == [-156, 30, 100]
    front_end.close()
