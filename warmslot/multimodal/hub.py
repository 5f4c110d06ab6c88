"""Finds or downloads the projector (mmproj) file that a hub repository keeps beside its GGUF models."""

from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from warmslot.models.hub.cache import RepoCache
from warmslot.models.hub.client import HubClient
from warmslot.models.hub.downloads import download
from warmslot.models.hub.headers import gguf_header
from warmslot.models.loaders.gguf.file_names import with_quant
from warmslot.multimodal.assembly import check_encoder
from warmslot.multimodal.loader import describe_projector
from warmslot.settings import DeviceSettings

_PREFERRED_TYPES = ("BF16", "F16", "Q8_0", "F32")


def fetch_projector(model_path: Path, settings: DeviceSettings) -> Path | None:
    """Returns the projector of the model's own commit, or None if it has none or the model is a local file."""
    snapshot = next((folder for folder in model_path.parents if folder.parent.name == "snapshots"), None)
    if not snapshot or (not settings.source.hf_repo and Path(settings.source.model).expanduser().exists()):
        return None
    if cached := _choose(path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()):
        return snapshot / cached
    repo, commit = (settings.source.hf_repo or settings.source.model).partition(":")[0], snapshot.name
    hub, cache = HubClient(repo, settings), RepoCache(repo)
    if (files := cache.listed(commit)) is None:
        cache.keep_listing(listing := hub.listing(commit))
        files = listing.files
    if not (file := _choose(files)):
        return None
    check_encoder(describe_projector(gguf_header(hub, commit, file)))
    return download(hub, cache, commit, file)


def _choose(files: Iterable[str]) -> str | None:
    projectors = sorted(file for file in files if file.endswith(".gguf") and "mmproj" in PurePosixPath(file).name)
    preferred = (file for kind in _PREFERRED_TYPES for file in with_quant(projectors, kind))
    return next(preferred, projectors[0] if projectors else None)
