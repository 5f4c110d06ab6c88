"""Joins the GGUF files of a split model. The first has the metadata, and each has some of the tensors."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

from warmslot.errors import StartupError
from warmslot.models.loaders.files import failing_as
from warmslot.models.loaders.gguf.file_names import parts_of
from warmslot.models.loaders.gguf.header import GgufHeader, read_header


def read_joined_header(
    path: Path, read: Callable[[Path], GgufHeader] = read_header, exists: Callable[[Path], bool] = Path.exists
) -> GgufHeader:
    """Returns the header of a whole model, given any of its files. The two functions may look on the hub."""
    parts = [path.with_name(name) for name in parts_of(path.name)]
    with failing_as(path.name) if len(parts) > 1 else nullcontext():
        given = read(path) if len(parts) == 1 or exists(path) else None
    if given and given.metadata.get("split.count", 1) in (0, 1):  # merging leaves 0
        return given
    if given and len(parts) == 1:
        raise StartupError(
            f"it is one of {given.metadata['split.count']} parts of a split GGUF file, "
            "whose names must end as in -00001-of-00002.gguf"
        )
    if missing := [part.name for part in parts if not exists(part)]:
        raise StartupError(f"the split GGUF file lacks {missing[0]} ({len(missing)} of {len(parts)} parts are missing)")
    headers = []
    for index, part in enumerate(parts):
        with failing_as(part.name):
            headers.append(header := given if given and part == path else read(part))
            if (header.metadata.get("split.no"), header.metadata.get("split.count")) != (index, len(parts)):
                raise StartupError(f"by its metadata, it is not part {index + 1} of {len(parts)}")
    tensors = {name: tensor for header in headers for name, tensor in header.tensors.items()}
    found, expected = sum(len(header.tensors) for header in headers), headers[0].metadata.get("split.tensors.count")
    if not found == len(tensors) == expected:
        raise StartupError(
            f"the parts do not belong together: they hold {found} tensors under {len(tensors)} names, "
            f"and the first counts {expected}"
        )
    return GgufHeader(headers[0].metadata, tensors)
