"""Sizes the engine for the GPU, and checks and tunes the kernels there unless that has been done.

A server runs it as a child. That reads the pickled arguments of `preflight`, and writes its result or its StartupError.
"""

import hashlib
import logging
import math
import os
import pickle
import sys
from typing import Any

from warmslot.doctor import record
from warmslot.doctor.kernels import compare_kernels
from warmslot.errors import StartupError
from warmslot.kernels.cuda.runtime import switches
from warmslot.kernels.cuda.runtime.choices import Choice
from warmslot.kernels.interface import EngineLimits
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.loading.builder import gpu_memory, plan_limits
from warmslot.loading.gpu import FailedCheckError, UnusableGpuError, open_gpu
from warmslot.loading.offload import Offload
from warmslot.logs import start_logging
from warmslot.machine import is_simulated
from warmslot.models.architecture import build_ops, kv_shape
from warmslot.models.spec import ModelWeights
from warmslot.settings import DeviceSettings, Rank
from warmslot.speculative.building import drafter_ops

log = logging.getLogger("warmslot.doctor")

FIRST_TUNING_S = 45
"""The tuner begins no trial after this time, so that a first start spends under a minute on it."""

THOROUGH_REPEATS = 20


def used_features(weights: ModelWeights, settings: DeviceSettings) -> set[str]:
    """Names the groups of kernels that the model needs, so that only those are checked."""
    from warmslot.kernels.reference.comparisons import features_of, kv_features  # they need torch

    features = features_of(build_ops(weights)) | ({"drafts"} if settings.draft.drafters else set())
    if weights.drafter:
        features |= features_of(drafter_ops(weights.drafter)) | ({"borrowed kv"} if weights.has_assistant else set())
    shapes = [kv_shape(each.spec) for each in (weights, weights.drafter) if each]
    return features.union(*(kv_features(each.format, each.head_size) for kv in shapes for each in kv.groups))


def preflight(
    weights: ModelWeights, settings: DeviceSettings, fallbacks: int = 0, tunes_at_length: bool = False
) -> tuple[EngineLimits, Rank]:
    """Returns the limits, and the settings' rank with the way to launch kernels on its GPU.

    Unless the record has a pass already, the check runs with the first `fallbacks` of `switches.FALLBACKS` set.
    """
    gpu, features = open_gpu(), used_features(weights, settings)
    fingerprint = _fingerprint_to_use(record.fingerprint(gpu), features, fallbacks)
    added = [switch for switch in fingerprint["switches"] if not switches.is_set(switch)]
    switches.turn_on(added)
    try:
        free_bytes = sys.maxsize if tunes_at_length else gpu.free_bytes  # the tuner holds only a few matrices at once
        limits = plan_limits(weights, settings, gpu_memory(weights, settings, free_bytes))
    except ValueError as error:  # no kernel takes the model's shape
        raise UnusableGpuError(str(error)) from error
    if unchecked := features - record.read(fingerprint).features:
        log.info("comparing the kernels with their references, once for this GPU and this kind of model")
        for name, fault in compare_kernels("cuda", thorough=False, features=unchecked):
            if fault:
                raise FailedCheckError(f"on the {gpu.name}, the check of {name} fails ({fault})")
        record.add(fingerprint, features=unchecked)
    if added:
        message = "the kernels pass their check only with %s set, which costs speed; `warmslot doctor --report FILE`"
        log.warning(message + " writes what a bug report needs", " and ".join(added))
    choices = _choices(Offload.of(weights, settings), limits, fingerprint, tunes_at_length)
    if not tunes_at_length:
        log.info("running on %s, with KV for %d tokens", gpu.name, limits.pages * PAGE_TOKENS)
    *_, rank = Rank(range(len(weights.spec.layers))), *settings.assigned.ranks
    return limits, rank._replace(switches=switches.all_set(), choices=tuple(choices.items()))


def _fingerprint_to_use(own: dict[str, Any], features: set[str], fallbacks: int) -> dict[str, Any]:
    """Prefers the fewest switches under which all the features have passed before."""
    each = record.with_fallbacks(own)
    return next((one for one in each if features <= record.read(one).features), each[fallbacks])


def _choices(offload: Offload, limits: EngineLimits, fingerprint: dict[str, Any], at_length: bool) -> dict[str, Choice]:
    """Tunes a model once. Its turn is recorded beforehand, so that a trial which crashes is not tried again."""
    from warmslot.kernels.cuda.tuning import choice_names, tune

    model, known = (offload.device_ops(), offload.device_kv, limits), record.read(fingerprint)
    names = choice_names(*model)
    digest = hashlib.sha256("\n".join(sorted(names)).encode()).hexdigest()[:16]
    is_due = not (digest in known.tuned or names <= known.choices.keys() or is_simulated())
    found = {}
    if (at_length or is_due) and not switches.is_set(switches.PLAIN_TILES):
        log.info("timing the ways to launch the kernels, once for this GPU and these shapes")
        record.add(fingerprint, tuned=[digest])
        found = tune(*model, math.inf, THOROUGH_REPEATS) if at_length else tune(*model, FIRST_TUNING_S)
        found = found if at_length else {name: each for name, each in found.items() if name not in known.choices}
        record.add(fingerprint, choices=found)
    return {name: choice for name, choice in (known.choices | found).items() if name in names}


def main() -> None:
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # whatever a library prints stays out of the answer
        weights, settings, fallbacks = pickle.load(sys.stdin.buffer)
        start_logging(settings.verbose)
        try:
            pickle.dump(preflight(weights, settings, fallbacks), answer)
        except StartupError as error:
            pickle.dump(error, answer)


if __name__ == "__main__":
    main()
