"""A model that is split over several GGUF files. The first has the metadata, and each has some of the tensors."""

from pathlib import Path

from warmslot.errors import StartupError
from warmslot.models.files import failing_as
from warmslot.models.gguf_header import GgufHeader, read_header
from warmslot.models.gguf_names import parts_of


def read_joined_header(path: Path) -> GgufHeader:
    """Of a whole model, given any of its files."""
    parts = [path.with_name(name) for name in parts_of(path.name)]
    if len(parts) == 1 or (path.exists() and "split.count" not in read_header(path).metadata):
        header = read_header(path)
        if (count := header.metadata.get("split.count", 1)) not in (0, 1):
            raise StartupError(
                f"it is one of {count} parts of a split GGUF file, whose names must end as in -00001-of-00002.gguf"
            )
        return header
    if missing := [part.name for part in parts if not part.exists()]:
        raise StartupError(f"the split GGUF file lacks {missing[0]} ({len(missing)} of {len(parts)} parts are missing)")
    headers = [_read_part(part, index, len(parts)) for index, part in enumerate(parts)]
    tensors = {name: tensor for header in headers for name, tensor in header.tensors.items()}
    found, expected = sum(len(header.tensors) for header in headers), headers[0].metadata.get("split.tensors.count")
    if not found == len(tensors) == expected:
        raise StartupError(
            f"the parts do not belong together: they hold {found} tensors under {len(tensors)} names, "
            f"and the first counts {expected}"
        )
    return GgufHeader(headers[0].metadata, tensors)


def _read_part(path: Path, index: int, count: int) -> GgufHeader:
    with failing_as(path.name):
        header = read_header(path)
        if (header.metadata.get("split.no"), header.metadata.get("split.count")) != (index, count):
            raise StartupError(f"by its metadata, it is not part {index + 1} of {count}")
    return header
