"""Sizes the engine for the GPU, and checks the kernels there unless that has been done. A server runs it as a child.

It reads the pickled weights and settings, and writes the pickled EngineLimits or StartupError.
"""

import logging
import os
import pickle
import sys

from warmslot.doctor import record
from warmslot.doctor.kernels import compare_kernels
from warmslot.errors import StartupError
from warmslot.kernels.interface import EngineLimits
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.loading.builder import gpu_memory, plan_limits
from warmslot.loading.gpu import UnusableGpuError, open_gpu
from warmslot.logs import start_logging
from warmslot.models.architecture import build_ops, kv_shape
from warmslot.models.spec import ModelWeights
from warmslot.settings import DeviceSettings
from warmslot.speculative.building import drafter_ops

log = logging.getLogger("warmslot.doctor")


def used_features(weights: ModelWeights, settings: DeviceSettings) -> set[str]:
    """Names the groups of kernels that the model needs, so that only those are checked."""
    from warmslot.kernels.reference.comparisons import features_of, kv_features  # they need torch

    features = features_of(build_ops(weights)) | ({"drafts"} if settings.draft.drafters else set())
    if weights.drafter:
        features |= features_of(drafter_ops(weights.drafter)) | ({"borrowed kv"} if weights.has_assistant else set())
    shapes = [kv_shape(each.spec) for each in (weights, weights.drafter) if each]
    return features.union(*(kv_features(kv.format, heads.head_size) for kv in shapes for heads in kv.paged))


def preflight(weights: ModelWeights, settings: DeviceSettings) -> EngineLimits:
    gpu = open_gpu()
    try:
        limits = plan_limits(weights, settings, gpu_memory(weights, settings, gpu.free_bytes))
    except ValueError as error:  # no kernel takes the model's shape
        raise UnusableGpuError(str(error)) from error
    fingerprint = record.fingerprint(gpu)
    if unchecked := used_features(weights, settings) - record.passed(fingerprint):
        log.info("comparing the kernels with their references, once for this GPU and this kind of model")
        for name, fault in compare_kernels("cuda", thorough=False, features=unchecked):
            if fault:
                raise StartupError(
                    f"refusing to serve wrong numbers: on the {gpu.name}, the check of {name} fails ({fault}); "
                    "`warmslot doctor` runs every check, and --device cpu avoids the GPU"
                )
        record.note_pass(fingerprint, unchecked)
    log.info("running on %s, with KV for %d tokens", gpu.name, limits.pages * PAGE_TOKENS)
    return limits


def main() -> None:
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # whatever a library prints stays out of the answer
        weights, settings = pickle.load(sys.stdin.buffer)
        start_logging(settings.verbose)
        try:
            pickle.dump(preflight(weights, settings), answer)
        except StartupError as error:
            pickle.dump(error, answer)


if __name__ == "__main__":
    main()
