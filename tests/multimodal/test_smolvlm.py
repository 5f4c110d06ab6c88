"""The real SmolVLM, through the official clients, with one tile for an image."""

import anthropic
import openai
import pytest
from PIL import Image, ImageDraw

from tests.multimodal.support import CAT, base64_of, url_of
from tests.server import Server, wait_until

pytestmark = pytest.mark.slow

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What is the colour and the shape of the object?"


@pytest.fixture(scope="module")
def server():
    with Server("-m", SMOLVLM, "-np", 1, "-c", 1024, "--image-max-tokens", 64, "--temp", 0) as server:
        yield server


def drawing(shape, colour):
    image = Image.new("RGB", (300, 300), "white")
    getattr(ImageDraw.Draw(image), shape)((60, 60, 240, 240), fill=colour)
    return image


def test_it_describes_images_and_encodes_each_once(server):
    circle, square = drawing("ellipse", "red"), drawing("rectangle", "blue")
    text = {"type": "text", "text": QUESTION}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as gpt:
        messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url_of(circle)}}, text]}]
        first = gpt.chat.completions.create(model="m", messages=messages, max_tokens=30)
        said = first.choices[0].message.content
        assert "red" in said.lower() and "circle" in said.lower()

        parts = [{"type": "input_image", "image_url": url_of(circle)}, {"type": "input_text", "text": QUESTION}]
        again = gpt.responses.create(model="m", input=[{"role": "user", "content": parts}], max_output_tokens=30)
        assert again.output_text == said
        assert again.usage.input_tokens_details.cached_tokens == first.usage.prompt_tokens - 1

    with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0) as claude:

        def asking(image):
            source = {"type": "base64", "media_type": "image/png", "data": base64_of(image)}
            return {"role": "user", "content": [{"type": "image", "source": source}, text]}

        history = [asking(circle), {"role": "assistant", "content": said}, {"role": "user", "content": "Thanks."}]
        later = claude.messages.create(model="m", messages=history, max_tokens=1)
        assert later.usage.cache_read_input_tokens >= first.usage.total_tokens - 1
        said = claude.messages.create(model="m", messages=[asking(square)], max_tokens=30).content[0].text
        assert "square" in said.lower()

    wait_until(lambda: sum("/v1/messages" in line for line in server.log) == 2)
    assert sum("encoded an image into 64 tokens" in line for line in server.log) == 2


def test_it_describes_a_photo(server):
    parts = [{"type": "image_url", "image_url": {"url": url_of(CAT.read_bytes())}}]
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "Which animal is this?"}]}]
    answer = server.json("/v1/chat/completions", {"messages": messages, "max_tokens": 20})
    assert "cat" in answer["choices"][0]["message"]["content"].lower()
