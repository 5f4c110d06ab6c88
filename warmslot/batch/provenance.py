"""Records what made a batch's results, so that one output never holds those of two models or two sets of flags."""

import dataclasses
import hashlib
import json
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from warmslot.settings import OverrideSettings, Settings
from warmslot.version import VERSION

if TYPE_CHECKING:
    from warmslot.loading.model import Model

Kind = Literal["chat", "completion", "embedding"]

_ANY = {"quantize", "kv_format", "fast_prefill", *vars(OverrideSettings())}
_GENERATION = {
    "max_tokens",
    "grammar",
    "json_schema",
    "cache_reuse",
    "context_shift",
    "keep_tokens",
    "infills_suffix_first",
}
_CHAT = {
    *("chat_template_kwargs", "jinja", "parses_chat", "prefill_assistant", "image_min_tokens", "image_max_tokens"),
    *("reasoning", "reasoning_format", "reasoning_effort", "reasoning_budget", "reasoning_budget_message"),
}
DECIDING_SETTINGS: dict[Kind, set[str]] = {
    "chat": _ANY | _GENERATION | _CHAT,
    "completion": _ANY | _GENERATION,
    "embedding": _ANY | {"embedding_norm"},
}
"""A result depends on these settings, beside the model, its template, the sampling and the pooling."""

_ENCODER = "vision_encoder"
_DIGEST_CHARS = 16
_MAX_VALUE_BYTES = 80  # a longer setting is stored as its digest


class MadeBy(msgspec.Struct):
    """Says what made a result. Only `recipe` must agree, so that a batch can go on after a move or an upgrade."""

    model: str
    kind: Kind
    recipe: dict[str, Any]
    context_tokens: int = 0
    device: str = ""
    version: str = VERSION

    def differences(self, current: "MadeBy") -> list[str]:
        """Names what `current` does otherwise. An encoder may be added, since no image was read without one."""
        old, new = self.recipe, current.recipe
        names = [name for name in old | new if old.get(name) != new.get(name) and (name in old or name != _ENCODER)]
        if "weights" in names:
            return [f"another model ({self.model}, weights {old.get('weights')}; now {new['weights']})"]
        return [f"{name} {old.get(name, 'unset')} (now {new.get(name, 'unset')})" for name in names]


def describe(model: "Model", settings: Settings) -> dict[Kind, MadeBy]:
    """Says what makes each kind of result. It reads all the weights once."""
    from warmslot.models.identity import Digests, stored_description
    from warmslot.requests import SamplingParams

    tokenizer, vision = model.tokenizer, model.weights.vision
    config = stored_description(model.weights.spec.with_attention(keeps_window_only=False))  # --swa-full sets that
    # The last bits of a computed float, such as a RoPE frequency, can differ from machine to machine.
    config = json.loads(msgspec.json.encode(config), parse_float=lambda text: f"{float(text):.3g}")
    common = {
        "weights": Digests(model.weights).stored().hex()[:_DIGEST_CHARS],
        "config": _digest(config),
        "tokenizer": _digest([list(tokenizer.pieces), tokenizer.encode("", add_special=True)]),
    }
    loras = zip(model.weights.adapters, settings.adapters.loras, strict=True)
    if adapters := [(each.digest.hex(), scale, settings.adapters.applies_loras) for each, (_, scale) in loras]:
        common["adapters"] = _digest(adapters)
    sampling = _changed(SamplingParams(**model.sampling_defaults | settings.defaults.sampling))
    generation = {"stop_tokens": sorted(tokenizer.stop_tokens), **sampling}
    encoder = {_ENCODER: vision.digest.hex()[:_DIGEST_CHARS]} if vision else {}
    own: dict[Kind, dict[str, Any]] = {
        "chat": generation | {"chat_template": _digest(model.template.source)} | encoder,
        "completion": generation,
        "embedding": {"pooling": model.pooling_under(settings)},
    }
    changed = {name: value for group in settings.groups().values() for name, value in _changed(group).items()}
    made_by = {}
    for kind, names in DECIDING_SETTINGS.items():
        recipe = common | own[kind] | {name: value for name, value in changed.items() if name in names}
        made_by[kind] = MadeBy(model.name, kind, {name: _stored(value) for name, value in recipe.items()})
    return made_by


def _changed(values: Any) -> dict[str, Any]:
    """Leaves out a dataclass's fields that have their defaults, so that a later release can add more."""
    changed = {}
    for field in dataclasses.fields(values):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if (value := getattr(values, field.name)) != default:
            changed[field.name] = value
    return changed


def _stored(value: Any) -> Any:
    """Gives the value as it will be read back from a result."""
    data = msgspec.json.encode(value)
    return msgspec.json.decode(data) if len(data) <= _MAX_VALUE_BYTES else _digest(value)


def _digest(value: Any) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:_DIGEST_CHARS]
