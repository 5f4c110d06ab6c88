"""Shares the cores between pytest's workers."""

import gc
import os

import pytest

LONGEST_FIRST = ("kernels", "cuda", "models", "http", "runtime", "cluster", "dialects", "doctor", "cli", "multimodal")
"""The workers take these folders first, so that none is left alone with a long one at the end."""

if "PYTEST_XDIST_WORKER" in os.environ:  # each has one core, where a second thread of torch or numpy would only spin
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(variable, "1")


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would start with the folders that have the most tests


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports a million objects that last to the end. Python's cycle collector need not walk them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(10_000, 5, 5)
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """A folder's tests share servers, so one worker runs them all."""
    if "PYTEST_XDIST_WORKER" in os.environ and config.pluginmanager.hasplugin("xdist"):
        ranks = {folder: rank for rank, folder in enumerate(LONGEST_FIRST)}
        items.sort(key=lambda item: ranks.get(item.path.parent.name, len(ranks)))
        for item in items:
            item.add_marker(pytest.mark.xdist_group(item.path.parent.name))
