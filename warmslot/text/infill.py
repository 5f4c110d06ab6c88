"""Finds the tokens with which a code model is asked to fill in the middle of a file."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

_SPELLINGS = {
    "prefix": "<|fim_prefix|> <fim_prefix> <fim-prefix> <\uff5cfim\u2581begin\uff5c> <PRE> \u2581<PRE> <|code_prefix|>",
    "suffix": "<|fim_suffix|> <fim_suffix> <fim-suffix> <\uff5cfim\u2581hole\uff5c> <SUF> \u2581<SUF> <|code_suffix|>",
    "middle": "<|fim_middle|> <fim_middle> <fim-middle> <\uff5cfim\u2581end\uff5c> <MID> \u2581<MID> <|code_middle|>",
    "repository": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "file": "<|file_sep|>",
}


class InfillTokens(NamedTuple):
    prefix: int | None
    suffix: int | None
    middle: int | None
    repository: int | None  # it and the next introduce a repository's name and each of its files
    file: int | None

    @classmethod
    def find(cls, stated: Mapping[str, int | None], token_id: Callable[[str], int | None]) -> "InfillTokens":
        """Takes the ids that the model's files state, and looks the others up by their usual spellings."""
        found = ([stated.get(name), *map(token_id, _SPELLINGS[name].split())] for name in cls._fields)
        return cls(*(next((token for token in each if token is not None), None) for each in found))

    @property
    def missing(self) -> list[str]:
        """Names those of the three essential tokens that the vocabulary lacks."""
        return [name for name, token in zip(self._fields[:3], self, strict=False) if token is None]
