"""The hardware instructions that kernels use. The body of each function is its stand-in in the simulator.

An index counts elements of its pointer, and an address counts bytes of shared memory. An access must be aligned to its
own size. Where `live` is false, a load gives zeros and a store does nothing. A word is 32 bits, often two 16-bit
floats, the first in the low half.
"""

import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmslot.kernels.cuda.runtime import simulator
from warmslot.kernels.cuda.runtime.compiler import SIMULATED, device_function, on_device, ptx
from warmslot.kernels.cuda.runtime.simulator import LANES, Lanes, current, stack, unstack

Array = NDArray[Any]
Several = tuple[Lanes, ...]
_DIGITS = np.arange(0, 16, 4)

# Threads


@ptx("mov.u32 $0, %tid.x;", "r", pure=True)
def _thread_word() -> Lanes:
    return current.number * 32 + LANES if current.block.lockstep else current.number


@ptx("shr.u32 $0, $1, 5;", "r", "r", pure=True)
def _warp_of(thread: Lanes) -> int:
    return current.number


@ptx("mov.u32 $0, %ntid.x;", "r", pure=True)
def _block_threads() -> int:
    return current.block.threads


@ptx("mov.u32 $0, %ctaid.x; mov.u32 $1, %ctaid.y; mov.u32 $2, %ctaid.z;", "rrr", pure=True)
def _block_words() -> tuple[int, ...]:
    return current.block.index


@device_function
def thread_index() -> Lanes:
    return np.int64(_thread_word()) & 1023


@device_function
def warp_index() -> Any:
    return np.int64(_warp_of(_thread_word())) & 31


@device_function
def block_size() -> Any:
    return np.int64(_block_threads())


@device_function
def block_index() -> tuple[Any, Any, Any]:
    x, y, z = _block_words()
    return np.int64(x), np.int64(y), np.int64(z)


@on_device("syncthreads")
def sync_block() -> None:
    simulator.barrier()


@ptx("griddepcontrol.wait; griddepcontrol.launch_dependents;")
def follow_previous_kernel() -> None:
    """Waits for the previous kernel, which from sm_90 may still be running. Before this, read only weights."""
    current.may_use_memory = True


@ptx("shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", "f", "f r")
def shuffle_xor(value: Lanes, mask: int) -> Lanes:
    assert current.block.lockstep, "only a lockstep kernel is sure to have its whole warp here"
    return stack([value], np.float32)[LANES ^ mask, 0]


# Global memory. The loads are coherent, and none is moved across a barrier.


def _vector(first: int, count: int) -> tuple[str, str]:
    names = ", ".join(f"${first + i}" for i in range(count))
    return (f".v{count}.b32", f"{{{names}}}") if count > 1 else (".b32", names)


def _if_live(live: int, text: str) -> str:
    return f"{{ .reg .pred live; setp.ne.u32 live, ${live}, 0; {text} }}"


def _load(gives: str) -> Callable[[Array, Lanes, Lanes], Any]:
    count = len(gives)
    zeros, (shape, names) = "".join(f"mov.b32 ${i}, 0; " for i in range(count)), _vector(0, count)

    @ptx(_if_live(count + 1, f"{zeros}@live ld.global{shape} {names}, [${count}];"), gives, "@ r")
    def load(array: Array, index: Lanes, live: Lanes) -> Any:
        rows = simulator.read(array, index, 4 * count // array.itemsize, live)
        values = unstack(rows.view(np.uint32) if array.itemsize < 4 else rows)
        return values if count > 1 else values[0]

    return load


def _store(takes: str) -> Callable[[Array, Lanes, Any, Lanes], None]:
    count, (shape, names) = len(takes), _vector(1, len(takes))

    @ptx(_if_live(count + 1, f"@live st.global{shape} [$0], {names};"), takes=f"@ {takes} r")
    def store(array: Array, index: Lanes, values: Any, live: Lanes) -> None:
        if array.itemsize == 2:
            assert not np.any((index % 2 != 0) & live), "an access is misaligned"
            index = index >> 1
        array = array.view(np.float32 if "f" in takes else np.uint32)
        simulator.write(array, index, values if count > 1 else [values], live)

    return store


load_float, load_2_floats, load_4_floats, load_4_words = _load("f"), _load("ff"), _load("ffff"), _load("rrrr")
load_word = _load("r")
store_float, store_2_floats, store_4_floats = _store("f"), _store("ff"), _store("ffff")
store_word, store_2_words = _store("r"), _store("rr")
load_8_shorts, store_2_shorts, store_4_shorts, store_8_shorts = load_4_words, store_word, store_2_words, _store("rrrr")
"""These move 32-bit words through a pointer to 16-bit elements."""


@ptx(_if_live(2, "@live st.global.b16 [$0], $1;"), takes="@ r r")
def store_short(array: Array, index: Lanes, word: Lanes, live: Lanes) -> None:
    simulator.write(array, index, [word & 0xFFFF], live)


@ptx(_if_live(3, ".reg .b64 at; add.s64 at, $0, $1; @live st.global.b8 [at], $2;"), takes="@ l r r")
def store_byte(array: Array, index: Lanes, offset: Lanes, word: Lanes, live: Lanes) -> None:
    """Stores a byte `offset` bytes past the indexed element."""
    simulator.write(array.view(np.uint8), index * array.itemsize + offset, [word & 0xFF], live)


@ptx("ld.global.s32 $0, [$1];", "l", "@")
def load_int(array: Array, index: int) -> Any:
    """Loads one int32, the same for the whole warp, and widens it."""
    assert np.ndim(index) == 0
    return int(simulator.read(array, index, 1, True)[0, 0])


@ptx("add.rn.ftz.f32 $0, $1, $2;", "f", "f f", pure=True)
def add_flushing(a: Lanes, b: Lanes) -> Lanes:
    """Adds as `add_to` does, with subnormals counting as zero."""
    return _flush(_flush(a) + _flush(b))


def _flush(value: Lanes) -> Lanes:
    return np.where(np.abs(value) < np.finfo(np.float32).tiny, value * np.float32(0), value)


@ptx(_if_live(2, "@live red.global.add.f32 [$0], $1;"), takes="@ f r")
def add_to(array: Array, index: Lanes, value: Lanes, live: Lanes) -> None:
    """Adds in memory without waiting for it. One thread's additions to one element keep their order."""
    store_float(array, index, add_flushing(load_float(array, index, live), value), live)


@ptx(_if_live(2, "mov.b32 $0, 0; @live atom.global.add.u32 $0, [$1], 1;"), "r", "@ r")
def count_up(array: Array, index: Lanes, live: Lanes) -> Lanes:
    """Adds 1 atomically and returns the old value. Threads arrive in any order."""
    indexes, lives = stack([index, live], np.int64).T
    before = np.zeros_like(indexes)
    for lane in np.flatnonzero(lives)[::-1]:
        before[lane] = load_word(array, indexes[lane], True)[0]
        store_word(array, indexes[lane], before[lane] + 1, True)
    return before


@ptx("atom.global.add.u32 $0, [$1], 1;", "r", "@")
def count_alone(array: Array, index: int) -> Any:
    """Does what `count_up` does, in a kernel that is not lockstep."""
    return raise_to(array, index, array[index] + 1)


@ptx("atom.global.max.u32 $0, [$1], $2;", "r", "@ r")
def raise_to(array: Array, index: int, value: int) -> Any:
    """Atomically raises an element to at least the value, and returns the old one. It is not for lockstep kernels."""
    assert index >= 0
    before = array[index]
    array[index] = max(before, value)
    return before


# Shared memory


@on_device("shared.array")
def shared_array(count: int, dtype: Any) -> Array:
    """Declares a static array in shared memory, for a kernel that is not lockstep."""
    caller = sys._getframe(1)
    poison = np.full(count * np.dtype(dtype).itemsize, simulator.POISON, np.uint8).view(dtype)
    return current.block.arrays.setdefault((caller.f_code, caller.f_lasti), poison)


@on_device("atomic.add")
def atomic_add(array: Array, index: int, value: Any) -> Any:
    """Adds to an element of a `shared_array` and returns the old value."""
    assert index >= 0
    before = array[index]
    array[index] = before + np.asarray(value).astype(array.dtype)
    return before


def _load_shared(gives: str) -> Callable[[Lanes], Any]:
    count, (shape, names) = len(gives), _vector(0, len(gives))

    @ptx(f"ld.shared{shape} {names}, [${count}];", gives, "r")
    def load(address: Lanes) -> Any:
        values = unstack(simulator.read_shared(address, 4 * count).view(np.float32 if "f" in gives else np.uint32))
        return values if count > 1 else values[0]

    return load


shared_float, shared_word, shared_2_words, shared_4_words = map(_load_shared, ["f", "r", "rr", "rrrr"])
shared_4_floats = _load_shared("ffff")


@ptx(_if_live(2, "@live st.shared.b32 [$0], $1;"), takes="r f r")
def share_float(address: Lanes, value: Lanes, live: Lanes) -> None:
    shared = current.block.shared
    chosen, elements = simulator.places(shared, address, 4, live)
    shared[elements] = stack([value], np.float32)[chosen].view(np.uint8)


@device_function
def share_word(address: Lanes, word: Lanes, live: Lanes) -> None:
    share_float(address, bits_float(word), live)


@ptx("st.shared.v4.b32 [$0], {$1, $2, $3, $4};", takes="r rrrr")
def share_4_words(address: Lanes, words: Several) -> None:
    shared = current.block.shared
    shared[simulator.places(shared, address, 16)[1]] = stack(words, np.uint32).view(np.uint8)


@device_function
def share_4_floats(address: Lanes, four: Several) -> None:
    share_4_words(address, (float_bits(four[0]), float_bits(four[1]), float_bits(four[2]), float_bits(four[3])))


@ptx(
    _if_live(2, ".reg .u32 size; selp.u32 size, 16, 0, live; cp.async.cg.shared.global [$0], [$1], 16, size;"),
    takes="r @ r",
    on_turing=_if_live(
        2,
        ".reg .b32 w0, w1, w2, w3; mov.b32 w0, 0; mov.b32 w1, 0; mov.b32 w2, 0; mov.b32 w3, 0; "
        "@live ld.global.v4.b32 {w0, w1, w2, w3}, [$1]; st.shared.v4.b32 [$0], {w0, w1, w2, w3};",
    ),
)
def copy_async(address: Lanes, array: Array, index: Lanes, live: Lanes) -> None:
    """Starts to copy 16 bytes to shared memory, or zeros if not `live`. On sm_75 it copies them at once."""
    simulator.start_copy(address, simulator.read(array, index, 16 // array.itemsize, live).view(np.uint8))


@ptx("cp.async.commit_group;", on_turing="")
def commit_copies() -> None:
    current.copies.append([])


def copy_waiter(pending_groups: int) -> Callable[[], None]:
    """Makes a function that waits for this thread's committed copies, except the latest `pending_groups`."""

    @ptx(f"cp.async.wait_group {pending_groups};", on_turing="")
    def wait() -> None:
        simulator.land_copies(pending_groups)

    return wait


await_copies = copy_waiter(0)

# Tensor cores. Lane 4 * g + t holds, of each 8 x 8 matrix, columns 2 * t and 2 * t + 1 of row g.


def _load_matrices(transposed: bool) -> Callable[[Lanes], Several]:
    """Makes a load of four 16-bit matrices. Lane 8 * m + r gives the address of row r of matrix m."""
    order = (2, 1, 0) if transposed else (1, 2, 0)

    @ptx(f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {{$0, $1, $2, $3}}, [$4];", "rrrr", "r")
    def load(address: Lanes) -> Several:
        matrices = simulator.read_shared(address, 16).view(np.uint16).reshape(4, 8, 8).transpose(order)
        return unstack(matrices.reshape(32, 2, 4).transpose(0, 2, 1).copy().view(np.uint32)[..., 0])

    return load


load_matrices, load_transposed = _load_matrices(False), _load_matrices(True)


def _matrices(words: Several, kind: str) -> NDArray[np.float64]:
    shorts = stack(words, np.uint32).T.copy().view(np.uint16).reshape(-1, 8, 8)
    values = shorts.view(np.float16) if kind == "f16" else (shorts.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float64)


def _mma(kind: str) -> Callable[[Several, Several, Several], Several]:
    """Makes a function that computes c + a @ b.T, with a of 16 x 16 and b of 8 x 16.

    The matrices of `a` are its upper left, lower left, upper right and lower right, and those of `b` its left and
    right. `c` and the result are floats: two of the upper matrix, then two of the lower.
    """
    operands = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13}"
    whole, half = (f"mma.sync.aligned.m16n8k{depth}.row.col.f32.{kind}.{kind}.f32" for depth in (16, 8))
    halves = (
        f"{{ .reg .f32 s0, s1, s2, s3; {half} {{s0, s1, s2, s3}}, {{$4, $5}}, {{$8}}, {{$10, $11, $12, $13}}; "
        f"{half} {{$0, $1, $2, $3}}, {{$6, $7}}, {{$9}}, {{s0, s1, s2, s3}}; }}"
    )

    @ptx(f"{whole} {operands};", "ffff", "rrrr rr ffff", on_turing=halves)
    def mma(a: Several, b: Several, c: Several) -> Several:
        parts = _matrices(a + b, kind)
        products = parts[:2] @ parts[4].T + parts[2:4] @ parts[5].T
        by_lane = products.reshape(2, 32, 2).transpose(1, 0, 2).reshape(32, 4)
        return unstack((by_lane + stack(c, np.float32)).astype(np.float32))

    return mma


mma_f16, mma_bf16 = _mma("f16"), _mma("bf16")

# Arithmetic. The compiler may or may not fuse a plain `*` with an addition, and never fuses `mul`.


@ptx("fma.rn.f32 $0, $1, $2, $3;", "f", "f f f", pure=True)
def fma(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    return np.float32(np.float64(a) * b + c)


mul = ptx("mul.rn.f32 $0, $1, $2;", "f", "f f", pure=True)(operator.mul)
maximum = ptx("max.f32 $0, $1, $2;", "f", "f f", pure=True)(np.fmax)
minimum = ptx("min.f32 $0, $1, $2;", "f", "f f", pure=True)(np.fmin)
nearest = ptx("cvt.rni.f32.f32 $0, $1;", "f", "f", pure=True)(np.rint)
reciprocal = ptx("rcp.approx.ftz.f32 $0, $1;", "f", "f", pure=True)(np.reciprocal)
divide = ptx("div.rn.f32 $0, $1, $2;", "f", "f f", pure=True)(np.divide)
exp2 = ptx("ex2.approx.ftz.f32 $0, $1;", "f", "f", pure=True)(np.exp2)
log2 = ptx("lg2.approx.ftz.f32 $0, $1;", "f", "f", pure=True)(np.log2)
small_sin = ptx("sin.approx.f32 $0, $1;", "f", "f", pure=True)(np.sin)  # accurate from -pi to pi
small_cos = ptx("cos.approx.f32 $0, $1;", "f", "f", pure=True)(np.cos)
exp: Any = np.exp if SIMULATED else math.exp
log: Any = np.log if SIMULATED else math.log
power: Any = np.power if SIMULATED else math.pow


@ptx("rsqrt.approx.f32 $0, $1;", "f", "f", pure=True)
def inverse_root(value: Lanes) -> Lanes:
    return np.reciprocal(np.sqrt(value))


@ptx("{ .reg .pred first; setp.ne.u32 first, $1, 0; selp.f32 $0, $2, $3, first; }", "f", "r f f", pure=True)
def choose(first: Lanes, a: Lanes, b: Lanes) -> Lanes:
    chosen: Lanes = np.where(first, a, b)
    return chosen[()]


@ptx("mov.b64 $0, $1;", "l", "l")
def opaque(index: Lanes) -> Lanes:
    """Keeps what is derived from the index from being computed before a loop, and held in registers throughout."""
    return index


@ptx("{ .reg .u32 q; div.u32 q, $1, $2; cvt.u64.u32 $0, q; }", "l", "r r", pure=True)
def quotient(dividend: Lanes, divisor: int) -> Lanes:
    """Divides numbers from 0 to 2**32, which is faster than a 64-bit division."""
    return dividend // divisor


@ptx("mov.b32 $0, $1;", "r", "f", pure=True)
def float_bits(value: Lanes) -> Lanes:
    return np.float32(value).view(np.uint32)


@ptx("mov.b32 $0, $1;", "f", "r", pure=True)
def bits_float(word: Lanes) -> Lanes:
    return np.uint32(word).view(np.float32)


@ptx("lop3.b32 $0, $1, $2, $3, 0xEA;", "r", "r r r", pure=True)
def and_or(word: Lanes, mask: int, bits: Lanes) -> Lanes:
    return word & mask | bits


@ptx("prmt.b32 $0, $1, $2, $3;", "r", "r r r", pure=True)
def pick_bytes(a: Lanes, b: Lanes, choices: Lanes) -> Lanes:
    """Each hexadecimal digit of `choices`, from the lowest, picks one of the eight bytes of `a` and `b`."""
    both, digits = stack([a, b], np.uint32).view(np.uint8), stack([choices], np.int64) >> _DIGITS & 15
    picked = both[LANES[: len(both), None], digits]
    return picked.view(np.uint32)[:, 0]


@ptx("shf.r.wrap.b32 $0, $1, $2, $3;", "r", "r r r", pure=True)
def word_at(low: Lanes, high: Lanes, start: Lanes) -> Lanes:
    """Returns the 32 bits from bit `start` % 32 of `low` on, which go on in `high`."""
    both = stack([low, high], np.uint32).view(np.uint64)[:, 0]
    return (both >> np.uint64(start & 31)).astype(np.uint32)


def _f16_pairs(word: Lanes) -> NDArray[np.float64]:
    return stack([word], np.uint32).view(np.float16).astype(np.float64)


@ptx("fma.rn.f16x2 $0, $1, $2, $3;", "r", "r r r", pure=True)
def fma_f16x2(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    return (_f16_pairs(a) * _f16_pairs(b) + _f16_pairs(c)).astype(np.float16).view(np.uint32)[:, 0]


_F16_BY_HALVES = "{ .reg .b16 a, b; cvt.rn.f16.f32 a, $1; cvt.rn.f16.f32 b, $2; mov.b32 $0, {a, b}; }"
_BF16_BY_INTEGERS = "{{ .reg .b32 w1, w2, odd; .reg .pred nan; {} {} prmt.b32 $0, w1, w2, 0x7632; }}".format(
    *(
        f"mov.b32 w{i}, ${i}; shr.u32 odd, w{i}, 16; and.b32 odd, odd, 1; add.u32 w{i}, w{i}, odd; "
        f"add.u32 w{i}, w{i}, 0x7FFF; setp.neu.f32 nan, ${i}, ${i}; selp.b32 w{i}, 0x7FFF0000, w{i}, nan;"
        for i in (1, 2)
    )
)


@ptx("cvt.rn.f16x2.f32 $0, $2, $1;", "r", "f f", pure=True, on_turing=_F16_BY_HALVES)
def pack_f16(first: Lanes, second: Lanes) -> Lanes:
    return stack([first, second], np.float16).view(np.uint32)[:, 0]


@ptx("cvt.rn.bf16x2.f32 $0, $2, $1;", "r", "f f", pure=True, on_turing=_BF16_BY_INTEGERS)
def pack_bf16(first: Lanes, second: Lanes) -> Lanes:
    bits = stack([first, second], np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).view(np.uint32)[:, 0]


@ptx("{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }", "ff", "r", pure=True)
def unpack_f16(word: Lanes) -> Several:
    return unstack(_f16_pairs(word).astype(np.float32))
