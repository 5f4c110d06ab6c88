"""Builds the KV shape and the runner of a model that has a drafter."""

from collections.abc import Callable, Sequence
from typing import cast

from warmslot.kernels.drafted_kv import DraftedKv, drafter_limits
from warmslot.kernels.interface import EngineLimits, ModelRunner
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.ops import Op
from warmslot.models.architecture import build_ops, head_ops, kv_shape
from warmslot.models.spec import ModelWeights
from warmslot.speculative.draft_model import DraftModelRunner
from warmslot.speculative.mtp import MtpRunner


def with_drafter(kv: KvShape, weights: ModelWeights) -> KvShape:
    """Adds the drafter's KV, if there is a drafter, to that of some or all of the model's layers."""
    if not weights.drafter:
        return kv
    spec = weights.drafter.spec
    return DraftedKv.of(kv, kv_shape(spec), spec.hidden_size * spec.is_mtp_head)


def drafter_ops(drafter: ModelWeights) -> list[Op]:
    return head_ops(drafter).ops if drafter.spec.is_mtp_head else build_ops(drafter)


def drafting_runner(
    target: ModelRunner,
    weights: ModelWeights,
    limits: EngineLimits,
    build: Callable[[Sequence[Op], KvShape, EngineLimits], ModelRunner],
    min_probability: float = 0.0,
) -> ModelRunner:
    assert weights.drafter
    kv = cast(DraftedKv, with_drafter(kv_shape(weights.spec), weights))
    sizes = kv.drafter, drafter_limits(kv.drafter, limits)
    if not kv.hidden_size:
        return DraftModelRunner(target, build(build_ops(weights.drafter), *sizes), kv, limits, min_probability)
    ops, hidden, carried = head_ops(weights.drafter)
    return MtpRunner(target, build(ops, *sizes), kv, limits, min_probability, hidden, carried)
