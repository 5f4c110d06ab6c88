"""What a later run of `warmslot batch` makes of results from another model, other flags or a smaller context."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from tests.cli.test_batch import line, lines_of, results_in
from tests.cli.test_serve import error_line, warmslot
from tests.tiny_models import write_tiny_model
from warmslot.batch.provenance import DECIDING_SETTINGS, describe
from warmslot.batch.requests import read_lines
from warmslot.batch.results import Results
from warmslot.errors import StartupError
from warmslot.flags.parsing import parse_flags
from warmslot.loading.model import open_model
from warmslot.settings import Settings

FIXTURES = Path(__file__).parent / "fixtures"
ALL = {"chat", "completion", "embedding"}


def made_by(model, flags=""):
    settings, _ = parse_flags(["-m", str(model), *flags.split()], {})
    return describe(open_model(settings), settings)


def differing_kinds(old, new):
    return {kind for kind in old if old[kind].differences(new[kind])}


@pytest.mark.slow
def test_more_context_finishes_a_batch_and_another_model_is_refused(model, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    messages, endless = [{"role": "user", "content": "Hi"}], {"ignore_eos": True, "seed": 1, "max_tokens": 300}
    lines = [
        line("short", prompt="half \ud83d an emoji", **endless | {"max_tokens": 3}),
        line("long", prompt="x" * 300, max_tokens=3),
        line("vector", "/v1/embeddings", input="a", model="all-MiniLM-L6-v2"),
        line("cut text", prompt="a", **endless),
        line("cut chat", "/v1/chat/completions", messages=messages, **endless),
        line("cut message", "/v1/messages", messages=messages, **endless),
        line("cut response", "/v1/responses", input="Hi", **endless),
    ]
    source.write_text("\n".join(lines), errors="backslashreplace")
    command = "batch", source, target, "-np", 1, "-t", 1, "--device", "cpu"

    def output_tokens(result):
        usage = result["response"]["body"]["usage"]
        return usage.get("completion_tokens", usage.get("output_tokens"))

    assert warmslot(*command, "-m", model, "-c", 256).returncode == 0
    first = {each["custom_id"]: each for each in results_in(target)}
    assert "exceeds the available context" in first["long"]["error"]["message"]
    assert "--embeddings" in first["vector"]["error"]["message"]
    cut = [name for name in first if name.startswith("cut")]
    assert len(cut) == 4 and all(output_tokens(first[name]) < 256 for name in cut)

    copy = shutil.copytree(model, tmp_path / "renamed")
    assert "of which 0 failed" in warmslot(*command, "-m", copy, "-c", 512, "--embeddings").stderr
    second = {each["custom_id"]: each for each in results_in(target)}
    assert len(results_in(target)) == len(second) == 7 and second["short"] == first["short"]
    assert [output_tokens(second[name]) for name in cut] == [300] * 4
    old, new = second["short"]["made_by"], second["long"]["made_by"]
    assert (old["model"], old["context_tokens"]) == (model.name, 256) and old["recipe"] == new["recipe"]
    assert (new["model"], new["context_tokens"], new["device"]) == ("renamed", 512, "cpu")

    finished = target.read_bytes()
    again = warmslot(*command, "-m", model, "--embeddings")
    assert again.returncode == 0 and len(again.stderr.splitlines()) == 1  # no server has started
    write_tiny_model(copy, context=262_144, seed=1)
    for output in finished, finished[: finished.index(b"\n") + 30]:
        target.write_bytes(output)
        assert "was made with another model" in error_line(*command, "-m", copy, "--embeddings")
        assert target.read_bytes() == output


@pytest.mark.parametrize(
    ("flags", "kinds"),
    [
        ("-c 512 -np 9 -t 1 -a name --swa-full --spec-default --no-cache-prompt --temp 0.8 --pooling mean", set()),
        ("--quantize q8_0", ALL),
        ("-ctk bf16", ALL),
        ("--temp 0", {"chat", "completion"}),
        ("-l 5-inf", {"chat", "completion"}),
        ("-n 9", {"chat", "completion"}),
        ("--chat-template {{messages[0].content}}", {"chat"}),
        ("--no-reasoning-preserve", {"chat"}),
        ("--pooling last", {"embedding"}),
    ],
)
def test_a_flag_counts_for_the_results_that_it_changes(model, flags, kinds):
    old, new = made_by(model, "--embeddings"), made_by(model, f"--embeddings {flags}")
    assert differing_kinds(old, new) == differing_kinds(new, old) == kinds


@pytest.mark.parametrize(
    ("file", "change", "kinds"),
    [
        ("config.json", {"rms_norm_eps": 0.01}, ALL),
        ("generation_config.json", {"top_k": 3}, {"chat", "completion"}),
    ],
)
def test_the_same_weights_under_another_configuration_differ(model, tmp_path, file, change, kinds):
    path = shutil.copytree(model, tmp_path / "copy") / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert differing_kinds(made_by(model), made_by(path.parent)) == kinds


def test_a_refusal_names_the_setting_and_failures_bind_no_later_run(model, tmp_path):
    good, bad = lines = lines_of(line("a", prompt="a"), line("b", "/v1/chat/completions"))
    with closing(Results(path := tmp_path / "out", lines)) as results:
        results.require_same_maker(made_by(model, "--temp 0.5 -l 5-inf"), ())
        results.resume(256)
        results.add(good, 200, b"{}")
        results.add(bad, 400, b'{"error":{"message":"no"}}')
    with closing(Results(path, lines)) as results:
        with pytest.raises(StartupError, match=r"line 1 of .* was made with temperature 0\.5 \(now 0\.7\);"):
            results.require_same_maker(made_by(model, "--temp 0.7 -l 5-inf"), ())
        results.require_same_maker(made_by(model, "--temp 0.5 -l 5-inf --reasoning off"), ())
        assert results.done == {good.id}


def test_every_setting_is_known_to_change_results_or_not():
    """A new field of `Settings` belongs in `DECIDING_SETTINGS` or here."""
    by_content = (
        "model hf_repo hf_file mmproj uses_vision chat_template sampling pooling embeddings loras applies_loras"
    )
    neutral = """
        hf_token offline vision_on_gpu media_path fetches_images fetches_private_urls aliases tags replay_replies
        hosts allowed_hosts port api_keys timeout_s slots_endpoint metrics_endpoint web_page ping_interval_s
        cors_origins cors_methods cors_headers cors_credentials trace_path device gpus gpu_layers cpu_moe_layers
        split_mode tensor_split ranks ray_address replicas host_replicas host_share_bytes least_context_tokens
        has_peers host_models reserved_bytes models_dir models_preset models_max autoloads sleep_idle_s api_prefix
        ssl_key_file ssl_cert_file log_file front_ends
        token_port move_rate_mb device_timeout_s resume_timeout_s drain_timeout_s slots kv_unified context_tokens
        batch_tokens ubatch_tokens threads slot_prompt_similarity cache_prompt cache_ram_mb cache_idle_slots
        checkpoints checkpoint_step_tokens checkpoint_ram_mb swa_full disk slot_save_path draft verbose stop_on_eof
        shifts_kv
    """
    known = set(f"{by_content} {neutral}".split()).union(*DECIDING_SETTINGS.values())
    groups = Settings().groups()
    options = [option for group in groups.values() for option in vars(group)]
    assert sorted(known) == sorted([*options, *vars(Settings()).keys() - groups])


def test_an_output_of_version_1_goes_on_under_its_models_name(model, tmp_path, caplog):
    with (FIXTURES / "batch-input.jsonl").open("rb") as file:
        lines = read_lines(file)
    path = Path(shutil.copy(FIXTURES / "batch-output-1.jsonl", tmp_path))
    good = [text for text in path.read_bytes().splitlines() if text.endswith(b'"error":null}')]
    with closing(Results(path, lines)) as results:
        with pytest.raises(StartupError, match=r"made with another model \(tiny\).*--alias"):
            results.require_same_maker(made_by(model), ())
        results.require_same_maker(made_by(model), ("tiny",))
        results.resume(512)
        assert [each.custom_id for each in lines if each.id not in results.done] == ["long", None]
        results.add(lines[5], 200, b"{}")
    assert path.read_bytes().splitlines()[:-1] == good and len(good) == 5 and "cannot be checked" in caplog.text
    with closing(Results(path, lines)) as results:
        assert results.done == {each.id for each in lines[:6]}


def test_an_output_of_a_later_version_is_left_alone(tmp_path):
    text = (FIXTURES / "batch-output-1.jsonl").read_bytes().replace(b"_v1_", b"_v3_")
    (path := tmp_path / "out").write_bytes(text)
    with pytest.raises(StartupError, match="newer Warmslot"):
        Results(path, [])
    assert path.read_bytes() == text
