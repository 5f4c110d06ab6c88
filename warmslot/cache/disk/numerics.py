"""Tells from two runners' `numerics`, such as "cpu/avx2/3", whether an upgrade has made the pages of one useless."""

import re

UNRECORDED = "cpu/any/2, cuda/any/1, reference/any/1"
"""Stands for the numerics of the releases that did not record theirs. Any of these may have computed their pages."""

_BACKEND_AND_VERSION = re.compile(r"\b(cpu|cuda|reference)(?:/[^/\s]+)+?/(\d+)\b")


def is_outdated(saved: str, current: str) -> bool:
    """Returns whether a backend that both use had a lower version. Other backends and hardware say nothing."""
    saved_versions, versions = _versions(saved), _versions(current)
    return any(saved_versions[backend] < versions[backend] for backend in saved_versions.keys() & versions.keys())


def _versions(numerics: str) -> dict[str, int]:
    return {backend: int(version) for backend, version in _BACKEND_AND_VERSION.findall(numerics)}
