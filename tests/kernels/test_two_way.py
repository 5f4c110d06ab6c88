"""The CPU's two-way attention over an image, in each kind of cache."""

from functools import partial

import pytest

from warmslot.kernels.cpu.runner import CpuRunner
from warmslot.kernels.kv_format import KvFormat
from warmslot.kernels.reference.comparisons import two_way
from warmslot.kernels.reference.comparisons.backend import Backend
from warmslot.kernels.reference.comparisons.operations import Heads

CPU = Backend(partial(CpuRunner, threads=2), "cpu")


@pytest.mark.parametrize(("start", "end"), [(5, 290), (250, 260), (460, 630)])
@pytest.mark.parametrize(
    ("heads", "kv_format"),
    [
        (Heads(4, 2, 64), KvFormat()),
        (Heads(4, 2, 64, 70), KvFormat()),
        (Heads(4, 2, 64, 70, sliding=True), KvFormat()),
        (Heads(6, 2, 64), KvFormat.of("q8_0", "q8_0")),
        (Heads(6, 2, 64, 70), KvFormat.of("q8_0", "q8_0", 64)),
        (Heads(6, 2, 64), KvFormat.of("kvarn4", "kvarn4")),
    ],
    ids=str,
)
def test_against_the_reference_and_in_other_steps(heads, kv_format, start, end):
    two_way.attention(CPU, heads, kv_format, start, end)
