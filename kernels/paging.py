"""The size of a KV page, for those who cannot afford to import numpy."""

PAGE_TOKENS = 64


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)
