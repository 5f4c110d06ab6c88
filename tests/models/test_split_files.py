"""A GGUF model in several files."""

import os

import pytest

from tests.models.support import load, refusal, weights_digest
from tests.tiny_models import write_gguf, write_tiny_model


@pytest.fixture
def parts(original, tmp_path):
    write_gguf(original, tmp_path / "m.gguf", tensors_per_part=8)
    return sorted(tmp_path.glob("m-*-of-00003.gguf"))


def test_any_part_or_their_folder_loads_the_whole_model(original, parts, tmp_path):
    digests = {weights_digest(load(path).weights) for path in (*parts, tmp_path)}
    assert digests == {weights_digest(load(write_gguf(original, tmp_path / "whole.gguf")).weights)}
    assert "pass one of m-00001-of-00003.gguf, whole.gguf" in refusal(tmp_path)


@pytest.mark.parametrize("index", range(3))
def test_a_missing_or_truncated_part_is_named(parts, tmp_path, index):
    os.truncate(parts[index], parts[index].stat().st_size - 100)
    assert f"{parts[index].name}: it is truncated" in refusal(parts[index - 1])
    parts[index].unlink()
    for path in (parts[index - 1], tmp_path):
        assert f"lacks {parts[index].name} (1 of 3 parts are missing)" in refusal(path)


def test_renamed_and_foreign_parts(parts, tmp_path):
    other = write_tiny_model(tmp_path / "other", tied=True)
    write_gguf(other, other / "m.gguf", tensors_per_part=8)
    (other / parts[2].name).replace(parts[2])
    assert "do not belong together" in refusal(parts[0])
    parts[2].write_bytes(parts[1].read_bytes())
    assert "it is not part 3 of 3" in refusal(parts[0])
    assert "one of 3 parts of a split GGUF file" in refusal(parts[0].rename(tmp_path / "m.gguf"))


def test_a_merged_file_may_keep_a_parts_name(original, tmp_path):
    assert load(write_gguf(original, tmp_path / "m-00001-of-00003.gguf", metadata={"split.count": 0})).weights.matrices
