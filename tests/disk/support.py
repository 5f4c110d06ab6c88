"""Saving and loading as a slot does, with blobs that follow from a page's hash."""

import hashlib
import sqlite3
from contextlib import closing
from pathlib import Path

from warmslot.cache.disk.file_format import read_header
from warmslot.cache.disk.index import BASE_BYTES
from warmslot.cache.disk.store import DiskStore
from warmslot.cache.hashes import Identity, chain, pack

ROOT = Identity(b"weights", b"numerics").namespace(b"")
TOKEN_BYTES = 120
PAGE_COST = 3 * 4096  # the bytes that a full page takes of the budget


class Clock:
    now_s = 1e9

    def __call__(self):
        return self.now_s


def budget(pages):
    return BASE_BYTES + pages * PAGE_COST


def text(seed, count):
    return pack(range(seed * 1000, seed * 1000 + count))


def blob_of(key):
    return hashlib.shake_128(key.hash).digest(len(key.tokens) // 4 * TOKEN_BYTES)


def save(store, packed, root=ROOT):
    keys = list(chain(root, packed))
    return all(store.write(keys[i], blob_of(keys[i])) for i in store.missing(keys))


def load(store, packed, root=ROOT):
    """Returns how many tokens could be read, after checking every blob."""
    found, buffer = store.find(root, packed), memoryview(bytearray(64 * TOKEN_BYTES))
    for depth, key in enumerate(found.keys):
        if (size := store.read(key, buffer)) is None:
            return depth * 64
        assert buffer[:size] == blob_of(key)
    return found.tokens


def use(store, packed):
    store.touch(store.find(ROOT, packed).keys)


def open_store(folder, pages=100, clock=None):
    return DiskStore(folder, budget(pages), clock or Clock())


def pages_folder(folder):
    return Path(folder) / "warmslot-pages-v1"


def page_files(folder):
    return sorted(pages_folder(folder).glob("*.kv"))


def page_file(folder, packed, depth):
    return pages_folder(folder) / f"{list(chain(ROOT, packed))[depth].hash.hex()}.kv"


def bytes_on_disk(folder):
    return sum(path.lstat().st_blocks * 512 for path in Path(folder).rglob("*"))


def assert_sound(folder):
    """The index lists exactly the files, and every page can be reached."""
    headers = {}
    for path in page_files(folder):
        with path.open("rb") as file:
            headers[bytes.fromhex(path.stem)] = read_header(file, bytes.fromhex(path.stem))
    assert all(header.key.parent in headers or header.key.parent == ROOT for header in headers.values())
    with closing(sqlite3.connect(pages_folder(folder) / "index.sqlite")) as index:
        assert {name for (name,) in index.execute("SELECT name FROM pages")} == headers.keys()
