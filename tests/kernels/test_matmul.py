"""The CPU's matmul and embedding look-up, for every weight type."""

from contextlib import closing
from dataclasses import replace
from functools import reduce
from typing import get_args

import numpy as np
import pytest
import torch

from tests.kernels.parts import floats
from tests.kernels.test_references import ANY_KV, LIMITS, references, rows_of
from warmslot.kernels import ops
from warmslot.kernels.cpu.matmul import panels
from warmslot.kernels.cpu.runner import CpuRunner
from warmslot.kernels.interface import SequenceChunk
from warmslot.kernels.layouts import BLOCK, INTEGER_TYPES, LAYOUTS, WeightType, bytes_of
from warmslot.kernels.ops import Buffer
from warmslot.kernels.reference.comparisons.backend import random_weight
from warmslot.kernels.reference.runner import round_to_int8_blocks, round_to_int8_groups
from warmslot.kernels.weights import Weight

every_type = pytest.mark.parametrize("kind", get_args(WeightType))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def block_of(kind):
    return LAYOUTS[kind].columns if kind in LAYOUTS else BLOCK


def products(weight, values, threads=2):
    x, out, found = Buffer(weight.columns), Buffer(weight.rows), []
    with closing(CpuRunner([ops.Matmul(x, (weight,), out)], ANY_KV, LIMITS, threads)) as cpu:
        for rows in values:
            cpu.write(x, rows)
            cpu.run(rows_of(len(rows)))
            found.append(cpu.read(out, len(rows)))
    return found


@every_type
def test_embed(rng, kind):
    out = Buffer(3 * block_of(kind))
    with references([ops.Embed(random_weight(rng, kind, 77, out.width), out)]) as compare:
        compare([SequenceChunk(range(77), 0, [0, 1])], {}, out, tolerance=0)


@every_type
@pytest.mark.parametrize(("rows", "blocks"), [(1, 1), (77, 3), (100, 11)])
def test_matmul(rng, kind, rows, blocks):
    x, out = Buffer(blocks * block_of(kind)), Buffer(rows)
    with references([ops.Matmul(x, (random_weight(rng, kind, rows, x.width),), out)]) as compare:
        for tokens in 1, 7, 23, 259:
            compare(rows_of(tokens), {x: floats(rng, tokens, x.width)}, out)


@every_type
def test_a_matmul_gives_a_row_the_same_bits_in_any_tile(rng, kind):
    weight = random_weight(rng, kind, 429, 512 + block_of(kind))  # each thread has more panels than streams
    values = floats(rng, 200, weight.columns)
    whole, *parts = products(weight, [values[:count] for count in (200, *range(1, 18))])
    assert all(part.tobytes() == whole[: len(part)].tobytes() for part in parts)


@pytest.mark.parametrize("kind", ["f16", "q8_0", "q4_k"])
@pytest.mark.parametrize("steps", [3, 8, 21])
def test_sums_form_a_tree_of_eight_spans(rng, kind, steps):
    """So ranks that hold some of the columns can give the same bits."""
    weight, values = random_weight(rng, kind, 32, 256 * steps), floats(rng, 3, 256 * steps)
    parts = zip(np.split(weight.read(), steps, 1), np.split(values, steps, 1), strict=True)
    sums = [products(Weight(kind, 32, 256, lambda own=own: own), [x], 1)[0] for own, x in parts]
    spans = [reduce(np.add, sums[steps * i // 8 : steps * (i + 1) // 8], np.float32(0)) for i in range(8)]
    while len(spans) > 1:
        spans = [left + right for left, right in zip(spans[::2], spans[1::2], strict=True)]
    assert products(weight, [values])[0].tobytes() == spans[0].tobytes()


@every_type
def test_a_type_takes_its_size_in_the_file(rng, kind):
    weight = random_weight(rng, kind, 64, 2048)
    [packed] = panels.pack_all([(weight,)], 1, False).values()
    assert packed.data.nbytes == 64 * bytes_of(kind, 2048)


@pytest.mark.parametrize("kind", ["q4_k", "q8_z"])
def test_pieces_on_several_threads_pack_what_one_read_does(rng, kind, monkeypatch):
    stack = tuple(random_weight(rng, kind, rows, 512) for rows in (96, 256, 77))
    [whole] = panels.pack_all([stack], 1, False).values()
    monkeypatch.setattr(Weight, "grain", 3)
    monkeypatch.setattr(panels, "PIECE_BYTES", 1)
    [pieced] = panels.pack_all([stack], 3, False).values()
    np.testing.assert_equal((pieced.data, pieced.factors), (whole.data, whole.factors))


def test_a_failed_read_ends_the_loading(rng):
    def fail():
        raise OSError("the file has gone")

    with pytest.raises(OSError, match="the file has gone"):
        panels.pack_all([(replace(random_weight(rng, "q8_0", 32, 32), read=fail),)], 2, False)


@pytest.mark.parametrize("residual", [False, True])
def test_matmul_of_mixed_types_with_a_bias(rng, residual):
    kinds = [("q8_0", 16), ("q8_0", 48), ("f16", 1), ("q6_k", 48), ("q5_1", 1), ("q4_1", 5), ("q4_0", 40), ("f16", 3)]
    x, out = Buffer(256), Buffer(sum(rows for _, rows in kinds))
    weights = tuple(random_weight(rng, kind, rows, 256) for kind, rows in kinds)
    with references([ops.Matmul(x, weights, out, floats(rng, out.width), residual)]) as compare:
        compare(rows_of(7), {x: floats(rng, 7, 256), out: floats(rng, 7, out.width)}, out)


@pytest.mark.parametrize(("kind", "byte"), [("q8_0", 0x80), ("q8_0", 0x7F), ("q4_0", 0xFF), ("q4_0", 0x00)])
def test_extreme_quantised_products_do_not_saturate(rng, kind, byte):
    data = np.full((32, 34 if kind == "q8_0" else 18), byte, np.uint8)
    data[:, :2] = np.array([1], np.float16).view(np.uint8)
    x, out = Buffer(32), Buffer(32)
    with references([ops.Matmul(x, (Weight(kind, 32, 32, lambda: data),), out)]) as compare:
        compare(rows_of(3), {x: np.repeat(np.float32([[1], [-1], [0]]), 32, 1)}, out)
        # Values of one sign, some of which all round upwards, and which lie in one group or in all.
        near_ties = 15.5 + rng.random((600, 32), np.float32) / 8
        near_ties[200:] *= rng.random((400, 32)) < np.repeat([0.2, 0.7], 200)[:, None]
        for sign in 1, -1:
            compare(rows_of(600), {x: sign * near_ties}, out)


@pytest.mark.parametrize("kind", INTEGER_TYPES)
def test_no_code_of_a_layout_saturates(kind):
    """Each row of the weights repeats one byte, and a codebook has only its largest level."""
    layout, codebook = LAYOUTS[kind], None
    data = np.repeat(np.arange(256, dtype=np.uint8)[:, None], layout.block_bytes, 1)
    scale = {"f16": np.float16(2**-12).view(np.uint16), "e8m0": 120, "ue4m3": 8}[layout.scale_type]
    for field in filter(None, (layout.scales, layout.offsets)):
        field.write(data, scale)
    if layout.codebook_shape:
        codebook = np.full(layout.codebook_shape, np.argmax(layout.table[:8]), np.uint8)
    x, out = Buffer(layout.columns), Buffer(256)
    with references([ops.Matmul(x, (Weight(kind, 256, x.width, lambda: data, codebook=codebook),), out)]) as compare:
        for count in 1, 3:
            compare(rows_of(count), {x: np.repeat(np.float32([[1], [-1], [0]])[:count], x.width, 1)}, out)


@pytest.mark.parametrize(("outliers", "most"), [(1, 2.1), (30, 0.75)])
def test_rounding_in_groups_against_rounding_in_blocks(rng, outliers, most):
    """It is coarser on normal noise, and finer where a block has an outlier."""
    x = torch.tensor(floats(rng, 500, 32))
    x[:, 5] *= outliers
    assert (round_to_int8_groups(x) - x).norm() < most * (round_to_int8_blocks(x) - x).norm()
