"""Compares layers that differ in their KV heads, or share KV, with the same backend running each layer alone."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from warmslot.kernels import ops
from warmslot.kernels.interface import EngineLimits, SequenceChunk
from warmslot.kernels.kv_format import KvFormat
from warmslot.kernels.kv_spec import KvHeads, KvShape
from warmslot.kernels.paging import PAGE_TOKENS, pages_for
from warmslot.kernels.reference.comparisons.backend import Backend, floats, require_equal
from warmslot.kernels.reference.comparisons.operations import Heads, attention_ops, read_pages
from warmslot.kernels.sampler_io import SamplerInput
from warmslot.kernels.split import join_layers


def matches_single_layers(backend: Backend, layers: Sequence[Heads], kv_format: KvFormat, steps: Sequence[int]) -> None:
    """Results, pages, shifted rows and states must have the same bits. Each layer has RoPE frequencies of its own."""
    numbered = list(enumerate(layers))
    results, blobs = _compute(backend, numbered, kv_format, steps, is_shared=True)
    alone = [_compute(backend, [layer], kv_format, steps, is_shared=False) for layer in numbered]
    require_equal(results[: len(layers)], [own for (own,), _ in alone], "the results of mixed and of single layers")
    require_equal(results[len(layers) :], results[: len(layers)], "the results over shared KV and over a layer's own")
    for what, (count, blob) in blobs.items():
        expected = join_layers([own[what][1] for _, own in alone if what in own], count)
        require_equal(blob, expected, f"the {what} of mixed and of single layers")


def _compute(
    backend: Backend, layers: Sequence[tuple[int, Heads]], kv_format: KvFormat, steps: Sequence[int], is_shared: bool
) -> tuple[list[bytes], dict[str, tuple[int, bytes]]]:
    """Returns each layer's results, and some blobs with their token counts. Each step ends with a save and restore.

    With `is_shared`, each layer has a second one at the end, which reads its KV with the same queries, and a third
    that does so only for the step's last row, which is sampled.
    """
    kv, length = KvShape(format=kv_format), sum(steps)
    op_list, sharing, inputs = list[ops.Op](), list[ops.Op](), {}
    of_sampled, sampled_outs = list[ops.Op](), {}
    for seed, heads in layers:
        (angles, store, attend), _, qkv, out = attention_ops(rng := np.random.default_rng(seed), heads)
        assert isinstance(store, ops.RopeStore) and isinstance(attend, ops.Attention)
        own, layer = KvHeads(heads.keys, heads.size), len(kv.sliding if heads.sliding else kv.paged)
        if heads.sliding:
            kv = replace(kv, sliding=(*kv.sliding, own), window=heads.window)
        else:
            kv = replace(kv, paged=(*kv.paged, own))
        op_list += angles, replace(store, layer=layer), replace(attend, layer=layer)
        inputs[qkv] = floats(rng, length, qkv.width)
        if is_shared:
            inputs[queries := ops.Buffer(out.width)] = inputs[qkv][:, : out.width]
            sharing.append(replace(store, layer=layer, qkv=queries, queries_only=True))
            sharing.append(replace(attend, layer=layer, qkv=queries, out=ops.Buffer(out.width)))
            widths = out.width, store.angles.width, out.width
            own_queries, own_angles, sampled_outs[out] = (ops.Buffer(width, sampled_only=True) for width in widths)
            op_list += ops.SelectSampled(queries, own_queries), ops.SelectSampled(store.angles, own_angles)
            of_sampled.append(replace(store, layer=layer, qkv=own_queries, angles=own_angles, queries_only=True))
            of_sampled.append(replace(attend, layer=layer, qkv=own_queries, out=sampled_outs[out]))
    results = {op.out: b"" for op in op_list + sharing if isinstance(op, ops.Attention)}
    count, position = pages_for(length), 0
    pages, spare, limits = range(count), range(count, 2 * count), EngineLimits(max(steps), 1, length, 2 * count, 2)
    with closing(backend.build(op_list + sharing + of_sampled, kv, limits)) as tested:
        for size in steps:
            for buffer, values in inputs.items():
                tested.write(buffer, values[position : position + size])
            tested.run([SequenceChunk([0] * size, position, pages, SamplerInput())])
            for out, sampled in sampled_outs.items():
                last_rows = tested.read(sampled, 1).tobytes(), tested.read(out, size)[-1].tobytes()
                require_equal(*last_rows, "a row's results among the sampled rows and among all")
            results = {out: earlier + tested.read(out, size).tobytes() for out, earlier in results.items()}
            position += size
            rows = read_pages(tested, pages, position) if kv.paged else []
            for index, blob in enumerate(rows):
                tested.write_rows(spare[index], 0, blob)
                tested.copy_page(spare[index], pages[index])
            if kv.has_state:
                tested.write_state(1, position, state := tested.read_state(0, position))
                tested.copy_state(1, 0, position)
        blobs = {"pages": (length, b"".join(rows))}
        if kv.paged and not kv_format.tail_tokens:
            tested.write_rows(spare[0], 0, rows[0], 1003)
            blobs["shifted rows"] = (first := min(length, PAGE_TOKENS)), tested.read_rows(spare[0], first)
    for ring in kv.rings:
        blob, state = state[: ring.blob_bytes(length)], state[ring.blob_bytes(length) :]
        blobs["windows" if ring.window else "tails"] = ring.kept_tokens(length), blob
    if not all(np.isfinite(np.frombuffer(each, np.float32)).all() for each in results.values()):
        raise AssertionError("attention's results are not finite")
    return list(results.values()), blobs
