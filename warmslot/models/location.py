"""Turns the model that the user named into a local GGUF file or safetensors folder."""

import os
import re
from pathlib import Path

from warmslot.errors import OnlyDraftsError, StartupError
from warmslot.models.hub.choice import HubRequest
from warmslot.models.loaders.gguf.file_names import models_among
from warmslot.models.loaders.hf.safetensors_files import weight_files
from warmslot.settings import DeviceSettings

_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<quant>[\w.-]+))?", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".bin", ".json")


def locate(settings: DeviceSettings, *, is_whole_model: bool = True) -> tuple[str, Path]:
    """Returns the model's name and its absolute path. Without `is_whole_model`, it looks for an MTP head."""
    if (source := settings.source).hf_repo:
        return source.hf_repo, _from_hub(source.hf_repo, settings, is_whole_model, prefer_gguf=True)
    if not source.model:
        raise StartupError("no model was given; pass -m or -hf")
    if (path := _absolute(source.model)).exists():
        if source.hf_file:
            raise StartupError("--hf-file picks a file from a hub repository, and this is a local path")
        found = _in_folder(path) if path.is_dir() else _file_or_its_folder(path)
        return found.name, found
    if not _HUB_NAME.fullmatch(source.model) or source.model.lower().endswith(_FILE_SUFFIXES):
        raise StartupError("no such file or folder")
    if path.parent.is_dir():
        raise StartupError(f"no such file or folder in {path.parent} (for a hub repository of this name, use -hf)")
    try:
        return source.model, _from_hub(source.model, settings, is_whole_model, prefer_gguf=False)
    except OnlyDraftsError:
        raise
    except StartupError as error:
        raise StartupError(f"it is no local file or folder, and as a hub name: {error}") from error


def hub_snapshot(model_path: Path, settings: DeviceSettings) -> Path | None:
    """Returns the folder of the commit that `locate` took a model from, or None if the user named a local path."""
    if not settings.source.hf_repo and _absolute(settings.source.model).exists():
        return None
    return next((each for each in (model_path, *model_path.parents) if each.parent.name == "snapshots"), None)


def locate_head(model_path: Path, settings: DeviceSettings) -> Path | None:
    """Fetches the separate MTP head of the repository that `locate` took a model from. A local model has none."""
    if not (snapshot := hub_snapshot(model_path, settings)):
        return None
    repo, _, quant = (settings.source.hf_repo or settings.source.model).partition(":")
    choice = "/".join(model_path.relative_to(snapshot).parts)
    return _fetch(HubRequest(repo, quant, "", prefer_gguf=True, is_whole_model=False, head_of=choice), settings)


def _absolute(name: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(name)))  # noqa: PTH100, PTH111 - keeps links; never raises


def _from_hub(name: str, settings: DeviceSettings, is_whole_model: bool, *, prefer_gguf: bool) -> Path:
    if not (match := _HUB_NAME.fullmatch(name)):
        raise StartupError("a hub name has the form owner/repository[:quant]")
    request = HubRequest(match["repo"], match["quant"] or "", settings.source.hf_file, prefer_gguf, is_whole_model)
    return _fetch(request, settings)


def _fetch(request: HubRequest, settings: DeviceSettings) -> Path:
    from warmslot.models.hub.fetching import fetch  # slow to import, and a local file does without it

    return fetch(request, settings)


def _file_or_its_folder(path: Path) -> Path:
    if not path.is_file():
        raise StartupError("it is not a regular file")
    return path.parent if path.suffix == ".safetensors" and path in weight_files(path.parent) else path


def _in_folder(folder: Path) -> Path:
    names = sorted(path.name for path in folder.iterdir())
    if any(path.exists() for path in weight_files(folder)):
        return folder
    match models_among(names):
        case [only]:
            return folder / only
        case [_, *_] as several:
            raise StartupError(f"the folder holds several GGUF files; pass one of {', '.join(several)}")
    if pickled := [name for name in names if name.endswith((".bin", ".pth", ".pt"))]:
        raise StartupError(f"PyTorch checkpoints such as {pickled[0]} are not supported; use safetensors or GGUF")
    raise StartupError(f"the folder holds neither {weight_files(folder)[0].name} nor a GGUF file")
