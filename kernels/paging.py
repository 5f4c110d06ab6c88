"""The size of a KV page, in a module that does not import numpy."""

PAGE_TOKENS = 64


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def require_rows(offset: int, count: int) -> None:
    if not 0 <= offset <= offset + count <= PAGE_TOKENS:
        raise ValueError(f"{count} rows from row {offset} on do not lie in a page of {PAGE_TOKENS}")
