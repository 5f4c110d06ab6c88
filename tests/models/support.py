import json
from dataclasses import replace

import gguf
import pytest

from warmslot.errors import StartupError
from warmslot.loading.model import open_model
from warmslot.models.identity import Digests
from warmslot.settings import Settings

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(model="", **settings):
    return open_model(Settings.of(model=str(model), **settings))


def refusal(model="", **settings):
    """The message of the StartupError that opening must raise."""
    with pytest.raises(StartupError) as caught:
        load(model, **settings)
    assert str(caught.value).isprintable()
    return str(caught.value)


def stored_digest(weights):
    return Digests(weights).stored()


def weights_digest(weights):
    return Digests(weights).loaded()


def edit_json(path, *, remove=(), **changes):
    values = {key: value for key, value in json.loads(path.read_text()).items() if key not in remove}
    path.write_text(json.dumps(values | changes))


def with_layers(spec, part, layers, **changes):
    """Changes the mixer or the ffn of some layers."""
    changed = {
        at: replace(spec.layers[at], **{part: replace(getattr(spec.layers[at], part), **changes)}) for at in layers
    }
    return replace(spec, layers=tuple(changed.get(at, layer) for at, layer in enumerate(spec.layers)))


def values_of(weight):
    return gguf.dequantize(weight.read(), gguf.GGMLQuantizationType[weight.type.upper()])


def contents_of(weights):
    matrices = {name: (matrix.type, matrix.read().tobytes()) for name, matrix in weights.matrices.items()}
    return matrices | {name: vector.tobytes() for name, vector in weights.vectors.items()}
