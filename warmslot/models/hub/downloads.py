"""Downloads a file into the cache so that a later start can resume it. huggingface_hub always starts at byte 0."""

import hashlib
import logging
import re
import shutil
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download
from huggingface_hub.file_download import are_symlinks_supported, http_get
from huggingface_hub.utils import WeakFileLock

from warmslot.errors import StartupError
from warmslot.kernels.progress import Progress
from warmslot.models.hub.cache import RepoCache
from warmslot.models.hub.client import HubClient

logger = logging.getLogger("warmslot.models")

_ABANDONED_S = 14 * 24 * 3600
_LOCK_TIMEOUT_S = 0.05
_ETAG = re.compile(r"[\w-]+", re.ASCII)
_SHA256 = re.compile(r"[0-9a-f]{64}")  # the ETag of a large file
_PARTIAL = re.compile(r"(?P<etag>[\w-]+)\.(?:(?P<tag>warmslot-[0-9a-f]+)|[0-9a-f]{8})\.incomplete", re.ASCII)
"""Our tag is a hash of the file's name. huggingface_hub puts a random number there, and never resumes its file."""


def download(hub: HubClient, cache: RepoCache, commit: str, file: str) -> Path:
    if file.startswith("/") or ".." in file.split("/"):
        raise StartupError(f"the hub lists {file!r}, which is outside the repository")
    if (path := cache.snapshot_folder(commit) / file).exists():
        return path
    with hub.requesting():
        url = hub.url(commit, file)
        found = get_hf_file_metadata(url, token=hub.token, endpoint=hub.endpoint, retry_on_errors=True)
        etag, size = found.etag or "", found.size or 0
        # The hub serves a larger file only through Xet, which cannot resume.
        if _ETAG.fullmatch(etag) and 0 < size <= constants.MAX_HTTP_DOWNLOAD_SIZE:
            _download_blob(hub, cache, url, file, path, etag, size)
        # This finds the blob, and links it into the snapshot.
        where: dict[str, Any] = {"revision": commit, "cache_dir": cache.root, "endpoint": hub.endpoint}
        return Path(hf_hub_download(hub.repo, file, token=hub.token, tqdm_class=Progress, **where))


def remove_orphans(cache: RepoCache, wanted_etag: str = "", wanted_tag: str = "") -> None:
    """Removes the partial files that nothing will resume, such as other versions of the one that is wanted now."""
    for path in cache.blobs.glob("*.incomplete"):
        if not (match := _PARTIAL.fullmatch(path.name)) or match["etag"] == wanted_etag:
            continue
        with suppress(OSError):  # such as the lock's timeout, if a process is writing the file
            is_abandoned = time.time() - path.stat().st_mtime > _ABANDONED_S
            if match["tag"] in (None, wanted_tag) or is_abandoned or (cache.blobs / match["etag"]).exists():
                with WeakFileLock(cache.lock_path(match["etag"]), timeout=_LOCK_TIMEOUT_S):
                    path.unlink()


def _download_blob(hub: HubClient, cache: RepoCache, url: str, file: str, path: Path, etag: str, size: int) -> None:
    """Downloads or resumes a blob. Without symbolic links it goes straight to `path`, to spare the library's copy."""
    tag = f"warmslot-{hashlib.sha256(file.encode()).hexdigest()[:8]}"
    blob, partial = cache.blobs / etag, cache.blobs / f"{etag}.{tag}.incomplete"
    for folder in cache.blobs, cache.lock_path(etag).parent, path.parent:
        folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(WeakFileLock(cache.lock_path(etag), timeout=1))
        except TimeoutError:
            logger.info("waiting for another process that is downloading %s", file)
            stack.enter_context(WeakFileLock(cache.lock_path(etag)))
        remove_orphans(cache, etag, tag)
        if blob.exists() or path.exists():
            return
        if kept := partial.stat().st_size if partial.exists() else 0:
            logger.info("resuming the download of %s at %s of %s bytes", file, f"{kept:,}", f"{size:,}")
            if kept <= size:
                _append(hub, url, file, partial, kept, size)
            if not _is_sound(partial, etag, size):
                logger.warning("what an earlier start downloaded of %s is damaged, so it is downloaded again", file)
                partial.unlink()
        if not partial.exists() or not kept:
            _append(hub, url, file, partial, 0, size)
        partial.replace(blob if are_symlinks_supported(cache.blobs.parent) else path)


def _append(hub: HubClient, url: str, file: str, partial: Path, kept: int, size: int) -> None:
    if (free := shutil.disk_usage(partial.parent).free) < size - kept:
        raise StartupError(
            f"{file} needs {(size - kept) / 1e9:.1f} GB more in {partial.parent}, which has {free / 1e9:.1f} GB free; "
            "LLAMA_CACHE or HF_HOME chooses another folder"
        )
    with partial.open("ab") as out:
        options: dict[str, Any] = {"headers": hub.headers(), "displayed_filename": file, "tqdm_class": Progress}
        http_get(url, out, resume_size=kept, expected_size=size, **options)


def _is_sound(partial: Path, etag: str, size: int) -> bool:
    if partial.stat().st_size != size or not _SHA256.fullmatch(etag):
        return partial.stat().st_size == size
    with partial.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == etag
