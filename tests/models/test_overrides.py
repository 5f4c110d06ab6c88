"""The RoPE flags and --override-kv change a model as the same values in its files would."""

import shutil
from functools import cache

import numpy as np
import pytest

from tests.logits import logits_of
from tests.models.reference import TOLERANCES, error_of, reference_logits
from tests.models.support import edit_json, stored_digest, weights_digest
from tests.tiny_models import FAMILIES, VOCAB_SIZE, WITHOUT_ROPE, write_gguf, write_tiny_model
from tests.tiny_mtp import add_head
from warmslot.batch.provenance import describe
from warmslot.errors import StartupError
from warmslot.flags.parsing import parse_flags
from warmslot.loading.model import open_model
from warmslot.models.overrides import Overrides

TOKENS = np.random.default_rng(0).integers(0, VOCAB_SIZE, 64).tolist()
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
YARN_FLAGS = "--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 1024"
SOURCES = ["folder", "gguf"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    @cache
    def written(family):
        folder = write_tiny_model(tmp_path_factory.mktemp(family), family)
        return {"folder": folder, "gguf": write_gguf(folder, tmp_path_factory.mktemp("gguf") / "m.gguf", "f32")}

    return written


def settings_of(path, line="", **environment):
    return parse_flags(["-m", str(path), *line.split()], environment)[0]


def launched(path, line=""):
    return open_model(settings_of(path, line))


def frequencies(path, line=""):
    return np.array(launched(path, line).weights.spec.attention[0].rope.frequencies)


def edited(folder, tmp_path, **changes):
    edit_json((copy := shutil.copytree(folder, tmp_path / "edited")) / "config.json", **changes)
    return copy


@pytest.mark.parametrize(
    ("line", "rope", "context"),
    [
        (YARN_FLAGS, YARN, 4096),
        (f"{YARN_FLAGS} --yarn-beta-fast 8 --yarn-beta-slow 4", YARN | {"beta_fast": 8, "beta_slow": 4}, 4096),
        ("--rope-freq-scale 0.5 --rope-freq-base 700", {"rope_type": "linear", "factor": 2.0, "rope_theta": 700}, 4096),
    ],
)
@pytest.mark.parametrize("family", ["llama", "glm4_lite"])
def test_flags_give_transformers_logits_under_the_same_scaling(files, tmp_path, caplog, family, line, rope, context):
    folder = files(family)["folder"]
    expected = reference_logits(edited(folder, tmp_path, rope_parameters={"rope_theta": 10000.0} | rope), TOKENS)
    for path in files(family).values():
        weights = launched(path, line).weights
        assert error_of(logits_of(weights, TOKENS), expected) < TOLERANCES["f32"]
        assert weights.spec.trained_context == context
    assert error_of(logits_of(launched(folder).weights, TOKENS), expected) > 0.1
    assert "ignoring" not in caplog.text


@pytest.mark.parametrize("family", WITHOUT_ROPE)
def test_a_family_without_rope_says_that_it_ignores_the_flags(files, family, caplog):
    for path in files(family).values():
        assert launched(path, YARN_FLAGS).weights.spec == launched(path).weights.spec
    assert caplog.text.count("ignoring --rope-scale:") == 2


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in WITHOUT_ROPE])
def test_every_family_is_scaled_alike_from_both_formats(files, family):
    """Window layers keep their RoPE where llama.cpp gives them one of their own."""
    scaled = []
    for path in files(family).values():
        lines = "", "--rope-scaling none", "--rope-scaling linear --rope-scale 3", f"{YARN_FLAGS} --rope-freq-base 900"
        own, plain, linear, yarn = (launched(path, line).weights.spec for line in lines)
        for at, layer in own.attention.items():
            if layer.window and own.architecture.startswith("gemma"):
                assert linear.attention[at].rope == yarn.attention[at].rope == layer.rope
            elif layer.window and family == "gpt_oss":
                assert yarn.attention[at].rope.frequencies[-1] == layer.rope.frequencies[-1]
            else:
                expected = np.divide(plain.attention[at].rope.frequencies, 3)
                assert np.allclose(linear.attention[at].rope.frequencies, expected, rtol=1e-12, atol=0)
        assert yarn.trained_context >= 4096 and yarn.attention != own.attention
        scaled.append([value for each in yarn.attention.values() for value in (*each.rope.frequencies, each.rope.gain)])
    assert np.allclose(*scaled, rtol=1e-6, atol=1e-20)


def test_the_extrapolation_factor_mixes_yarn_with_linear_scaling(files):
    path = files("llama")["folder"]
    yarn, linear = frequencies(path, YARN_FLAGS), frequencies(path, "--rope-scale 4")
    assert np.allclose(frequencies(path, f"{YARN_FLAGS} --yarn-ext-factor 0.25"), 0.25 * yarn + 0.75 * linear)
    rope = launched(path, f"{YARN_FLAGS} --yarn-ext-factor 0 --yarn-attn-factor 1.5").weights.spec.attention[0].rope
    assert (rope.frequencies, rope.gain) == (tuple(linear), 1.5)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    ("family", "override", "change"),
    [
        ("llama", "llama.context_length=int:9000", {"max_position_embeddings": 9000}),
        ("qwen3_moe", "qwen3moe.expert_used_count=int:3", {"num_experts_per_tok": 3}),
        ("gemma3", "gemma3.attention.sliding_window=int:40", {"sliding_window": 40}),
        ("gemma3", "gemma3.final_logit_softcapping=float:25", {"final_logit_softcapping": 25.0}),
    ],
)
def test_a_key_gives_the_model_that_an_edited_file_does(files, tmp_path, caplog, source, family, override, change):
    path, expected = files(family)[source], edited(files(family)["folder"], tmp_path, **change)
    expected = write_gguf(expected, tmp_path / "m.gguf", "f32") if source == "gguf" else expected
    digest = weights_digest(launched(path, f"--override-kv {override}").weights)
    assert digest == weights_digest(launched(expected).weights) != weights_digest(launched(path).weights)
    assert "ignoring" not in caplog.text


@pytest.mark.parametrize("source", SOURCES)
def test_the_tokenizers_keys(files, source):
    def tokenizer(*items):
        line = "--override-kv " + ",".join(f"tokenizer.ggml.{item}" for item in items)
        return launched(files("llama")[source], line).tokenizer

    wrapping = tokenizer("add_bos_token=bool:true", "bos_token_id=int:7", "add_eos_token=bool:true")
    assert wrapping.encode("", add_special=True) == [7, 2]
    ending = tokenizer("eos_token_id=int:9", "eot_token_id=int:10")
    assert (ending.eos_id, ending.stop_tokens) == (9, {0, 2, 9, 10})  # 0 and 2 end a reply by their names
    # SmolLM's pattern takes 't as a word of its own, and DeepSeek's does not.
    own, other = (tokenizer(f"pre=str:{name}") for name in ("smollm", "deepseek-coder"))
    assert other.encode("'the", add_special=False)[1:] == own.encode("the", add_special=False)
    assert other.encode("'the", add_special=False) != own.encode("'the", add_special=False)


@pytest.mark.parametrize("source", SOURCES)
def test_an_override_that_has_no_effect_is_named(files, caplog, source):
    keys = ["qwen3.context_length", "llama.final_logit_softcapping", "tokenizer.ggml.padding_token_id"]
    line = "--yarn-beta-fast 8 --rope-scale 1 --override-kv llama.context_length=int:2048"
    weights = launched(files("llama")[source], line + "".join(f",{key}=int:5" for key in keys)).weights
    named = [message.split(":")[0].split()[-1] for message in caplog.messages if message.startswith("ignoring")]
    assert named == ["--yarn-beta-fast", *keys]
    assert weights_digest(weights) == weights_digest(launched(files("llama")[source]).weights)


@pytest.mark.parametrize(
    ("source", "override", "cause"),
    [
        ("gguf", "llama.context_length=str:big", "llama.context_length has the type int, and not str"),
        ("gguf", "llama.context_length=int:0", "context_length must be an integer from 1"),
        ("gguf", "tokenizer.ggml.tokens=str:a", "is a list"),
        ("gguf", "tokenizer.ggml.add_bos_token=int:1", "Expected `bool"),
        ("gguf", "tokenizer.ggml.eos_token_id=int:320", "eos_token_id must be an int from 0 to 319"),
        ("gguf", "qwen3moe.expert_used_count=int:99", "99"),
        ("folder", "qwen3moe.expert_used_count=int:99", "99"),
        ("folder", "llama.context_length=float:1.5", "must be an integer"),
        ("folder", "llama.rope.freq_base=float:500", "cannot be set for a folder"),
        ("folder", "tokenizer.ggml.pre=str:other", "'other' is not supported"),
    ],
)
def test_a_value_that_the_model_cannot_take_is_refused(files, source, override, cause):
    with pytest.raises(StartupError, match=f"with --override-kv: .*{cause}"):
        launched(files("qwen3_moe" if "moe" in override else "llama")[source], f"--override-kv {override}")


@pytest.mark.parametrize(
    "line",
    [
        *("--override-kv a", "--override-kv a=1", "--override-kv a=int:1.5", "--override-kv a=bool:maybe"),
        *("--override-kv a=float:nan", "--override-kv a=u32:1", "--rope-scale 0", "--rope-scale nan"),
        *("--rope-scaling dynamic", "--rope-freq-base 1", "--yarn-orig-ctx 1.5", "--yarn-beta-fast 0"),
    ],
)
def test_a_bad_value_is_refused_by_its_flag(line):
    with pytest.raises(StartupError, match=f"^{line.split()[0]}: .*expected"):
        settings_of("m", line)


def test_the_syntax_and_the_variables():
    line = '--override-kv a.b=int:-3,"c=str:x,y=z" --override-kv d=bool:false,a.b=float:1e3 -c 9000 -np 2'
    found = Overrides.of(settings_of("m", line, LLAMA_ARG_ROPE_SCALING_TYPE="yarn", LLAMA_ARG_ROPE_FREQ_SCALE="0.8"))
    assert found.metadata() == {"a.b": 1000.0, "c": "x,y=z", "d": False}
    assert (found.rope_scaling, found.rope_scale, found.context) == ("yarn", 1.25, 4500)
    assert Overrides.of(settings_of("m", "-c 9000")).context == 9000


@pytest.mark.parametrize("line", ["--rope-scale 1.0001", "--override-kv tokenizer.ggml.pre=str:qwen2"])
def test_a_batch_does_not_go_on_under_other_overrides(files, line):
    lines = (settings_of(files("llama")["gguf"], each) for each in ("", line))
    old, new = (describe(open_model(settings), settings) for settings in lines)
    assert all(old[kind].differences(new[kind]) for kind in old)


def test_scaling_changes_which_kv_a_model_computes_and_not_which_model_it_is(files):
    plain, scaled = (launched(files("llama")["gguf"], line).weights for line in ("", YARN_FLAGS))
    assert stored_digest(plain) == stored_digest(scaled) and weights_digest(plain) != weights_digest(scaled)


def test_a_draft_model_and_an_mtp_head_follow_the_flags(files, tmp_path):
    path = files("llama")["gguf"]
    headed = add_head(write_tiny_model(tmp_path, "qwen3_5"))
    for model, drafting in (path, f"-md {path}"), (headed, "--spec-type draft-mtp"):
        plain, scaled = (launched(model, f"{drafting} {line}").weights for line in ("", YARN_FLAGS))
        [own], [drafters] = ({each.rope for each in w.spec.attention.values()} for w in (scaled, scaled.drafter))
        assert drafters == own != plain.drafter.spec.attention[0].rope
