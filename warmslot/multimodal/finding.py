"""Finds the vision encoder that goes with a model, or the reason why the model reads only text."""

import logging
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from warmslot.errors import StartupError
from warmslot.models.loaders.files import failing_as
from warmslot.models.loaders.gguf.file_names import projector_among
from warmslot.models.location import hub_snapshot
from warmslot.models.spec import ModelSpec
from warmslot.models.vision import VisionModel
from warmslot.multimodal.assembly import assemble, check_encoder, could_read_images
from warmslot.multimodal.loader import describe_projector, has_encoder, read_folder, read_projector
from warmslot.settings import DeviceSettings
from warmslot.text.tokenizer import Tokenizer

log = logging.getLogger("warmslot.models")


class VisionSupport(NamedTuple):
    vision: VisionModel | None = None
    reason: str = ""  # why a model that could read images does not; clients see this, so it has no path


def find_vision(path: Path, model: ModelSpec, tokenizer: Tokenizer, settings: DeviceSettings) -> VisionSupport:
    """Raises StartupError for a bad --mmproj. If the model's own encoder is bad, the model serves only text."""
    if not settings.vision.uses_vision:
        return VisionSupport(None, "it was started with --no-mmproj" if could_read_images(model, tokenizer) else "")
    if settings.vision.mmproj:
        with failing_as(f"cannot use the projector {settings.vision.mmproj}"):
            if missing := missing_libraries():
                raise StartupError(missing)
            vision = assemble(read_projector(Path(settings.vision.mmproj).expanduser()), model, tokenizer)
        return VisionSupport(_limited(vision, settings))
    if not (has_encoder(path) if path.is_dir() else could_read_images(model, tokenizer)):
        return VisionSupport()
    try:
        with failing_as("cannot use the model's vision encoder"):
            if not (source := own_encoder(path, settings)):
                return VisionSupport(None, "it was started without --mmproj")
            if missing := missing_libraries():
                log.warning("serving text only: %s", missing)
                return VisionSupport(None, missing)
            vision = assemble((read_folder if source.is_dir() else read_projector)(source), model, tokenizer)
    except StartupError as error:
        log.warning("serving text only: %s", error)
        return VisionSupport(None, "the model's vision encoder cannot be used, as the server's log explains")
    return VisionSupport(_limited(vision, settings))


def own_encoder(path: Path, settings: DeviceSettings) -> Path | None:
    """Returns the folder or file of the encoder that comes with a model, after downloading it if need be."""
    if path.is_dir():
        return path if has_encoder(path) else None
    return fetch_projector(path, settings)


def missing_libraries() -> str:
    missing = [name for module, name in (("torch", "torch"), ("PIL", "Pillow")) if not find_spec(module)]
    return f"images need {' and '.join(missing)}: run `pip install '.[vision]'` in Warmslot's folder" if missing else ""


def _limited(vision: VisionModel, settings: DeviceSettings) -> VisionModel:
    least, most = max(0, settings.vision.image_min_tokens), max(0, settings.vision.image_max_tokens)
    if 0 < most < least:
        raise StartupError(f"--image-min-tokens, {least}, is more than --image-max-tokens, {most}")
    return replace(vision, layout=vision.layout.limited(least, most))


def fetch_projector(model_path: Path, settings: DeviceSettings) -> Path | None:
    """Returns the projector of the model's own commit, or None if it has none or the model is a local file."""
    if not (snapshot := hub_snapshot(model_path, settings)):
        return None
    if cached := projector_among(
        path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()
    ):
        return snapshot / cached
    # These are slow to import, and a local file does without them.
    from warmslot.models.hub.cache import RepoCache
    from warmslot.models.hub.client import HubClient
    from warmslot.models.hub.downloads import download
    from warmslot.models.hub.headers import gguf_header

    repo, commit = (settings.source.hf_repo or settings.source.model).partition(":")[0], snapshot.name
    hub, cache = HubClient(repo, settings), RepoCache(repo)
    if (files := cache.listed(commit)) is None:
        cache.keep_listing(listing := hub.listing(commit))
        files = listing.files
    if not (file := projector_among(files)):
        return None
    check_encoder(describe_projector(gguf_header(hub, commit, file)))
    return download(hub, cache, commit, file)
