"""A chat's way from its parts to its tokens, without a server."""

import pytest

from tests.families import TEMPLATES
from tests.multimodal.support import images_of, noise, prompt_of, url_of
from warmslot.api.pipeline import images
from warmslot.api.pipeline.images import ImageInputs
from warmslot.api.pipeline.prompts import Prompt
from warmslot.chat.content import PartsTemplate
from warmslot.chat.renderer import ChatRenderer
from warmslot.chat.turns import Call, Conversation, Tool, Turn
from warmslot.errors import InvalidRequestError
from warmslot.loading.model import open_model
from warmslot.multimodal import pixels
from warmslot.settings import Settings
from warmslot.text.escaping import Escaper
from warmslot.text.template import CHATML

SMOL = (TEMPLATES / "smolvlm.jinja").read_text()


def pieces(template, *turns, **fields):
    renderer = ChatRenderer(template, Escaper({}), Settings())
    return template.split(renderer.render(Conversation(list(turns), **fields)).prompt)


@pytest.mark.parametrize("marker", ["", "<image>"])
@pytest.mark.parametrize("reply", ["Red", " Red"])
def test_a_template_that_takes_only_parts_shows_text(marker, reply):
    template, turns = PartsTemplate(SMOL, marker), [Turn("user", "Hi"), Turn("assistant", reply)]
    opening = "<|im_start|>User: Hi<end_of_utterance>\nAssistant: Red"
    assert pieces(template, *turns, continues="content") == [opening]
    assert pieces(template, *turns, Turn("user", "So?"))[0].startswith(f"{opening}<end_of_utterance>\nUser: So?")


def test_a_template_without_parts_or_tools_shows_a_results_image_after_a_replayed_reply():
    for template in (PartsTemplate(CHATML, "<image>"), PartsTemplate(SMOL, "<image>")):
        call = Turn("assistant", calls=(Call("c", "look", {}),), generated="as it was sampled")
        turns = [
            Turn("user", f"<image>{template.placeholder(0)}"),
            call,
            Turn("tool", template.placeholder(1), call_id="c"),
        ]
        first, zero, between, one, _ = pieces(template, *turns, tools=[Tool({"name": "look"})])
        assert (zero, one) == (0, 1) and first.endswith("<image>")
        assert "as it was sampled" in between and between.endswith("<tool_response>\n")


def test_a_placeholder_never_reaches_a_client():
    template = PartsTemplate("{{ raise_exception(messages[0].content) }}", "<image>")
    with pytest.raises(InvalidRequestError, match=r"messages: a<image>b$"):
        template.render([{"role": "user", "content": f"a{template.placeholder(0)}b"}])
    template = PartsTemplate("{{ messages[0].content | string | replace('<image>', '') }}", "<image>")
    with pytest.raises(InvalidRequestError, match="cannot show an image"):
        pieces(template, Turn("user", template.placeholder(0)))


def test_an_image_that_the_template_drops_is_refused(folders):
    model = open_model(Settings.of(model=str(folders["smol"]), chat_template="{{ 'hello' }}"))
    with pytest.raises(InvalidRequestError, match="leaves out the image"):
        prompt_of(model, noise(8, 8))


def test_a_server_that_could_see_says_why_it_does_not(folders):
    image_inputs = ImageInputs(None, open_model(Settings.of(model=str(folders["smol"]), uses_vision=False)), b"")
    with pytest.raises(InvalidRequestError, match="reads no images: it was started with --no-mmproj"):
        image_inputs.image("data:", "image", "content[0]", is_settled=False)
    assert image_inputs.image("data:", "image", "content[0]", is_settled=True).startswith("[image omitted")


async def test_a_history_is_decoded_once_for_each_tenant_and_is_bounded(model, monkeypatch):
    examined, examine = [], pixels.examine
    monkeypatch.setattr(pixels, "examine", lambda *arguments: examined.append(1) or examine(*arguments))
    shared = images_of(model)

    async def turn(count, tenant=b""):
        image_inputs = ImageInputs(shared, model, tenant)
        for n in range(count):
            image_inputs.image(url_of(noise(20, 20, n)), "image", f"content[{n}]", is_settled=False)
        return await image_inputs.filled(Prompt([5, ~0, 6, *range(~1, ~count, -1), 7], anchor_tokens=3), 4096)

    first, second = await turn(2), await turn(3)
    assert len(examined) == 3 and second.images[:2] == first.images
    assert second.tokens[: second.anchor_tokens] == [*first.tokens[: first.images[0].end], 6]
    assert await turn(2, b"other") == first and len(examined) == 5
    monkeypatch.setattr(images, "MAX_DATA_BYTES", sum(len(image.data) for image in first.images))
    with pytest.raises(InvalidRequestError, match=r"content\[2\]: a request's images may have"):
        await turn(3)
