"""One repository's folder in the hub cache, and what is known of the commits in it.

A snapshot holds only those files of its commit that some program has asked for. So Warmslot keeps the hub's listing
of each commit that it uses, in warmslot/COMMIT.json, which tells what the snapshot lacks.
"""

import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
from huggingface_hub import constants, errors, get_cached_repo_tree

from warmslot.models.hub.client import Listing


class _Record(msgspec.Struct):
    """The content of warmslot/COMMIT.json. Its field names are a stored format."""

    version: Literal[1]
    files: list[str] | None  # None if all that is known is that the commit was once the newest


class Snapshot(NamedTuple):
    """The files of one commit that are in the cache."""

    folder: Path
    files: list[str]  # the files that the folder holds
    listed: list[str] | None  # all the files of the commit, if they are known
    is_main: bool
    was_main: bool  # also true if it still is; any other snapshot may be a revision that some program pinned

    @property
    def commit(self) -> str:
        return self.folder.name


class RepoCache:
    def __init__(self, repo: str) -> None:
        self._repo = repo
        self.root = Path(os.environ.get("LLAMA_CACHE") or constants.HF_HUB_CACHE).expanduser().absolute()
        self._folder = self.root / f"models--{repo.replace('/', '--')}"
        self.blobs = self._folder / "blobs"

    def snapshot_folder(self, commit: str) -> Path:
        return self._folder / "snapshots" / commit

    def lock_path(self, etag: str) -> Path:
        """Returns the file that huggingface_hub locks while it downloads that blob."""
        return self.root / ".locks" / self._folder.name / f"{etag}.lock"

    def snapshots(self) -> list[Snapshot]:
        """Returns the snapshots, except those that are known to be of another branch or of a tag."""
        refs, found = self._refs(), []
        for folder in sorted(self._folder.glob("snapshots/*/")):
            record, is_main = self._record(folder.name), folder.name == refs.get("main")
            if is_main or record or folder.name not in refs.values():
                files = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
                found.append(Snapshot(folder, files, self.listed(folder.name), is_main, is_main or bool(record)))
        return found

    def listed(self, commit: str) -> list[str] | None:
        """Returns all the files of a commit, if Warmslot or `hf download` has kept its listing."""
        if (record := self._record(commit)) and record.files is not None:
            return record.files
        with suppress(errors.CachedRepoTreeNotFoundError, OSError, ValueError):
            return [entry.path for entry in get_cached_repo_tree(self._repo, revision=commit, cache_dir=self.root)]
        return None

    def is_known_absent(self, commit: str, file: str) -> bool:
        """Tells whether huggingface_hub has asked for the file, and noted that the commit has none."""
        return (self._folder / ".no_exist" / commit / file).exists()

    def keep_listing(self, listing: Listing) -> None:
        self._write(f"warmslot/{listing.commit}.json", msgspec.json.encode(_Record(1, listing.files)))

    def set_main(self, commit: str) -> None:
        if (previous := self._refs().get("main")) == commit:
            return
        if previous and previous.isalnum() and not self._record(previous):
            self._write(f"warmslot/{previous}.json", msgspec.json.encode(_Record(1, None)))
        self._write("refs/main", commit.encode())

    def _refs(self) -> dict[str, str]:
        folder, refs = self._folder / "refs", {}
        for path in folder.rglob("*"):
            with suppress(OSError, UnicodeDecodeError):
                refs[path.relative_to(folder).as_posix()] = path.read_text().strip()
        return refs

    def _record(self, commit: str) -> _Record | None:
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode((self._folder / "warmslot" / f"{commit}.json").read_bytes(), type=_Record)
        return None

    def _write(self, name: str, content: bytes) -> None:
        """Writes a file atomically, if it can. A read-only cache still works, but asks the hub at each start."""
        path, temporary = self._folder / name, self._folder / f".{secrets.token_hex(8)}.tmp"
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                temporary.write_bytes(content)
                temporary.replace(path)
            finally:
                temporary.unlink(missing_ok=True)
