"""The date that templates are given, and the built-in templates of --no-jinja."""

from datetime import date

import pytest

from tests.chat.support import QUESTION, renderer
from tests.families import real
from warmslot.chat.turns import Conversation, Turn
from warmslot.errors import StartupError
from warmslot.text.built_in_templates import template_source
from warmslot.text.template import ChatTemplate


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("llama3_1", "Today Date: 01 Mar 2031\n"),
        ("llama3_2", "Today Date: 01 Mar 2031\n"),
        ("gptoss", "Current date: 2031-03-01\n"),
        ("mistral_medium_3_5", "The current date is 2031-03-01."),
        ("mistral_medium_3_5", '"yesterday" is 2031-02-28)'),
    ],
)
def test_a_template_writes_the_day_of_the_request(name, written):
    prompt = renderer(real(name)).render(Conversation([Turn("user", "{today}")], day=date(2031, 3, 1))).prompt
    assert written in prompt
    assert prompt.count("{today}") == 1
    assert ChatTemplate(real(name)).shows_date


def test_the_day_is_today_unless_a_variable_says_otherwise():
    render = renderer(real("llama3_1")).render
    assert f"Today Date: {date.today():%d %b %Y}\n" in render(Conversation([QUESTION])).prompt
    assert "Today Date: never\n" in render(Conversation([QUESTION], variables={"date_string": "never"})).prompt
    assert not ChatTemplate(real("qwen3")).shows_date


# What llama_chat_apply_template of llama.cpp b9222 gives for the same sources and messages.
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "qwen3_8",
            "<|im_start|>system\n S <|im_end|>\n<|im_start|>user\n U <|im_end|>\n<|im_start|>assistant\n A <|im_end|>\n"
            "<|im_start|>tool\n T <|im_end|>\n<|im_start|>user\nV<|im_end|>\n<|im_start|>assistant\n",
        ),
        (
            "llama3_1",
            "".join(
                f"<|start_header_id|>{role}<|end_header_id|>\n\n{text}<|eot_id|>"
                for role, text in zip(("system", "user", "assistant", "tool", "user"), "SUATV", strict=True)
            )
            + "<|start_header_id|>assistant<|end_header_id|>\n\n",
        ),
        ("mistral_medium_3_5", "[SYSTEM_PROMPT]  S [/SYSTEM_PROMPT][INST]  U [/INST]  A </s>  T </s>[INST] V[/INST]"),
        ("mistral", " [INST]  S \n\n U  [/INST]  A </s> [INST]   T </s> [INST] V [/INST]"),
        ("llava_next", "[INST] <<SYS>>\n S \n<</SYS>>\n\n U  [/INST] A </s>[INST]  T </s>[INST] V [/INST]"),
        (
            "deepseek_r1_distill",
            " S \n\n<|User|> U <|Assistant|> A <|end\u2581of\u2581sentence|><|User|>V<|Assistant|>".replace(
                "|", "\uff5c"
            ),
        ),
        (
            "gptoss",
            "<|start|>system<|message|> S <|end|><|start|>user<|message|> U <|end|><|start|>assistant<|message|> A "
            "<|return|><|start|>tool<|message|> T <|end|><|start|>user<|message|>V<|end|><|start|>assistant",
        ),
        (
            "smolvlm",
            "<|im_start|> S \n\nUser:  U <end_of_utterance>\nAssistant:  A <end_of_utterance>\n"
            "Assistant:  T <end_of_utterance>\nUser: V<end_of_utterance>\nAssistant:",
        ),
    ],
)
def test_without_jinja_a_family_gets_its_built_in_template(name, expected):
    said = [("system", " S "), ("user", " U "), ("assistant", " A "), ("tool", " T "), ("user", "V")]
    template = ChatTemplate(template_source(None, real(name), jinja=False))
    assert template.render([{"role": role, "content": text} for role, text in said]) == expected


def test_an_unknown_family_stops_the_start_and_a_name_is_the_cure():
    with pytest.raises(StartupError, match=r"--no-jinja: .* give --chat-template one of chatml, .*llama3"):
        template_source(None, real("glm4moe"), jinja=False)
    named = template_source("llama3", real("glm4moe"), jinja=False)
    assert named == template_source(None, real("llama3"), jinja=False) == template_source("llama3", None, jinja=True)
