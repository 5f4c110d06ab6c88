"""Finds or downloads the model that a hub name means. The hub is asked only if the cache cannot settle that."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from warmslot.errors import OnlyDraftsError, StartupError
from warmslot.models.hub import headers
from warmslot.models.hub.cache import RepoCache, Snapshot
from warmslot.models.hub.choice import FOLDER, HubRequest, choose
from warmslot.models.hub.client import HubClient, Listing, NotOnHubError
from warmslot.models.hub.downloads import download, remove_orphans
from warmslot.models.loaders.gguf.file_names import parts_of, rank_of
from warmslot.models.loaders.hf.config import CONFIG_FILE
from warmslot.models.loaders.hf.reader import small_files
from warmslot.models.loaders.hf.safetensors_files import SHARD_INDEX, SINGLE_FILE, weight_files, weight_names
from warmslot.models.overrides import Overrides
from warmslot.models.reading import read_config, read_folder, read_gguf
from warmslot.settings import DeviceSettings

logger = logging.getLogger("warmslot.models")


class _Cached(NamedTuple):
    """A model all of whose weights are in a snapshot."""

    snapshot: Snapshot
    choice: str
    is_settled: bool  # it is what the name means at that commit and lacks no file, so the hub need not be asked
    linked_at: float

    @property
    def path(self) -> Path:
        return self.snapshot.folder / self.choice


def fetch(request: HubRequest, settings: DeviceSettings) -> Path:
    """Returns a GGUF file or a safetensors folder in the cache."""
    hub, cache = HubClient(request.repo, settings), RepoCache(request.repo)
    remove_orphans(cache)
    versions = _cached_versions(request, cache)
    cached = versions[0] if versions else None
    if cached and cached.is_settled:
        return cached.path
    try:
        listing, is_newest = _listing_to_use(request, hub, cached)
    except StartupError as error:
        if not cached:
            raise
        return _without_hub(versions, cache, error)
    choice = choose(request, listing.files)
    cache.keep_listing(listing)
    if choice == FOLDER:
        path = _download_folder(request, hub, cache, listing, settings)
    else:
        path = _download_gguf(request, hub, cache, listing.commit, choice, settings)
    if is_newest:
        cache.set_main(listing.commit)
    return path


def _cached_versions(request: HubRequest, cache: RepoCache) -> list[_Cached]:
    """Returns the versions of the best cached choice, newest first.

    Every snapshot counts, since fetching another file of the repository may have moved `main` on.
    """
    if not (found := list(_all_cached(request, cache))):
        return []
    choice = min(found, key=lambda each: (not each.is_settled, request.rank(each.choice), -each.linked_at)).choice
    versions = [each for each in found if each.choice == choice]
    return sorted(versions, key=lambda each: (not each.snapshot.is_main, not each.snapshot.was_main, -each.linked_at))


def _all_cached(request: HubRequest, cache: RepoCache) -> Iterator[_Cached]:
    for snapshot in cache.snapshots():
        with suppress(OSError, StartupError):  # it has no such model
            choice = choose(request, snapshot.files)
            weights = weight_files(snapshot.folder) if choice == FOLDER else [snapshot.folder / choice]
            if all(path.exists() for path in weights):
                linked_at = max((path.lstat().st_mtime for path in weights), default=0)
                yield _Cached(snapshot, choice, _is_settled(request, snapshot, choice), linked_at)


def _is_settled(request: HubRequest, snapshot: Snapshot, choice: str) -> bool:
    if not snapshot.was_main:
        return False
    is_best = request.file or request.quant or (request.prefer_gguf and choice != FOLDER and rank_of(choice) == 0)
    if is_best and request.is_whole_model:  # the best head may have another type than the name
        return True
    if snapshot.listed is None or choose(request, snapshot.listed) != choice:
        return False
    return choice != FOLDER or not set(_lacking(snapshot)) & set(snapshot.listed)


def _lacking(snapshot: Snapshot) -> list[str]:
    """Returns the files beside the weights that Warmslot would read, if the snapshot had them."""
    wanted = small_files(snapshot.listed or snapshot.files)
    return [file for file in wanted if file not in snapshot.files and file != SHARD_INDEX]


def _listing_to_use(request: HubRequest, hub: HubClient, cached: _Cached | None) -> tuple[Listing, bool]:
    """Returns a listing and whether it is the newest. Cached weights that the name still means keep their commit."""
    may_be_best = cached is not None and cached.choice != FOLDER and cached.snapshot.listed is None
    newest = hub.listing(is_patient=not may_be_best)
    if cached and cached.snapshot.was_main and cached.snapshot.commit != newest.commit:
        with suppress(NotOnHubError):  # the repository's history was rewritten
            if choose(request, newest.files) == cached.choice:
                return hub.listing(cached.snapshot.commit), False
    return newest, True


def _without_hub(versions: list[_Cached], cache: RepoCache, error: StartupError) -> Path:
    """Picks a cached version when the hub cannot be reached, and warns of what it may lack.

    A folder that another program has filled may lack the files for pooling, the template or the stop tokens.
    """
    cached, *older = versions
    snapshot = cached.snapshot
    lacking = _lacking(snapshot) if cached.choice == FOLDER else []
    for whole in older:
        if whole.is_settled and (missing := [file for file in lacking if file in whole.snapshot.files]):
            logger.warning("using the older copy %s, since the newest lacks %s", whole.path, ", ".join(missing))
            return whole.path
    if missing := [file for file in lacking if file in (snapshot.listed or ())]:
        raise StartupError(f"the cached copy lacks {', '.join(missing)}: {error}") from error
    unknown = [file for file in lacking if snapshot.listed is None and not cache.is_known_absent(snapshot.commit, file)]
    if unknown:
        logger.warning(
            "using a cached copy that may be incomplete. If the repository has any of %s, then pooling, the chat "
            "template or the stop tokens may be wrong; one start that reaches the hub settles it",
            ", ".join(unknown),
        )
    else:
        logger.info("using the cached %s; the hub may have a better choice, but %s", cached.path, error)
    return cached.path


def _download_gguf(
    request: HubRequest, hub: HubClient, cache: RepoCache, commit: str, file: str, settings: DeviceSettings
) -> Path:
    parts, folder = parts_of(file), cache.snapshot_folder(commit)
    if not all((folder / part).exists() for part in parts):
        header = headers.gguf_header(hub, commit, file)
        if request.is_whole_model:
            read_gguf(header, settings.source.quantize, Overrides.of(settings))
    first, *_ = [download(hub, cache, commit, part) for part in parts]
    return first


def _download_folder(
    request: HubRequest, hub: HubClient, cache: RepoCache, listing: Listing, settings: DeviceSettings
) -> Path:
    (commit, files), overrides = listing, Overrides.of(settings)
    folder = download(hub, cache, commit, CONFIG_FILE).parent
    with suppress(*() if request.is_whole_model else [OnlyDraftsError]):
        read_config(folder, overrides)  # refuses an unsupported family before even its tokenizer is fetched
    for file in small_files(files):
        if file in files:
            download(hub, cache, commit, file)
    # The single file comes last, since a snapshot that has it counts as complete.
    weights = sorted(weight_names(folder, files.__contains__), key=lambda file: file == SINGLE_FILE)
    if request.is_whole_model and not all((folder / file).exists() for file in weights):
        stored = [t for file in weights for t in headers.safetensors_header(hub, commit, file)]
        read_folder(folder, settings.source.quantize, stored, overrides)
    for file in weights:
        download(hub, cache, commit, file)
    return folder
