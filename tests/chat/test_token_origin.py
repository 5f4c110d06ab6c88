"""Which message holds a token, under real templates."""

from dataclasses import replace

import pytest

from tests.chat.support import TOOLS, calling, render
from tests.scripted import write_chat_model
from warmslot.cache.hashes import common_prefix_length
from warmslot.chat.token_origin import find_token_origin
from warmslot.chat.turns import Conversation, Tool, Turn
from warmslot.loading.model import open_model
from warmslot.settings import Settings

CALL, RESULT = calling((TOOLS[0].name, {"path": "notes.txt"}))
TURNS = [
    Turn("system", f'Be brief, and use "{TOOLS[0].name}".'),
    Turn("user", "a"),
    Turn("assistant", "Yes, été."),
    Turn("user", "a"),
]
TURNS += [CALL, replace(RESULT, content='It says "hi".\nThe end.'), Turn("assistant", "Done."), Turn("user", "path")]
TURNS = [replace(turn, origin=f"messages[{index}]") for index, turn in enumerate(TURNS)]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = write_chat_model(tmp_path_factory.mktemp("model"), kept_tokens=None)
    return open_model(Settings.of(model=str(folder))).tokenizer


def origin_of_change(family, tokenizer, turns=TURNS, tools=TOOLS):
    prompts = [render(family, TURNS).prompt, render(family, turns, tools=tools).prompt]
    before, now = (tokenizer.encode(prompt, add_special=False) for prompt in prompts)
    texts = [[turn.content] for turn in turns]
    return find_token_origin(Conversation(turns, tools), texts, now, common_prefix_length(before, now), tokenizer)


def edited(index, **fields):
    return [replace(turn, **fields) if at == index else turn for at, turn in enumerate(TURNS)]


@pytest.mark.parametrize(
    ("index", "content"),
    [(0, "Be kind."), (1, "an"), (2, "Yes, étant."), (3, "b"), (5, "It is"), (6, "Done"), (7, "p")],
)
def test_an_edit_is_found_in_its_message(family, tokenizer, index, content):
    token = common_prefix_length(
        *(tokenizer.encode(text, add_special=False) for text in (content, TURNS[index].content))
    )
    assert origin_of_change(family, tokenizer, edited(index, content=content)) == (f"messages[{index}]", token)


def test_a_changed_call_or_tool_is_named(family, tokenizer):
    call = replace(CALL.calls[0], arguments={"path": "other.txt"})
    assert origin_of_change(family, tokenizer, edited(4, calls=(call,))) == ("messages[4]", None)
    tools = [TOOLS[0], Tool(TOOLS[1].function | {"description": "Something else."})]
    assert origin_of_change(family, tokenizer, tools=tools) == ("tools", None)
