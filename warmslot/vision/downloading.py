"""The projector that a hub repository keeps beside its GGUF models."""

from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from huggingface_hub import HfApi, hf_hub_download
from tqdm import tqdm

from warmslot.errors import StartupError
from warmslot.models.gguf_names import with_quant
from warmslot.settings import Settings

_LISTING_TIMEOUT_S = 10
_PREFERRED_TYPES = ("BF16", "F16", "Q8_0", "F32")


def fetch_projector(model_path: Path, settings: Settings) -> Path | None:
    """Of the model's own commit. The hub is asked only if the cache has none. None for a model that is a local file."""
    snapshot = next((folder for folder in model_path.parents if folder.parent.name == "snapshots"), None)
    if not snapshot or (not settings.hf_repo and Path(settings.model).expanduser().exists()):
        return None
    if cached := _choose(path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()):
        return snapshot / cached
    repo, token = (settings.hf_repo or settings.model).partition(":")[0], settings.hf_token or None
    try:
        listing = HfApi(token=token).model_info(repo, timeout=_LISTING_TIMEOUT_S).siblings or []
        if not (file := _choose(entry.rfilename for entry in listing)):
            return None
        return Path(hf_hub_download(repo, file, revision=snapshot.name, token=token, tqdm_class=tqdm))
    except Exception as error:  # the HTTP client's, the transfer library's and the disk's share no base
        raise StartupError(f"cannot download it: {str(error) or repr(error)}") from error


def _choose(files: Iterable[str]) -> str | None:
    projectors = sorted(file for file in files if file.endswith(".gguf") and "mmproj" in PurePosixPath(file).name)
    preferred = (file for kind in _PREFERRED_TYPES for file in with_quant(projectors, kind))
    return next(preferred, projectors[0] if projectors else None)
