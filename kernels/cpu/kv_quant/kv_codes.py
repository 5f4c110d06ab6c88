"""The unsigned codes of a quantised side, and the product that reads them.

Lanes are taken a *square* at a time: 32 of them, or 16 if the head size demands it. Each lane's codes are a stream of
bits, term after term, cut into words of as many bits as a square has lanes. The square's words lie as [word][lane], so
one load serves 16 lanes. A code is masked where it lies: its term is scaled down beforehand instead, which is exact.
"""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import overload

from warmslot.kernels.cpu.isa.choice import TUNING
from warmslot.kernels.cpu.isa.emit import (
    F32,
    FLOATS,
    I32,
    I64,
    INTS,
    LANES,
    LINE_BYTES,
    Emitter,
    Value,
    constant,
    vector,
)
from warmslot.kernels.cpu.isa.simd import MEMORY, at, helper, lanes_type, load, number, operation, row_tile, store
from warmslot.kernels.cpu.runtime.kernel import Floats, Words

CODE_ROWS, REGISTER_LANES = TUNING.code_tile


def _shift_in_place(bits: int, square: int, term: int) -> int:
    """Returns how far a code stays shifted. One that reaches the end of its word is shifted down instead."""
    shift = term * bits % square
    return shift if shift + bits < square else 0


_TERM_SCALES = np.array(
    [2.0 ** -_shift_in_place(bits, square, term) for square in (16, 32) for bits in range(9) for term in range(32)], "f"
)


@helper
def term_scales(bits: int, square: int, term: int) -> Value:
    """Returns the factors by which `code_product` needs 16 terms scaled, from `term` on."""
    return load(_TERM_SCALES, (square // 32 * 9 + bits) * 32 + term % 32)


def _load_codes(e: Emitter, square: int, pointer: Value, offset: Value = 0, lanes: int = LANES) -> Value:
    return e.b.zext(e.load(vector(ir.IntType(square), lanes), pointer, offset), vector(I32, lanes))


def _fields(e: Emitter, place: Value) -> Iterator[tuple[int, Value, Value, Value]]:
    """Yields, in a branch for each square: its size, the words where 16 lanes' codes start and end, and the shift."""
    b, (side, bits, square, terms, term, lane) = e.b, cgutils.unpack_tuple(e.b, place)
    for size in 16, 32:
        with b.if_then(b.icmp_signed("==", square, I64(size))):
            inside, bit = b.urem(lane, I64(size)), b.mul(term, bits)
            first_bit = b.add(b.mul(b.sub(lane, inside), b.mul(terms, bits)), b.mul(inside, square))
            start, ends = e.at(side, b.udiv(first_bit, I64(8))), (bit, b.add(bit, b.sub(bits, I64(1))))
            low, high = (e.at(start, b.mul(b.udiv(each, I64(size)), I64(size * size // 8))) for each in ends)
            yield size, low, high, e.splat(b.trunc(b.urem(bit, I64(size)), I32))


def _mask(e: Emitter, place: Value) -> Value:
    _, bits, *_ = cgutils.unpack_tuple(e.b, place)
    return e.splat(e.b.sub(e.b.shl(I32(1), e.b.trunc(bits, I32)), I32(1)))


@operation(lanes_type, MEMORY)
def _get(e: Emitter, place: Value) -> Value:
    b, result = e.b, cgutils.alloca_once(e.b, INTS)
    for size, low, high, shift in _fields(e, place):
        rest = b.shl(b.shl(_load_codes(e, size, high), constant(INTS, 1)), b.sub(constant(INTS, size - 1), shift))
        b.store(b.or_(b.lshr(_load_codes(e, size, low), shift), rest), result)
    return b.sitofp(b.and_(b.load(result), _mask(e, place)), FLOATS)


@operation(types.none, MEMORY, lanes_type, number, number)
def _put(e: Emitter, place: Value, codes: Value, first: Value, end: Value) -> None:
    """Writes the words of the lanes outside `first` to `end` - 1 back as they were."""
    b = e.b
    mask = b.select(e.lanes_between(first, end), _mask(e, place), INTS(None))
    both = mask, b.and_(e.round(codes)[1], mask)
    for size, low, high, shift in _fields(e, place):
        rest = [b.lshr(b.lshr(each, constant(INTS, 1)), b.sub(constant(INTS, size - 1), shift)) for each in both]
        for words, (cleared, added) in (low, [b.shl(each, shift) for each in both]), (high, rest):
            merged = b.or_(b.and_(_load_codes(e, size, words), b.not_(cleared)), added)
            e.store(b.trunc(merged, vector(ir.IntType(size))), words)


@helper
def read_codes(side: Words, bits: int, square: int, terms: int, lanes: int, matrix: Floats) -> None:
    for term in range(terms):
        for lane in range(0, lanes, LANES):
            store(matrix, term * lanes + lane, _get((side, bits, square, terms, term, lane)))


@helper
def write_codes(
    side: Words, bits: int, square: int, terms: int, lanes: int, matrix: Floats, stride: int, is_key: int, tokens: Any
) -> None:
    """Writes the codes of tokens `tokens[0]` to `tokens[1] - 1`, and rewrites their neighbours in aligned sixteens."""
    first_term, end_term = (0, terms) if is_key else tokens
    first, end = tokens if is_key else (0, lanes)
    for term in range(first_term, end_term):
        for lane in range(first - first % LANES, end, LANES):
            _put((side, bits, square, terms, term, lane), load(matrix, term * stride + lane), first - lane, end - lane)


def code_product(
    bits: int, square: int, has_factors: bool, a: Any, b: Any, out: Floats, out_stride: int, adds: int
) -> None:
    """Computes out = (biases + A @ codes) * factors for one square's lanes, or adds that to `out` if `adds`.

    `a` is (rows, operand, terms), where the operand has 16 floats for the rows' biases and then the rows of A.
    `b` is (codes, factors, the codes to prefetch). The first three arguments must be known at compile time.
    """


@overload(code_product, prefer_literal=True, jit_options={"forceinline": True})
def _choose_product(bits, square, has_factors, a, b, out, out_stride, adds):  # type: ignore[no-untyped-def]
    tile = _code_tile(bits.literal_value, square.literal_value, has_factors.literal_value)

    def product(bits, square, has_factors, a, b, out, out_stride, adds):  # type: ignore[no-untyped-def]
        (rows, operand, terms), (codes, factors, ahead) = a, b
        for r in range(0, rows, CODE_ROWS):
            left, biases, target = at(operand, LANES + r * terms), at(operand, r), at(out, r * out_stride)
            tile(min(CODE_ROWS, rows - r), (left, biases, codes, terms, factors, target, out_stride, adds, ahead))

    return product


def _unpack(e: Emitter, bits: int, square: int, words: Value, term: int, lane: int) -> Value:
    b, kind, (word, shift) = e.b, vector(I32, REGISTER_LANES), divmod(term * bits, square)

    def loaded(index: int) -> Value:
        return _load_codes(e, square, words, (index * square + lane) * square // 8, REGISTER_LANES)

    codes = loaded(word)
    if shift + bits >= square:
        codes = b.lshr(codes, constant(kind, shift))
    if shift + bits > square:
        codes = b.or_(codes, b.shl(loaded(word + 1), constant(kind, square - shift)))
    if shift + bits != square:
        codes = b.and_(codes, constant(kind, (1 << bits) - 1 << _shift_in_place(bits, square, term)))
    return b.sitofp(codes, vector(F32, REGISTER_LANES))


@cache
def _code_tile(bits: int, square: int, has_factors: bool) -> Any:
    """Returns the operation behind `code_product`, for up to CODE_ROWS rows."""
    period, floats = square // math.gcd(bits, square), vector(F32, REGISTER_LANES)
    period_bytes, lanes = period * bits * square // 8, range(0, square, REGISTER_LANES)

    def emit(rows: int, e: Emitter, operands: Value) -> None:
        b, (a, biases, codes, terms, factors, out, out_stride, adds, ahead) = e.b, operands
        starts = [e.splat(e.load(F32, biases, 4 * r), REGISTER_LANES) for r in range(rows)]
        sums = {(r, lane): cgutils.alloca_once_value(b, starts[r]) for lane in lanes for r in range(rows)}
        a_rows = [e.opaque(b.gep(a, [b.mul(terms, I64(r))])) for r in range(rows)]
        with cgutils.for_range(b, b.udiv(terms, I64(period))) as loop:
            offset, totals = b.mul(loop.index, I64(period_bytes)), {cell: b.load(sums[cell]) for cell in sums}
            for line in range(0, period_bytes, LINE_BYTES):
                e.prefetch(e.at(ahead, offset), line, is_near=True)
            words, a_terms = e.at(codes, offset), [b.gep(row, [b.mul(loop.index, I64(period))]) for row in a_rows]
            for term in range(period):
                if REGISTER_LANES < LANES:  # no register is left to keep a word in
                    words = e.pinned(words)
                left = [e.splat(e.load(F32, row, 4 * term), REGISTER_LANES) for row in a_terms]
                for lane in lanes:
                    right = _unpack(e, bits, square, words, term, lane)
                    totals |= {(r, lane): e.fma(left[r], right, totals[r, lane]) for r in range(rows)}
            for cell, total in totals.items():
                b.store(total, sums[cell])
        with b.if_else(b.icmp_signed("!=", adds, I64(0))) as branches:
            for branch, is_added in zip(branches, (True, False), strict=True):
                with branch:
                    for lane in lanes:
                        if has_factors:
                            wide = e.load_floats("f16", factors, 2 * (lane - lane % LANES))
                            factor = e.shuffle(wide, wide, range(lane % LANES, lane % LANES + REGISTER_LANES))
                        for r in range(rows):
                            target, total = b.gep(out, [b.mul(out_stride, I64(r))]), b.load(sums[r, lane])
                            if is_added:
                                old = e.load(floats, target, 4 * lane)
                                total = e.fma(total, factor, old) if has_factors else b.fadd(total, old)
                            elif has_factors:
                                total = b.fmul(total, factor)
                            e.store(total, target, 4 * lane)

    return row_tile(f"codes_{bits}_{square}", CODE_ROWS, emit)
