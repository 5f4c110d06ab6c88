"""Choosing a model's files on the Hugging Face hub, and downloading them into its cache."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, hf_hub_download
from tqdm import tqdm

from warmslot.errors import StartupError
from warmslot.models.folder_config import CONFIG_FILE, model_config, read_config
from warmslot.models.folder_reader import SMALL_FILES, TOKENIZER_FILE
from warmslot.models.gguf_names import PREFERRED_QUANTS, models_among, parts_of, unsupported_quant, with_quant
from warmslot.models.safetensors_files import SHARD_INDEX, SINGLE_FILE, weight_files
from warmslot.models.unpacking import unsupported

logger = logging.getLogger("warmslot.models")

_LISTING_TIMEOUT_S = 20
_RECHECK_TIMEOUT_S = 2  # when the cache has something to fall back on
_FOLDER = ""  # chosen in place of a GGUF file: the repository's safetensors


@dataclass(frozen=True)
class HubRequest:
    repo: str
    quant: str
    file: str
    prefer_gguf: bool  # where the repository has safetensors too


def fetch(request: HubRequest, token: str | None) -> Path:
    """A GGUF file or a safetensors folder in the cache. The hub is asked only if it may have a better match."""
    cached = _find_in_cache(request)
    if cached and _is_first_choice(request, cached):
        return cached
    try:
        with _hub_errors():
            timeout_s = _RECHECK_TIMEOUT_S if cached else _LISTING_TIMEOUT_S
            listing = HfApi(token=token).model_info(request.repo, timeout=timeout_s).siblings or []
    except StartupError as error:
        if not cached:
            raise
        logger.info("using the cached %s: %s", request.repo, error)
        return cached
    files = [entry.rfilename for entry in listing]
    choice = _choose(request, files)
    if choice == _FOLDER:
        return _download_folder(request.repo, files, token)
    return _download_gguf(request.repo, choice, token)


def _find_in_cache(request: HubRequest) -> Path | None:
    storage = Path(constants.HF_HUB_CACHE).expanduser().absolute() / f"models--{request.repo.replace('/', '--')}"
    with suppress(OSError, StartupError):
        snapshot = storage / "snapshots" / (storage / "refs" / "main").read_text().strip()
        files = sorted(path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file())
        choice = _choose(request, files)
        if choice != _FOLDER or all(path.exists() for path in weight_files(snapshot)):
            return snapshot / choice
    return None


def _is_first_choice(request: HubRequest, cached: Path) -> bool:
    if request.file or request.quant:
        return True
    if request.prefer_gguf:
        return cached.is_file() and any(with_quant([cached.name], quant) for quant in PREFERRED_QUANTS[:2])
    return cached.is_dir()


def _choose(request: HubRequest, files: Collection[str]) -> str:
    ggufs = models_among(files)
    offer = f"its GGUF files are {', '.join(ggufs)}" if ggufs else "it has no GGUF files"
    if request.file:
        if request.file not in files:
            raise StartupError(f"the repository has no file {request.file}; {offer}")
        return _unless_refused(parts_of(request.file)[0], files)
    if request.quant:
        if not (matches := with_quant(ggufs, request.quant)):
            raise StartupError(f"the repository has no {request.quant} file; {offer}")
        return _unless_refused(matches[0], files)
    usable = [file for file in ggufs if not unsupported_quant(file) and set(parts_of(file)) <= set(files)]
    has_safetensors = SINGLE_FILE in files or SHARD_INDEX in files
    if has_safetensors and {CONFIG_FILE, TOKENIZER_FILE} <= set(files) and not (usable and request.prefer_gguf):
        return _FOLDER
    if usable:
        return next((file for quant in PREFERRED_QUANTS for file in with_quant(usable, quant)), usable[0])
    raise StartupError(
        f"the repository has neither safetensors with {CONFIG_FILE} and {TOKENIZER_FILE}, "
        f"nor a complete GGUF model; {offer}"
    )


def _unless_refused(file: str, files: Collection[str]) -> str:
    """Spares the download of a file whose name says that it would be refused."""
    if not file.endswith(".gguf"):
        raise StartupError(f"{file} is not a GGUF file; leave out --hf-file to load safetensors")
    if quant := unsupported_quant(file):
        raise StartupError(unsupported(quant))
    if missing := [part for part in parts_of(file) if part not in files]:
        raise StartupError(f"the repository lacks {missing[0]}, which is a part of the model")
    return file


def _download_gguf(repo: str, file: str, token: str | None) -> Path:
    """All parts come from the commit of the first."""
    first = _download(repo, file, token)
    for part in parts_of(file)[1:]:
        _download(repo, part, token, commit=first.parents[file.count("/")].name)
    return first


def _download_folder(repo: str, files: Collection[str], token: str | None) -> Path:
    """The weights come last, so that a folder which has them is complete."""
    folder = _download(repo, CONFIG_FILE, token).parent
    model_config(read_config(folder))  # refuses an unsupported model before its weights are fetched
    commit = folder.name
    for file in SMALL_FILES:
        if file in files:
            _download(repo, file, token, commit)
    for file in [SINGLE_FILE] if SINGLE_FILE in files else [path.name for path in weight_files(folder)]:
        _download(repo, file, token, commit)
    return folder


def _download(repo: str, file: str, token: str | None, commit: str | None = None) -> Path:
    with _hub_errors():  # the hub's own progress bar would stay silent when stderr is a log
        return Path(hf_hub_download(repo, file, revision=commit, token=token, tqdm_class=tqdm))


@contextmanager
def _hub_errors() -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise StartupError(
            "the repository is gated; accept its terms on the hub, then pass --hf-token or set HF_TOKEN"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise StartupError("the hub has no such repository, or it is private and needs --hf-token") from error
    except errors.OfflineModeIsEnabled as error:
        raise StartupError("it is not in the cache, and HF_HUB_OFFLINE is set") from error
    except errors.HfHubHTTPError as error:
        raise StartupError(f"the hub answered {error.response.status_code} for {error.response.url}") from error
    except Exception as error:  # the HTTP client's, the transfer library's and the disk's share no base
        raise StartupError(f"cannot download from {constants.ENDPOINT}: {str(error) or repr(error)}") from error
