"""`warmslot cache`, which lists and clears what a --kv-disk-dir holds."""

import argparse
import os
import sqlite3
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path

from warmslot.cache.disk.contents import Contents, contents_of
from warmslot.cache.disk.folder import CacheFolder
from warmslot.cache.disk.store import with_index
from warmslot.chat.reply_file import ReplyFile
from warmslot.errors import WarmslotError

_PAGES_PER_LOCK = 64
"""A running server gets its turn at the folder after this many pages have been removed."""


def cache(arguments: Sequence[str]) -> None:
    options = _parse(arguments)
    parent = Path(options.folder).expanduser()
    with closing(CacheFolder(parent, time.time)) as folder, closing(ReplyFile(str(parent))) as replies:
        try:
            if not folder.path.exists():
                raise WarmslotError(f"{parent} holds no disk cache: expected the folder that --kv-disk-dir names")
            if folder.path.stat().st_uid != os.geteuid():  # an index that root rebuilt would be closed to the server
                raise WarmslotError(f"{folder.path} belongs to another user: run this command as the server's user")
            found = with_index(folder, contents_of)
            if options.action == "list":
                _list(found, replies)
            else:
                _clear(found, folder, replies, options.model)
        except (OSError, sqlite3.Error) as error:
            raise WarmslotError(f"cannot use {parent}: {error}") from error


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "warmslot cache", description="Lists or clears a disk cache, also beside a running server.", allow_abbrev=False
    )
    parser.add_argument("action", choices=["list", "clear"])
    folder = os.environ.get("LLAMA_ARG_KV_DISK_DIR")
    parser.add_argument("folder", nargs="?" if folder else None, default=folder, help="[LLAMA_ARG_KV_DISK_DIR]")
    parser.add_argument("--model", help="clear only the pages of this model, as `list` names it, and keep the replies")
    return parser.parse_args(arguments)


def _list(found: list[Contents], replies: ReplyFile) -> None:
    print(f"{'Sequences':>10}{'Tokens':>13}{'Checkpoints':>13}{'MiB':>10}  Model")
    for each in found:
        sizes = f"{each.sequences:>10,}{each.tokens:>13,}{each.checkpoints:>13,}{each.size_bytes / 2**20:>10,.1f}"
        print(f"{sizes}  {_name(each)}{' (outdated)' * each.is_outdated}")
    with suppress(FileNotFoundError):
        print(f"Stored replies take {replies.path.stat().st_size / 2**20:,.1f} MiB.")


def _clear(found: list[Contents], folder: CacheFolder, replies: ReplyFile, model: str | None) -> None:
    chosen = [each for each in found if model in (None, _name(each))]
    if model is not None and not chosen:
        raise WarmslotError(f"the cache has nothing of {model!r}; it has {', '.join(map(_name, found)) or 'no pages'}")
    for namespace in (namespace for each in chosen for namespace in each.namespaces):
        pages = iter(folder.index().subtree(namespace))
        while some := list(islice(pages, _PAGES_PER_LOCK)):
            index = folder.index()
            with folder.lock(), index.transaction():
                for page_hash in some:
                    for each in index.subtree(page_hash):  # a server may have continued it meanwhile
                        folder.remove(index, each)
            time.sleep(0.002)
    if model is None:
        replies.path.unlink(missing_ok=True)
    print(f"Removed {sum(each.size_bytes for each in chosen) / 2**20:,.1f} MiB of pages.")


def _name(contents: Contents) -> str:
    return "".join(char if char.isprintable() else "?" for char in contents.model) or "unrecorded"
