import math
import pickle
import re
from collections import Counter
from dataclasses import is_dataclass
from pathlib import Path

import pytest

from warmslot.errors import StartupError
from warmslot.flags.foreign import IGNORED, REFUSED
from warmslot.flags.options import HISTORY_KEY, OPTIONS, RERANK_KEY
from warmslot.flags.parsing import FLAGS, parse_flags
from warmslot.flags.sampling import SAMPLING
from warmslot.flags.usage import describe, serve_help
from warmslot.kernels.kv_format import KvFormat
from warmslot.requests import SamplingParams
from warmslot.settings import Assignment, BatchSettings, DiskSettings, DraftSettings, HttpSettings, Settings

DOC = (Path(__file__).parents[2] / "docs/reference/flags.md").read_text(encoding="utf-8")


def settings(line="", **environment):
    return parse_flags(line.split(), environment)[0]


def test_no_flags_serve_the_default_model_on_8080():
    assert parse_flags([], {}) == (Settings.of(model="ibm-granite/granite-4.0-350m"), [])
    assert (settings().http.hosts, settings().http.port) == (("127.0.0.1",), 8080)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-m a.gguf -m b.gguf", {"model": "b.gguf"}),
        ("-hf u/r:Q8_0 -hff f -hft t", {"model": "", "hf_repo": "u/r:Q8_0", "hf_file": "f", "hf_token": "t"}),
        ("--quantize Q4_0 --offline", {"quantize": "q4_0", "offline": True}),
        ("-a x,y --alias z", {"aliases": ("x", "y", "z")}),
        ("--host :: --port=0 -to 5 -v", {"hosts": ("::",), "port": 0, "timeout_s": 5, "verbose": True}),
        ("--ctx_size 4096 -n 9 -t 3", {"context_tokens": 4096, "max_tokens": 9, "threads": 3}),
        ("-n -1 -t -1", {"max_tokens": -1, "threads": 0}),
        ("-cram -1 --no-cache-idle-slots", {"cache_ram_mb": -1, "cache_idle_slots": False}),
        ("--cache-reuse 256 --context-shift --keep -1", {"cache_reuse": 256, "context_shift": True, "keep_tokens": -1}),
        ("--slot-save-path .", {"slot_save_path": str(Path.cwd())}),
        ("--kv-disk-dir ~/kv --kv-disk-space-mb 9", {"disk": DiskSettings(str(Path.home() / "kv"), 9)}),
        (
            "--kv-cache-min-tokens 2 --kv-cache-cold-max-tokens 3 --kv-cache-continued-interval-tokens 4"
            " --kv-cache-boundary-trim-tokens 5 --kv-cache-boundary-align-tokens 0",
            {"disk": DiskSettings("", None, 2, 3, 4, 5, 1)},
        ),
        ("--no-jinja --skip-chat-parsing", {"jinja": False, "parses_chat": False}),
        ("--jinja --skip-chat-parsing --no-skip-chat-parsing", {"jinja": True, "parses_chat": True}),
        ("--embeddings", {"embeddings": True}),
        ("--host 127.0.0.1,[::1],::1,~/a.sock", {"hosts": ("127.0.0.1", "::1", f"{Path.home()}/a.sock")}),
        ("--allowed-hosts a.test,*.b.test --allowed-hosts c", {"allowed_hosts": ("a.test", "*.b.test", "c")}),
        ("-np -1", {"slots": 4, "kv_unified": True}),
        ("-np 4", {"slots": 4, "kv_unified": False}),
        ("-kvu -np 2", {"slots": 2, "kv_unified": True}),
        ("--no-kv-unified", {"slots": 4, "kv_unified": False}),
        ("-b 100", {"batch_tokens": 100}),
        ("-ub 4096", {"batch_tokens": 2048, "ubatch_tokens": 4096}),
        ("--device cuda --fast-prefill", {"device": "cuda", "gpus": (), "fast_prefill": True}),
        ("-dev CUDA1 -ngl 20", {"device": "cuda", "gpus": (1,), "gpu_layers": 20}),
        ("-dev none -ngl all", {"device": "cpu"}),
        ("-dev CUDA0 -ngl 0", {"device": "cpu"}),
        ("-ngl auto", {"device": "auto", "gpu_layers": 0}),
        ("-sps 0.5 --no-slots", {"slot_prompt_similarity": 0.5, "slots_endpoint": False}),
        ("--cache-prompt --no_cache_prompt", {"cache_prompt": False}),
        ("--api-key=a_b=,c --api-key d", {"api_keys": ("a_b=", "c", "d")}),
        ('--chat-template chatml --chat-template-kwargs {"a":1}', {"chat_template_kwargs": {"a": 1}}),
        ("--temp 0 -s -1 --ignore-eos", {"sampling": {"temperature": 0, "seed": -1, "ignore_eos": True}}),
        ("--samplers top-k;temp", {"sampling": {"samplers": ("top_k", "temperature")}}),
        ("--sampler-seq mt", {"sampling": {"samplers": ("min_p", "temperature")}}),
        ("-l 5+1.5 -l 6-inf", {"sampling": {"logit_bias": ((5, 1.5), (6, -math.inf))}}),
        (r"--dry-sequence-breaker \n --dry-sequence-breaker -", {"sampling": {"dry_sequence_breakers": ("\n", "-")}}),
        ("--dry-sequence-breaker : --dry-sequence-breaker none", {"sampling": {"dry_sequence_breakers": ()}}),
        ("--dry-sequence-breaker none --dry-base 0.5", {"sampling": {"dry_sequence_breakers": ()}}),
    ],
)
def test_flags_reach_the_settings(line, expected):
    parsed = settings(line)
    assert {name: parsed.options()[name] for name in expected} == expected


def leaves(value, path):
    if not is_dataclass(value):
        return [path]
    return [leaf for name, inner in vars(value).items() for leaf in leaves(inner, f"{path}.{name}")]


def test_each_option_names_one_field_and_each_field_has_an_option():
    options = {name: value for name, value in Settings().options().items() if name not in Settings().groups()}
    fields = [leaf for name, value in options.items() for leaf in leaves(value, name)]
    without_flags = {*vars(Assignment()), "draft.kv_format.tail_tokens", "draft.kv_format.tail_type"}
    derived = {"gpus", "sampling", "shifts_kv"}
    keys = {option.key for option in OPTIONS if option not in SAMPLING}
    assert sorted(keys - {HISTORY_KEY, RERANK_KEY} | without_flags | derived) == sorted(fields)
    assert {option.key for option in SAMPLING} <= vars(SamplingParams()).keys()


def test_a_bare_name_belongs_to_one_group():
    names = [name for group in (Settings(), *Settings().groups().values()) for name in vars(group)]
    assert [name for name, count in Counter(names).items() if count > 1] == []
    assert Settings.of(port=1, slots=2, verbose=True) == Settings(
        http=HttpSettings(port=1), batch=BatchSettings(slots=2), verbose=True
    )
    with pytest.raises(TypeError, match="prot"):
        Settings.of(prot=1)


def test_a_device_gets_no_secret_and_no_group_of_the_front_end():
    sent = settings("--api-key secret --hf-token secret -np 2").for_device()
    assert sent.batch.slots == 2 and not hasattr(sent, "http") and b"secret" not in pickle.dumps(sent)


def test_help_takes_its_defaults_from_the_settings(monkeypatch):
    changed = Settings.of(port=1234, hosts=("a", "b"), max_tokens=77, jinja=False, offline=True)
    monkeypatch.setattr("warmslot.flags.usage.Settings", lambda: changed)
    helps = {option.long_name: describe(option) for option in OPTIONS}
    flags = "--port", "--host", "--predict", "--jinja", "--offline"
    defaults = [helps[flag].partition("(default: ")[2] for flag in flags]
    assert defaults == ["1234)", "a,b)", "77, any)", "", "on)"]


def test_every_sampling_field_of_llama_servers_command_line_has_a_flag():
    assert set(vars(SamplingParams())) - {option.key for option in OPTIONS} == {"min_keep"}


def test_variables_mean_the_same_as_flags():
    assert settings(
        LLAMA_ARG_MODEL="m",
        LLAMA_ARG_N_PARALLEL="2",
        LLAMA_ARG_KV_UNIFIED="true",
        LLAMA_ARG_UBATCH="64",
        LLAMA_ARG_N_PREDICT="7",
        LLAMA_ARG_ENDPOINT_SLOTS="0",
        LLAMA_ARG_NO_CACHE_PROMPT="1",
        LLAMA_ARG_TOP_K="3",
        LLAMA_ARG_HOST="",
        LLAMA_ARG_DEVICE="none",
        LLAMA_ARG_CACHE_RAM="0",
        LLAMA_ARG_CONTEXT_SHIFT="1",
        LLAMA_ARG_KV_DISK_DIR="kv",
        LLAMA_API_KEY="k",
        LLAMA_CHAT_TEMPLATE_KWARGS='{"a":1}',
    ) == settings(
        '-m m -np 2 -kvu -ub 64 -n 7 --no-slots --no-cache-prompt --top-k 3 --api-key k --chat-template-kwargs {"a":1}'
        " --device cpu -cram 0 --context-shift --kv-disk-dir kv"
    )


@pytest.mark.parametrize(
    ("line", "environment"),
    [
        ("--port 1", {"LLAMA_ARG_PORT": "not even a number"}),
        ("--cache-prompt", {"LLAMA_ARG_NO_CACHE_PROMPT": "1"}),
        ("--api-key new", {"LLAMA_API_KEY": "old"}),
        ("-m file.gguf", {"LLAMA_ARG_HF_REPO": "u/r", "LLAMA_ARG_HF_FILE": "f"}),
        ("-hf u/r", {"LLAMA_ARG_MODEL": "file.gguf"}),
        ("-ctk f16", {"LLAMA_ARG_CACHE_TYPE_K": "q8_0"}),
    ],
)
def test_the_command_line_beats_the_environment(line, environment):
    assert settings(line, **environment) == settings(line)


@pytest.mark.parametrize("variable", ["LLAMA_API_KEY", "LLAMA_ARG_API_KEY"])
def test_either_name_of_the_key_variable_protects_the_server(variable):
    assert settings(**{variable: "a,b"}).http.api_keys == ("a", "b")


@pytest.mark.parametrize("variable", ["LLAMA_API_KEY", "LLAMA_ARG_API_KEY", "LLAMA_ARG_API_KEY_FILE"])
@pytest.mark.parametrize("value", ["", " ", ",", '""'])
def test_a_key_variable_without_a_key_never_starts_an_open_server(variable, value):
    with pytest.raises(StartupError, match=f"^{variable}: (the value is empty|cannot read)"):
        settings(**{variable: value})


def test_an_empty_key_variable_is_harmless_beside_a_key():
    assert settings("--api-key k", LLAMA_API_KEY="", LLAMA_ARG_API_KEY_FILE="").http.api_keys == ("k",)


def test_reasoning_preserve_sets_the_variables_that_templates_read():
    kept = settings("--reasoning-preserve").template.chat_template_kwargs
    assert [name for name in kept if kept[name]] == ["preserve_thinking"] and kept["clear_thinking"] is False
    assert settings("--no-reasoning-preserve").template.chat_template_kwargs == {name: not kept[name] for name in kept}
    overridden = settings('--chat-template-kwargs {"clear_thinking":true} --reasoning-preserve')
    assert overridden.template.chat_template_kwargs == kept | {"clear_thinking": True}


def test_a_variable_that_no_flag_has_is_named_without_its_value():
    unknown = {"LLAMA_API_KEYS": "secret", "LLAMA_ARG_CTX": "secret", "LLAMA_ARG_NO_PORT": "secret"}
    parsed, notes = parse_flags([], unknown | {"LLAMA_ARG_SEED": "", "LLAMA_ARG_NO_KV_UNIFIED": "1", "HOME": "/"})
    assert parsed == settings("--no-kv-unified")
    assert [note.partition(":")[0] for note in notes] == [f"ignoring {name!r}" for name in unknown]
    assert "secret" not in "".join(notes)


@pytest.mark.parametrize(
    ("line", "meaning", "note"),
    [
        ("-ctk q5_1", "-ctk q8_0", "taking -ctk 'q5_1' as --cache-type-k q8_0"),
        ("-ot .ffn_.*_exps.=CPU", "--cpu-moe", "taking -ot '.ffn_.*_exps.=CPU' as --cpu-moe"),
        (r"-ot blk\.([0-9]|1[01])\.ffn_.*_exps=CPU", "--n-cpu-moe 12", "as --n-cpu-moe 12"),
        *(
            (f"-ot {other}", "", "ignoring -ot")
            for other in ("ffn_(up|down)_exps=CPU", "exps=CUDA0", "ffn=CPU", "(=CPU")
        ),
        (r"-ot blk\.[5-9]\..*exps=CPU", "", "ignoring -ot"),
    ],
)
def test_stand_ins(line, meaning, note):
    parsed, (found,) = parse_flags(line.split(), {})
    assert parsed == settings(meaning) and note in found


def test_the_flags_of_routes_and_media_that_are_not_served_stop_no_start():
    parsed, notes = parse_flags(["--props", "--tts-lang", "en"], {"LLAMA_ARG_VIDEO_FPS": "2"})
    assert parsed == settings() and len(notes) == 3


def test_each_ignored_flag_gives_one_line_and_changes_nothing():
    line = "-fa -cb -mg 0 --flash-attn on --mlock --no-mmap --log-disable"
    parsed, notes = parse_flags(line.split(), {"LLAMA_ARG_THREADS_HTTP": "2"})
    assert parsed == settings()
    named = [re.match(r"ignoring (\S+): \w", note)[1] for note in notes]
    assert " ".join(named) == "LLAMA_ARG_THREADS_HTTP --flash-attn -cb -mg --mlock --no-mmap --log-disable"


@pytest.mark.parametrize(
    "line",
    [
        "--mmproj-url p.gguf",
        "--no-escape",
        "--control-vector-layer-range 1 2",
    ],
)
def test_a_flag_that_would_change_results_is_refused_by_name(line):
    with pytest.raises(StartupError, match=f"^{line.split()[0]}: Warmslot does not support"):
        settings(line)


@pytest.mark.parametrize("variable", ["MODEL_URL", "AGENT"])
def test_so_is_its_variable(variable):
    with pytest.raises(StartupError, match=f"^LLAMA_ARG_{variable}: Warmslot does not support"):
        settings(**{f"LLAMA_ARG_{variable}": "1"})


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-ctk q8_0", KvFormat("q8_0", "f16")),
        ("-ctk q4_0 -ctv Q4_0 --kv-tail-tokens 100", KvFormat("q4_0", "q4_0", 128, "bf16")),
        ("-ctv kvarn2", KvFormat("f16", "kvarn2", 128)),
        ("-ctk kvarn4 --kv-tail-tokens full=129,swa=9 --kv-tail-type bf16", KvFormat("kvarn4", "f16", 256, "bf16")),
        ("-ctk q8_0 --kv-tail-tokens auto --kv-tail-type f16", KvFormat("q8_0", "f16", 1024)),
        ("-ctk bf16 --kv-tail-tokens 1024", KvFormat("bf16", "f16")),
    ],
)
def test_kv_types_get_a_tail_that_suits_them(line, expected):
    assert settings(line).cache.kv_format == expected


@pytest.mark.parametrize(
    ("line", "expected", "note"),
    [
        ("--spec-type draft-mtp,ngram-mod", DraftSettings(("ngram-simple", "draft-mtp")), ""),
        ("--spec-default --draft-max 9", DraftSettings(("ngram-simple",), max_tokens=9), ""),
        ("-md small.gguf -ctkd q4_0", DraftSettings(("draft-simple",), "small.gguf", "", KvFormat("q4_0")), ""),
        ("--spec-type none -md small.gguf", DraftSettings(model="small.gguf"), "ignoring -md: it needs a --spec-type"),
        ("--spec-type draft-simple", DraftSettings(), "ignoring --spec-type draft-simple: it needs a model"),
        (
            "--spec-type draft-simple,draft-mtp -md h",
            DraftSettings(("draft-mtp",), "h"),
            "ignoring --spec-type draft-s",
        ),
        ("--spec-type draft-eagle3", DraftSettings(), "ignoring --spec-type draft-eagle3: Warmslot lacks"),
        ("--spec-type ngram-mod,draft-dflash -md h", DraftSettings(("ngram-simple",), "h"), "ignoring --spec-type"),
        ("--spec-default -ctkd q5_0", DraftSettings(("ngram-simple",), kv_format=KvFormat("q8_0")), "taking -ctkd"),
    ],
)
def test_the_speculation_flags_choose_the_drafters(line, expected, note):
    parsed, notes = parse_flags(line.split(), {})
    assert parsed.draft == expected
    assert [each[: len(note)] for each in notes] == [note] * bool(note)


def test_neutral_values_pass():
    line = "-ctk f16 -ctv F16 --no-agent --rope-freq-scale 0 --yarn-beta-fast -1.0 --reasoning-budget -1"
    assert parse_flags(line.split(), {"LLAMA_ARG_RERANKING": "false"}) == parse_flags([], {})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--ctx 5", "unknown flag '--ctx'"),
        ("--paralel 2", "did you mean --parallel"),
        ("--front-ends 0", "--front-ends"),
        ("--front-ends node1,node2", "nodes need a cluster"),
        ("model.gguf", "a model is given with -m"),
        ("-m", "-m: needs a value"),
        ("--api-key --port 1", "--api-key: needs a value"),
        ("--api-key ,", "--api-key: the value is empty"),
        ("--host=", "--host: the value is empty"),
        ("--no-slots=1", "--no-slots: takes no value"),
        ("--port 70000", "--port: expected an integer from 0 to 65535"),
        ("-c 4k", "-c: expected an integer, got '4k'"),
        ("-np 0", "at least one slot"),
        ("-sps nan", "-sps: expected a number from 0 to 1"),
        ("--top-p 1.5", "--top-p: invalid top_p"),
        ("--temp inf", "--temp: invalid temperature"),
        ("--samplers top_k;best", "'best' is not one of"),
        ("-l 5", "-l: expected a token id and a signed bias"),
        ("--quantize q5_k", "expected q8_0 or q4_0"),
        ("--chat-template-kwargs [1]", "expected a JSON object"),
        ("--api-key-file /no/such/file", "cannot read '/no/such/file'"),
        ("-dev CUDA0,Vulkan1", "got 'CUDA0,Vulkan1'"),
        ("-ngl many", "-ngl: expected an integer"),
        ("-cram -2", "-cram: expected an integer from -1"),
        ("--slot-save-path /no/such/folder", "'/no/such/folder' is not a folder"),
        ("--kv-disk-dir=", "--kv-disk-dir: the value is empty"),
        ("--kv-disk-dir /dev/null", "--kv-disk-dir: '/dev/null' is not a folder"),
        ("--kv-disk-space-mb 0", "--kv-disk-space-mb: expected an integer from 1"),
        ("-ts 3;1", "-ts: expected a number, got '3;1'"),
        ("--allowed-hosts https://a.test", "expected a host, not the URL"),
        ("-sm layers", "-sm: expected none or layer"),
        ("--spec-draft-n-max x", "--spec-draft-n-max: expected an integer"),
        ("--spec-type draft-mpt", "--spec-type: expected none or draft-simple"),
        ("-hff f.gguf", "needs --hf-repo"),
    ],
)
def test_a_bad_flag_is_named(line, message):
    with pytest.raises(StartupError, match=re.escape(message)):
        settings(line)


def test_disk_flags_without_a_folder_say_that_they_do_nothing():
    flags = ["--kv-disk-space-mb", "9"]
    assert parse_flags(flags, {})[1] == ["ignoring --kv-disk-space-mb: it needs --kv-disk-dir"]
    assert parse_flags(flags, {"LLAMA_ARG_KV_DISK_DIR": "kv"})[1] == []


def from_file(tmp_path, flag, data):
    (tmp_path / "file").write_bytes(data)
    return parse_flags([flag, str(tmp_path / "file")], {})[0]


@pytest.mark.parametrize(
    ("start", "newline", "end"), [("", "\n", ""), ("\ufeff", "\r\n", "\n"), ("\n \n", "\n", "\n\n")]
)
def test_files_read_the_same_however_they_were_saved(tmp_path, start, newline, end):
    def saved(text):
        return (start + text + end).replace("\n", newline).encode()

    assert from_file(tmp_path, "--api-key-file", saved("one\n\n# old\ntwo")).http.api_keys == ("one", "two")
    template = "{{ a }}\n\n{{ b }}"
    assert from_file(tmp_path, "--chat-template-file", saved(template)).template.chat_template == template


@pytest.mark.parametrize(
    ("flag", "data", "message"),
    [
        ("--api-key-file", b"\xef\xbb\xbf\r\n# none yet\r\n", "holds no key"),
        ("--api-key-file", "key".encode("utf-16"), "is not UTF-8"),
        ("--chat-template-file", b"\n", "is empty"),
    ],
)
def test_an_unusable_file_is_an_error(tmp_path, flag, data, message):
    with pytest.raises(StartupError, match=message):
        from_file(tmp_path, flag, data)


def test_no_name_or_variable_is_in_the_table_twice():
    counts = Counter(name for flag in FLAGS for name in (*flag.names, *flag.variables))
    assert [name for name, count in counts.items() if count > 1] == []


def test_help_and_docs_list_every_option():
    for option in OPTIONS:
        variables = ", ".join(f"`{variable}`" for variable in option.variables)
        assert f"| `{option.usage}` | {describe(option)} | {variables} |" in DOC
        assert option.usage in serve_help()


def test_docs_put_the_other_flags_under_the_right_heading():
    def listed(heading):
        section = DOC.split(f"\n## {heading}\n")[1].split("\n## ")[0]
        return set(re.findall(r"`(-[a-z-][^` ]*)", section))

    assert listed("Refused flags") - {"-c", "-np", "-m", "-hf"} == {flag.long_name for flag in REFUSED}
    assert listed("Ignored flags") <= {name for flag in IGNORED for name in flag.names}
