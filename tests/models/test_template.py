import codecs

import pytest
import transformers

from tests.models.support import edit_json, load, refusal
from tests.tiny_models import write_gguf
from warmslot.errors import InvalidRequestError
from warmslot.text.template import ChatTemplate

HELLO = [{"role": "user", "content": "hi"}]
EVERY_FEATURE = """{{ bos_token }}
{% set seen = namespace(turns=0) %}
{% for message in messages %}
    {% if message.role == 'system' %}
        {% continue %}
    {% elif message.role == 'assistant' %}
        {% generation %}
  {{ message.content | trim }}{{ eos_token }}
        {% endgeneration %}
    {% else %}
{{ message | tojson }} {{ message | tojson(indent=1) }}
    {% endif %}
    {% set seen.turns = seen.turns + 1 %}
    {% if seen.turns == 3 %}{% break %}{% endif %}
{% endfor %}
{{ tools is none }} {{ strftime_now('%Y') | length }} {{ mood }} {{ absent }}
{% if add_generation_prompt %}go{% endif %}
"""


@pytest.mark.parametrize("add_generation_prompt", [False, True])
def test_rendering_equals_transformers(original, add_generation_prompt):
    roles = ["system", "user", "assistant", "user", "assistant"]
    messages = [{"role": role, "content": f" <é & {{{{ {turn} }}}}>\r\n"} for turn, role in enumerate(roles)]
    expected = transformers.PreTrainedTokenizerFast.from_pretrained(original).apply_chat_template(
        messages, chat_template=EVERY_FEATURE, tokenize=False, add_generation_prompt=add_generation_prompt, mood="calm"
    )
    template = load(original, chat_template=EVERY_FEATURE).template
    assert (
        template.render(messages, add_generation_prompt=add_generation_prompt, variables={"mood": "calm"}) == expected
    )


def test_a_render_that_takes_too_long_is_refused(monkeypatch):
    monkeypatch.setattr("warmslot.text.template.MAX_RENDER_S", 0.01)
    endless = ChatTemplate("{% for i in range(99999) %}{% for j in range(99999) %}x{% endfor %}{% endfor %}")
    with pytest.raises(InvalidRequestError, match="it takes over"):
        endless.render([])


def test_a_template_may_change_its_own_lists_and_its_copies():
    template = ChatTemplate(
        "{% set ns = namespace(seen=[]) %}{% set rest = messages[:] %}{% set _ = ns.seen.append(rest.pop().content) %}"
        "{% set _ = ns.seen.extend(ns.seen | map('upper')) %}{{ ns.seen }} {{ rest }} {{ messages | length }}"
    )
    assert [template.render(HELLO) for _ in range(2)] == ["['hi', 'HI'] [] 1"] * 2


@pytest.mark.parametrize(
    "change",
    [
        "messages.pop()",
        "messages['pop']()",
        "(messages | attr('pop'))()",
        "messages[:][0].parts.append(1)",
        "messages[0].update(role='system')",
        "own.lists[0].extend([1])",
        "(own.values() | first).pop()",
    ],
)
def test_a_template_cannot_change_what_it_is_given(change):
    messages, variables = [{"parts": []}], {"own": {"lists": [[]]}}
    with pytest.raises(InvalidRequestError, match="unsafe"):
        ChatTemplate(f"{{{{ {change} }}}}").render(messages, variables=variables)
    assert (messages, variables) == ([{"parts": []}], {"own": {"lists": [[]]}})


@pytest.mark.parametrize("growth", ["append(1)", "extend(items)", "insert(items | length, 1)"])
def test_a_loop_that_grows_its_own_list_is_refused(growth):
    endless = f"{{% set items = [1] * 99990 %}}{{% for _ in items %}}{{% set _ = items.{growth} %}}{{% endfor %}}"
    with pytest.raises(InvalidRequestError, match="grows to over 100000 items"):
        ChatTemplate(endless).render([])


def test_where_the_template_comes_from(folder, tmp_path):
    def rendered(path=folder, **settings):
        return load(path, **settings).template.render(HELLO)

    chatml = "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
    config = folder / "tokenizer_config.json"
    assert rendered(write_gguf(folder, tmp_path / "a.gguf", metadata={"tokenizer.chat_template": "inside"})) == "inside"
    edit_json(config, remove=["chat_template"])
    assert rendered() == chatml
    edit_json(config, chat_template=[{"name": name, "template": name} for name in ("tool_use", "default")])
    assert rendered() == "default"
    (folder / "chat_template.jinja").write_text("file")
    assert rendered() == "file"
    assert rendered(chat_template="{{ 'given' }}") == "given"
    assert rendered(chat_template="chatml") == chatml
    (folder / "chat_template.jinja").write_text("{{ '<|im_start|>' }}its own")
    assert rendered(jinja=False) == chatml


def test_files_with_a_bom_and_crlf_read_the_same(folder):
    def summary():
        model = load(folder)
        return model.weights.spec, model.template.source, model.encode_chat(model.template.render(HELLO))

    (folder / "chat_template.jinja").write_text(EVERY_FEATURE)
    expected = summary()
    for path in (*folder.glob("*.json"), folder / "chat_template.jinja"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert summary() == expected


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("llama9", "'llama9' is not built in"),
        ("\n{% if messages %}", "line 2"),
        ("{{ messages | nonsense }}", "nonsense"),
        ("{% break %}", "'break' outside loop"),
        ("{{ no.such.thing }}", "'no' is undefined"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_broken_template_stops_the_start(original, source, cause):
    assert cause in refusal(original, chat_template=source)


def test_a_template_may_reject_messages(original):
    source = "{{ messages[0].content + '' if messages[0].role == 'system' else raise_exception('no system') }}"
    template = load(original, chat_template=source).template
    with pytest.raises(InvalidRequestError, match="rejects these messages: no system"):
        template.render(HELLO)
    with pytest.raises(InvalidRequestError, match="cannot render"):
        template.render([{"role": "system", "content": None}])


def test_variables_cannot_replace_the_conversation():
    variables = {"messages": [], "add_generation_prompt": False, "self": 1}
    template = ChatTemplate("{{ messages[0].content }} {{ add_generation_prompt }}")
    assert template.render(HELLO, variables=variables) == "hi True"
