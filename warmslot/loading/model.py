"""Opens a model with its tokenizer, chat template, vision encoder and drafter, without reading a matrix."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from warmslot.chat.content import PartsTemplate
from warmslot.loading.unused_overrides import unused_overrides
from warmslot.loading.window_cache import with_window_cache
from warmslot.models.adapters import with_adapter
from warmslot.models.architecture import with_kv_format
from warmslot.models.loaders.files import failing_as
from warmslot.models.location import locate
from warmslot.models.ollama import NO_TEMPLATE, REFUSING_TEMPLATE, needs_own_template
from warmslot.models.overrides import Overrides
from warmslot.models.reading import read_model
from warmslot.models.spec import ModelWeights
from warmslot.multimodal.finding import find_vision
from warmslot.requests import Pooling
from warmslot.settings import DeviceSettings, Settings
from warmslot.speculative.finding import find_drafter
from warmslot.text.built_in_templates import check_given_template, template_source
from warmslot.text.tokenizer import Tokenizer
from warmslot.text.turns import TurnCache

log = logging.getLogger("warmslot.models")


@dataclass(frozen=True)
class Model:
    """Holds all that the front end needs of a model. A device gets only `weights`."""

    name: str
    path: str
    weights: ModelWeights
    tokenizer: Tokenizer
    template: PartsTemplate
    sampling_defaults: dict[str, Any]  # the `SamplingParams` fields that the model's files set
    pooling: Pooling | None = None  # the pooling that the model's files ask for
    no_vision_reason: str = ""  # why it reads no images, although such a model can
    rerank_prompt: str = ""  # as `Family.rerank_prompt`

    def pooling_under(self, settings: Settings) -> Pooling | None:
        """Returns None if it serves no embeddings. Those of a chat model retrieve poorly, so a flag must ask."""
        return settings.embedding.pooling or self.pooling or ("mean" if settings.embedding.embeddings else None)

    def vector_width(self, pooling: Pooling) -> int:
        heads = self.weights.heads
        layers = () if pooling == "none" else heads.classifier if pooling == "rank" else heads.projection
        return layers[-1].rows if layers else self.weights.spec.hidden_size

    @property
    def parameter_count(self) -> int:
        in_matrices = sum(matrix.rows * matrix.columns for matrix in self.weights.matrices.values())
        return in_matrices + sum(vector.size for vector in self.weights.vectors.values())

    def encode_chat(self, prompt: str, cache: TurnCache | None = None) -> list[int]:
        """Tokenises a rendered template, which may or may not have written the BOS token itself.

        In the result, ~n stands for the n-th image.
        """
        tokens: list[int] = []
        vision = self.weights.vision
        pieces, gap = (self.template.split(prompt), vision.layout.gap) if vision else ([prompt], "")
        for at, piece in enumerate(pieces):
            if isinstance(piece, int):
                tokens.append(~piece)
            else:  # a gap may form one token with the text beside it
                tokens += self.tokenizer.encode_escaped(gap * (at > 0) + piece + gap * (at < len(pieces) - 1), cache)
        prefix = self.tokenizer.prefix
        return tokens if tokens[: len(prefix)] == prefix else prefix + tokens


def open_model(settings: DeviceSettings) -> Model:
    """Blocks while the model downloads. Every failure is a StartupError."""
    check_given_template(settings.template.chat_template)
    overrides, named = Overrides.of(settings), settings.source.hf_repo or settings.source.model
    with failing_as(f"cannot load {named}" + " with --override-kv" * bool(overrides.override_kv)):
        name, path = locate(settings)
        contents = read_model(path, settings.source.quantize, overrides)
        for flag in unused_overrides(path, overrides):
            log.warning("ignoring %s: it changes nothing in this %s model", flag, contents.weights.spec.architecture)
    tokenizer = contents.tokenizer
    vision, why_not = find_vision(path, contents.weights.spec, tokenizer, settings)
    bos, eos = ("" if token is None else tokenizer.decode([token]) for token in (tokenizer.bos_id, tokenizer.eos_id))
    source = template_source(settings.template.chat_template, contents.template_source, jinja=settings.template.jinja)
    has_template = settings.template.chat_template or contents.template_source
    pooling = contents.pooling or _implied_pooling(name, contents.weights)
    if not (has_template or pooling) and needs_own_template(path, tokenizer):
        log.warning("serving no chats: %s", NO_TEMPLATE)
        source = REFUSING_TEMPLATE
    culprit = "the given chat template" if settings.template.chat_template else f"the chat template of {name}"
    with failing_as(f"{culprit} is broken"):
        marker = vision.layout.marker if vision else ""
        template = PartsTemplate(source, marker, settings.template.chat_template_kwargs, bos_token=bos, eos_token=eos)
        template.check(settings.template.chat_template_kwargs)
    weights = contents.weights if contents.weights.spec.encoder else with_window_cache(contents.weights, settings)
    for adapter_path, _ in settings.adapters.loras:
        with failing_as(f"cannot load the adapter {adapter_path}"):
            weights = with_adapter(weights, Path(adapter_path))
    weights = with_kv_format(weights, settings.cache.kv_format, settings.cache.swa_full)
    weights = replace(weights, vision=vision, drafter=find_drafter(path, weights, tokenizer, settings))
    defaults = contents.sampling_defaults
    return Model(name, str(path), weights, tokenizer, template, defaults, pooling, why_not, contents.rerank_prompt)


def _implied_pooling(name: str, weights: ModelWeights) -> Pooling | None:
    """Only its name tells a folder with a reranker from one with a chat model of the same family."""
    if weights.heads.classifier and "reranker" in name.lower():
        return "rank"
    return "mean" if weights.spec.encoder else None
