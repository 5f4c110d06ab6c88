"""Which models a router finds, and the settings that each gets."""

import pytest

from warmslot.errors import StartupError
from warmslot.flags.parsing import parse_flags
from warmslot.flags.presets import read_listings

PRESETS = """version = 1
; for all
[*]
c = 8192
temp = 0.5
override-kv = a=int:1

[owner/model:Q8_0]
LLAMA_ARG_CACHE_RAM = 0   ; none
  n-gpu-layers = 12
no-jinja = true
c = 4096
override-kv = b=int:2
hf-token = secret
load-on-startup = true

[custom]
model = /models/50%.gguf
alias = short
port = 1
chat-template-kwargs = {"a": "b=c"}
stop-timeout = 3
sleep-idle-seconds = 5
"""


def listed(*flags, **environment):
    flags = list(map(str, flags))
    return {each.name: each for each in read_listings(parse_flags(flags, environment)[0], flags, environment)}


def with_presets(tmp_path, text, *flags, **environment):
    (path := tmp_path / "models.ini").write_bytes(text.encode())
    return listed("--models-preset", path, *flags, **environment)


def test_a_folder_has_files_and_subfolders_with_one_model_each(tmp_path):
    files = (
        "a.gguf b-00001-of-00002.gguf b-00002-of-00002.gguf mmproj-a.gguf .a.gguf notes.txt lora/adapter_config.json"
    )
    for name in [*files.split(), "eye/m.gguf", "eye/mmproj-F32.gguf", "eye/mmproj-F16.gguf", "hf/config.json"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    found = {name: each.settings for name, each in listed("--models-dir", tmp_path).items()}
    paths = {name: each.source.model.removeprefix(str(tmp_path)) for name, each in found.items()}
    assert paths == {"a": "/a.gguf", "b": "/b-00001-of-00002.gguf", "eye": "/eye", "hf": "/hf"}
    assert [each.vision.mmproj for each in found.values()] == ["", "", f"{tmp_path}/eye/mmproj-F16.gguf", ""]
    eye = with_presets(tmp_path, "[eye]\nc = 100", "--models-dir", tmp_path)["eye"].settings
    assert eye == found["eye"].updated(context_tokens=100, models_preset=str(tmp_path / "models.ini"))


def test_flags_override_a_section_which_overrides_the_star_and_the_variables(tmp_path, caplog):
    found = with_presets(tmp_path, PRESETS, "--temp", "0.1", "-a", "all", LLAMA_ARG_CTX_SIZE="1", LLAMA_ARG_THREADS="3")
    hub, custom = found["owner/model:Q8_0"], found["custom"]
    assert len(found) == 2 and (hub.loads_on_startup, custom.loads_on_startup, custom.stop_timeout_s) == (
        True,
        False,
        3,
    )
    wanted = {"hf_repo": hub.name, "context_tokens": 4096, "cache_ram_mb": 0, "gpu_layers": 12, "jinja": False}
    wanted |= {"threads": 3, "sampling": {"temperature": 0.1}, "override_kv": (("b", 2),), "aliases": (hub.name,)}
    assert hub.settings.options().items() >= wanted.items()
    wanted = {"model": "/models/50%.gguf", "hf_repo": "", "context_tokens": 8192, "aliases": ("custom", "short")}
    wanted |= {"port": 8080, "chat_template_kwargs": {"a": "b=c"}, "sleep_idle_s": 5}
    assert custom.settings.options().items() >= wanted.items()
    assert caplog.messages == ["custom: ignoring port: it holds for the whole server"]
    assert "--ctx-size 4096" in " ".join(hub.arguments) and "secret" not in hub.arguments


def test_a_file_as_notepad_saves_it_gives_the_same(tmp_path):
    assert with_presets(tmp_path, "\ufeff" + PRESETS.replace("\n", "\r\n\r\n")) == with_presets(tmp_path, PRESETS)


def test_a_wrong_preset_fails_only_its_model(tmp_path):
    found = with_presets(tmp_path, "[a/good]\n[a/bad]\nctx-sise = 1\ntemp = warm\n[a/slow]\nstop-timeout = soon")
    assert not found["a/good"].fault and "soon" in found["a/slow"].fault
    assert "did you mean --ctx-size" in found["a/bad"].fault and "temp: " in found["a/bad"].fault


@pytest.mark.parametrize(("text", "cause"), [("[a]\n\njinja", "line 3 of"), ("version = 2", "version '2'")])
def test_a_wrong_file_stops_the_start(tmp_path, text, cause):
    with pytest.raises(StartupError, match=cause):
        with_presets(tmp_path, text)


def test_a_server_is_a_router_only_if_it_is_given_models_and_no_model(tmp_path):
    assert not parse_flags([], {})[0].router.is_router
    settings, notes = parse_flags(["-m", "a.gguf"], {"LLAMA_ARG_MODELS_DIR": str(tmp_path)})
    assert not settings.router.is_router and "a model is given" in notes[0]
