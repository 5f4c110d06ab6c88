"""A family is one file: nothing outside `models/families` imports one or knows it by name."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import warmslot
from warmslot.models import families as package
from warmslot.models.families import families

ROOT = Path(warmslot.__file__).parent
OF_FAMILIES = ("models/families/", "multimodal/encoders/", "chat/tool_parsers/")
ALLOWED = {
    "models/quant/old_conversions.py",  # it records what an earlier release did
    "models/ollama.py",  # it knows the files of another program
    "doctor/small_model.py",  # it writes a model
    "text/built_in_templates.py",  # chat templates, tool formats and vocabularies have names of their own
    "text/pre_tokenizers.py",
    "text/tokenizer_gguf.py",
}


def family_names():
    return {name for each in families().values() for name in (each.architecture, *each.hf_defaults, *each.hf_wrappers)}


def mentions(source):
    """Finds a family in any spelling, also in a comment. The peer's name is no mention of Llama."""
    stems = {re.sub("[-_]", "[-_ ]?", re.match(r"[a-z_-]+", name)[0].rstrip("_")) for name in family_names()}
    return re.findall(
        "|".join([*stems, r"\bfamilies\b(?= import|\.\w|\()", r"models\.famil"]),
        re.sub(r"llama(\.cpp|-server)", "", source),
        re.I,
    )


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("models/loaders/**/*.py")), ids=lambda path: f"{path.parent.name}/{path.name}"
)
def test_a_loader_neither_imports_a_family_nor_names_one(path):
    source = path.read_text()
    assert not mentions(source)
    imported = {node.module for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom)}
    above = "architecture", "assembly", "decoder", "drafter_graphs", "graph", "reading"
    assert not imported & {f"warmslot.models.{name}" for name in above}


@pytest.mark.parametrize(
    "source",
    [
        "from warmslot.models.families.other import Other",
        "from warmslot.models.family import Family",
        "from warmslot.models import families\nfamilies.families()",
        'if architecture == "gpt-oss": ...',
        "is_qwen35 = True",
        "rows = 2  # as in Llama 3",
        "def _arrange_gpt_oss(): ...",
    ],
)
def test_that_check_can_fail(source):
    assert mentions(source) and not mentions("# as in llama.cpp and llama-server")


def test_no_other_code_holds_a_familys_name_as_a_string():
    names, found = family_names(), set()
    folders = [path for path in ROOT.iterdir() if path.is_dir()]  # a recursive search would not follow the links
    for path in [*ROOT.glob("*.py"), *(path for folder in folders for path in folder.rglob("*.py"))]:
        if any(
            isinstance(node, ast.Constant) and node.value in names for node in ast.walk(ast.parse(path.read_text()))
        ):
            found.add(path.relative_to(ROOT).as_posix())
    assert "models/families/llama.py" in found
    assert not {name for name in found if not name.startswith(OF_FAMILIES)} - ALLOWED


def test_a_new_file_is_found_without_a_list(tmp_path, monkeypatch):
    source = "from warmslot.models.families.llama import Llama\nclass New(Llama):\n    architecture = 'new'\n"
    (tmp_path / "new_family.py").write_text(source)
    monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path)])
    assert families.__wrapped__().keys() - families().keys() == {"new"}


def test_the_families_import_without_the_packages_that_the_gpus_checks_lack():
    script = "import sys; sys.modules.update(gguf=None, msgspec=None)\n"
    script += "import warmslot.models.families as f; f.families()"
    subprocess.run([sys.executable, "-c", script], check=True)
