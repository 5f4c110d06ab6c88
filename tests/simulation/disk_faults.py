"""What may happen to the disk tier's folder under a running server."""

import errno
from pathlib import Path

from warmslot.cache.disk.file_format import HEADER_BYTES, checksum, create_private_file, read_header


class Killed(BaseException):
    """The slot that is writing dies."""


class DiskFaults:
    def __init__(self, rng, folder, seen):
        self.folder = Path(folder) / "warmslot-pages-v1"
        self._rng, self._seen = rng, seen
        self._failures = []
        self._damaged = set()

    def create_file(self, path):
        """Stands in for the store's own function."""
        file = create_private_file(path)
        self._seen["page written"] += 1
        if self._failures:
            file.close()
            raise self._failures.pop()
        return file

    def inject(self):
        rng, pages = self._rng, sorted(self.folder.glob("*.kv"))
        faults = ("full", "kill", "index lost", "index damaged", "page lost", "page damaged", "page unusable")
        fault, page = rng.choice(faults if pages else faults[:2]), pages and rng.choice(pages)
        self._seen[f"disk: {fault}"] += 1
        if fault == "full":
            self._failures += [OSError(errno.ENOSPC, "full") for _ in range(rng.choice((1, 5)))]
        elif fault == "kill":
            self._failures.append(Killed())
        elif fault == "index lost":
            (self.folder / "index.sqlite").unlink(missing_ok=True)
        elif fault == "index damaged":
            (self.folder / "index.sqlite").write_bytes(b"junk" * 100)
        elif fault == "page lost":
            page.unlink()
        elif page not in self._damaged:
            self._damaged.add(page)
            page.write_bytes(self._flipped(page) if fault == "page damaged" else _not_finite(page))

    def _flipped(self, page):
        content = bytearray(page.read_bytes())
        content[self._rng.randrange(len(content))] ^= 1
        return content


def _not_finite(page):
    """Returns the page's file with a NaN in it, and checksums that are right."""
    with page.open("rb") as file:
        header = read_header(file, bytes.fromhex(page.stem))
    blob = b"\xff\xff" + page.read_bytes()[HEADER_BYTES + 2 :]
    return header._replace(blob_checksum=checksum(blob)).encode() + blob
