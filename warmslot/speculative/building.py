"""Builds the KV shape and the runner of a model that has a drafter."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from warmslot.kernels.drafted_kv import DraftedKv, drafter_limits
from warmslot.kernels.interface import EngineLimits, ModelRunner
from warmslot.kernels.kv_spec import KvShape
from warmslot.kernels.ops import Op, Sample
from warmslot.models.architecture import build_ops, kv_shape
from warmslot.models.drafter_graphs import assistant_ops, head_ops
from warmslot.models.spec import ModelWeights
from warmslot.speculative.assistant import AssistantRunner
from warmslot.speculative.draft_model import DraftModelRunner
from warmslot.speculative.mtp import MtpRunner

Build = Callable[[Sequence[Op], KvShape, EngineLimits], ModelRunner]


def with_drafter(kv: KvShape, weights: ModelWeights) -> KvShape:
    """Adds the drafter's KV, if there is a drafter with any, to that of some or all of the model's layers."""
    if not weights.drafter or weights.has_assistant:
        return kv
    spec = weights.drafter.spec
    return DraftedKv.of(kv, kv_shape(spec), spec.hidden_size * spec.is_mtp_head)


def drafter_ops(drafter: ModelWeights, layers: range | None = None) -> list[Op]:
    """Here and below, `layers` are those of the target that lie on the drafter's device."""
    if drafter.spec.assistant:
        return assistant_ops(drafter, layers).ops
    return head_ops(drafter).ops if drafter.spec.is_mtp_head else build_ops(drafter)


def drafter_sizes(
    drafter: ModelWeights, limits: EngineLimits, layers: range | None = None
) -> tuple[KvShape, EngineLimits]:
    """Returns what the drafter's own runner is built for. An assistant computes one token of a sequence at a time."""
    if assistant := drafter.spec.assistant:
        own = replace(limits, batch_tokens=limits.sequences, draft_tokens=0, image_room=0, scored_tokens=0)
        return kv_shape(assistant.target, layers).borrowed(), own
    return (kv := kv_shape(drafter.spec)), drafter_limits(kv, limits)


def drafting_runner(
    target: ModelRunner, weights: ModelWeights, limits: EngineLimits, build: Build, min_probability: float = 0.0
) -> ModelRunner:
    """Joins a model with a drafter that has KV of its own."""
    assert weights.drafter
    kv = cast(DraftedKv, with_drafter(kv_shape(weights.spec), weights))
    sizes = drafter_sizes(weights.drafter, limits)
    if not kv.hidden_size:
        return DraftModelRunner(target, build(build_ops(weights.drafter), *sizes), kv, limits, min_probability)
    ops, hidden, carried = head_ops(weights.drafter)
    return MtpRunner(target, build(ops, *sizes), kv, limits, min_probability, hidden, carried)


class LastPart(NamedTuple):
    """The part of a target that lies on the last device, whose KV and hidden states an assistant reads."""

    weights: ModelWeights  # a shard, if the model is tensor parallel
    layers: range
    ops: Sequence[Op]


def assisted_runner(
    target: ModelRunner,
    last: LastPart,
    weights: ModelWeights,
    limits: EngineLimits,
    build: Build,
    min_probability: float = 0.0,
) -> ModelRunner:
    """`build` must place the assistant beside the runner of the last part."""
    drafter = last.weights.drafter
    assert drafter
    ops, hidden, carried = assistant_ops(drafter, last.layers)
    of_target = next(op.hidden for op in last.ops if isinstance(op, Sample) and op.hidden)
    assistant = build(ops, *drafter_sizes(drafter, limits, last.layers))
    return AssistantRunner(target, assistant, kv_shape(weights.spec), min_probability, of_target, hidden, carried)
