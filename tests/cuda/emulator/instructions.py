"""The PTX instructions that the kernels compile to, after the PTX manual and apart from the simulator's stand-ins."""

import operator
import re

import numpy as np

TYPES = {
    f"{letter}{8 * size}": np.dtype(f"{kind}{size}") for letter, kind in ("bu", "uu", "si", "ff") for size in (2, 4, 8)
}
TYPES["pred"] = np.dtype(bool)
U32, F32, S64 = TYPES["u32"], TYPES["f32"], TYPES["s64"]

_ELEMENTWISE = {
    **{"mov": np.asarray, "cvta": np.asarray, "abs": np.abs, "neg": np.negative, "not": np.invert},
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "min": np.fmin, "max": np.fmax},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "mad": lambda a, b, c: a * b + c},
    **{"ex2": np.exp2, "lg2": np.log2, "sin": np.sin, "cos": np.cos, "sqrt": np.sqrt, "rcp": np.reciprocal},
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "div": lambda a, b: a / b if a.dtype == F32 else a // b,
}


def decode(opcode, operands):
    """Returns a function that carries the instruction out on a launch."""
    name, *modifiers = opcode.split(".")
    if name in ("griddepcontrol", "cp") and "shared" not in modifiers:
        return lambda launch: None  # a kernel ends before the next begins, and a copy lands at once
    if name in _ELEMENTWISE and not any(isinstance(operand, list) for operand in operands):
        return _elementwise(_ELEMENTWISE[name], modifiers, *operands)
    return globals()[f"_{name}"](modifiers, *operands)


def _reader(text, dtype):
    if re.fullmatch(r"0f[0-9A-F]{8}|-?\d+|0x[0-9A-Fa-f]+", text):
        bits = np.array([int(text.replace("0f", "0x"), 0) % 2**64], np.uint64)
        constant = bits != 0 if dtype.kind == "b" else bits.astype(f"u{dtype.itemsize}").view(dtype)
        return lambda launch: constant

    def read(launch):
        value = launch.registers.get(text)
        if value is None:  # the compiler may move a value that is not yet defined
            return np.full(launch.count, -1).astype(dtype)
        return (value if value.itemsize == dtype.itemsize else value.astype(f"u{dtype.itemsize}")).view(dtype)

    return read


def _computing(function, out, operands, dtypes):
    readers = [_reader(text, dtype) for text, dtype in zip(operands, dtypes, strict=True)]
    return lambda launch: launch.set(out, function(*[read(launch) for read in readers]))


def _flushed(value):
    return np.where(np.abs(value) < np.finfo(F32).tiny, value * 0, value)


def _elementwise(function, modifiers, out, *operands):
    dtype = TYPES[modifiers[-1]]
    assert set(modifiers[:-1]) <= {"rn", "approx", "ftz", "lo", "wide", "to", "global"}, modifiers

    def widening(*values):
        return function(*(value.astype(f"{dtype.kind}{2 * dtype.itemsize}") for value in values))

    def flushing(*values):
        return _flushed(function(*map(_flushed, values)))

    chosen = widening if "wide" in modifiers else flushing if "ftz" in modifiers else function
    return _computing(chosen, out, operands, [dtype] * len(operands))


def _mov(modifiers, halves, word):
    if isinstance(word, list):
        return _computing(lambda a, b: b.astype(U32) << 16 | a, halves, word, [TYPES["b16"]] * 2)
    read = _reader(word, U32)

    def split(launch):
        for name, shift in zip(halves, (0, 16), strict=True):
            launch.set(name, (read(launch) >> shift).astype(np.uint16))

    return split


def _shl(modifiers, out, *operands, shift=np.left_shift):
    dtype = TYPES[modifiers[-1]]
    return _computing(lambda a, b: shift(a, np.minimum(b, 64).astype(dtype)), out, operands, [dtype, U32])


def _shr(modifiers, out, *operands):
    return _shl(modifiers, out, *operands, shift=np.right_shift)


def _shf(modifiers, out, *operands):
    assert modifiers == ["r", "wrap", "b32"]
    return _computing(lambda a, b, c: ((b.astype(np.uint64) << 32 | a) >> c % 32).astype(U32), out, operands, [U32] * 3)


def _setp(modifiers, out, *operands):
    relation, kind = modifiers
    holds, if_unordered = getattr(operator, relation[:2]), relation.endswith("u")

    def of_floats(a, b):
        return np.where(np.isnan(a) | np.isnan(b), if_unordered, holds(a, b))

    return _computing(of_floats if kind == "f32" else holds, out, operands, [TYPES[kind]] * 2)


def _selp(modifiers, out, *operands):
    dtypes = [TYPES[modifiers[0]]] * 2 + [TYPES["pred"]]
    return _computing(lambda a, b, first: np.where(first, a, b), out, operands, dtypes)


def _fma(modifiers, out, *operands):
    rounding, kind = modifiers

    def fused(a, b, c):
        exact = a.astype(np.float64) * b + c
        nearest = exact.astype(a.dtype)
        return np.where(nearest > exact, np.nextafter(nearest, -np.inf), nearest) if rounding == "rm" else nearest

    def paired(*words):
        return fused(*(word.copy().view(np.float16).reshape(-1, 2) for word in words)).view(U32)[:, 0]

    return _computing(*((paired, out, operands, [U32] * 3) if kind == "f16x2" else (fused, out, operands, [F32] * 3)))


def _narrowed(value, kind):
    if kind == "f16x2":
        return value.astype(np.float16).view(np.uint16).astype(U32)
    bits = value.view(U32)
    return np.where(np.isnan(value), U32.type(0x7FFF), (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


def _cvt(modifiers, out, *operands):
    *how, target, source = modifiers
    if target.endswith("x2"):
        return _computing(lambda a, b: _narrowed(a, target) << 16 | _narrowed(b, target), out, operands, [F32] * 2)
    steps = {
        "rn": np.asarray,
        "rni": np.rint,
        "rzi": np.trunc,
        "rmi": np.floor,
        "sat": lambda a: np.fmin(np.fmax(a, 0), 1),
    }

    def convert(value):
        for modifier in how:
            value = steps[modifier](value)
        if source[0] == "f" and target[0] != "f":
            limits = np.iinfo(TYPES[target])
            value = np.nan_to_num(value.astype(np.longdouble)).clip(limits.min, limits.max)
        return value.astype(TYPES[target])

    return _computing(convert, out, operands, [TYPES[source]])


def _bfi(modifiers, out, *operands):
    dtype = TYPES[modifiers[0]]

    def insert(field, word, start, length):
        mask = (1 << length.astype(dtype)) - 1 << start.astype(dtype)
        return word & ~mask | field << start.astype(dtype) & mask

    return _computing(insert, out, operands, [dtype, dtype, U32, U32])


def _lop3(modifiers, out, a, b, c, table):
    rows = [row for row in range(8) if int(table, 0) >> row & 1]

    def logic(a, b, c):
        return sum((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows)

    return _computing(logic, out, (a, b, c), [U32] * 3)


def _prmt(modifiers, out, *operands):
    def permute(a, b, choices):
        assert not (choices & 0x8888).any()
        both = b.astype(np.uint64) << 32 | a
        return sum((both >> 8 * (choices >> 4 * i & 7) & 255) << 8 * i for i in range(4)).astype(U32)

    return _computing(permute, out, operands, [U32] * 3)


# Memory


def _address(text):
    base, _, offset = text.strip("[]").partition("+")
    read = _reader(base, S64)
    return lambda launch: np.broadcast_to(read(launch) + int(offset or 0), launch.count)


def _listed(operand):
    return operand if isinstance(operand, list) else [operand]


def _ld(modifiers, outs, address):
    space, dtype, outs = modifiers[0], TYPES[modifiers[-1]], _listed(outs)
    if space == "param":
        return _computing(np.asarray, outs[0], [address.strip("[]")], [dtype])
    locate = _address(address)

    def load(launch):
        rows = launch.load(space, locate(launch), len(outs) * dtype.itemsize // 4, launch.active).view(dtype)
        for name, column in zip(outs, rows.T, strict=True):
            launch.set(name, column.astype(f"{dtype.kind}8") if name.startswith("%rd") else column)

    return load


def _columns(operands, dtype):
    readers = [_reader(text, dtype) for text in _listed(operands)]
    return lambda launch: np.stack([np.broadcast_to(read(launch), launch.count) for read in readers], 1)


def _st(modifiers, address, values):
    if modifiers[-1] in ("b8", "b16"):
        locate, read, count = _address(address), _columns(values, U32), int(modifiers[-1][1:]) // 8
        return lambda launch: launch.store_bytes(locate(launch), read(launch).view(np.uint8)[:, :count])
    locate, read = _address(address), _columns(values, TYPES[modifiers[-1]])
    return lambda launch: launch.store(modifiers[0], locate(launch), read(launch).view(U32))


def _cp(modifiers, target, source, size, read_size):
    to, origin, sizes = _address(target), _address(source), _reader(read_size, U32)

    def copy(launch):
        reads = sizes(launch) != 0 if launch.active is None else launch.active & (sizes(launch) != 0)
        launch.store("shared", to(launch), launch.load("global", origin(launch), int(size) // 4, reads))

    return copy


def _atom(modifiers, out, address, value):
    space, operation, kind = modifiers
    combine = {"add": np.add, "max": np.maximum}[operation]
    locate, read = _address(address), _columns(value, TYPES[kind])

    def add(launch):
        """Threads that meet at one address take turns."""
        threads = np.arange(launch.count) if launch.active is None else np.flatnonzero(launch.active)
        memory, indexes = launch.locate(space, locate(launch), 1, threads)
        memory, indexes, amounts = memory.view(TYPES[kind]), indexes[:, 0], read(launch)[:, 0]
        before = np.zeros_like(amounts)
        while len(threads):
            places, first = np.unique(indexes, return_index=True)
            before[threads[first]] = memory[places]
            memory[places] = combine(memory[places], amounts[threads[first]])
            threads, indexes = np.delete(threads, first), np.delete(indexes, first)
        launch.set(out, before)

    return add


def _red(modifiers, address, value):
    return _atom(modifiers, "_", address, value)


# Whole warps

_GROUP, _MEMBER = np.divmod(np.arange(32)[:, None], 4)
_I = np.arange(8)
_A_PLACES = (_GROUP + 8 * np.isin(_I, (2, 3, 6, 7))) * 16 + 2 * _MEMBER + (_I & 1) + 8 * (_I >= 4)
_B_PLACES = (2 * _MEMBER + (_I[:4] & 1) + 8 * (_I[:4] >= 2)) * 8 + _GROUP
_C_PLACES = (_GROUP + 8 * (_I[:4] >= 2)) * 8 + 2 * _MEMBER + (_I[:4] & 1)
"""Where each element of each lane's fragment lies in its matrix, row by row."""


def _shfl(modifiers, out, value, lane_mask, clamp, members):
    assert (modifiers[1], clamp, members) == ("bfly", "31", "-1")
    read, masks = _columns(value, U32), _reader(lane_mask, U32)

    def shuffle(launch):
        launch.require_whole_warps()
        launch.set(out, read(launch)[np.arange(launch.count) ^ masks(launch) & 31, 0])

    return shuffle


def _ldmatrix(modifiers, outs, address):
    locate = _address(address)

    def load(launch):
        launch.require_whole_warps()
        matrices = launch.load("shared", locate(launch), 4, launch.active).view(np.uint16).reshape(-1, 4, 8, 8)
        for index, name in enumerate(outs):
            matrix = matrices[:, index].swapaxes(1, 2) if "trans" in modifiers else matrices[:, index]
            launch.set(name, matrix.flatten().view(U32))

    return load


def _mma(modifiers, outs, a, b, c):
    assert modifiers[3:5] == ["row", "col"]
    if modifiers[2] == "m16n8k8":  # its fragments are those of the first eight columns of the larger shape
        a, b = [*a, "0", "0"], [b, "0"]
    else:
        assert modifiers[2] == "m16n8k16"
    read_a, read_b, read_c = _columns(a, U32), _columns(b, U32), _columns(c, F32)
    a_order, b_order = np.argsort(_A_PLACES, None), np.argsort(_B_PLACES, None)

    def matrix(words, order, columns):
        halves = words.view(np.uint16).reshape(-1, len(order))[:, order].reshape(-1, 16, columns)
        values = (halves.astype(U32) << 16).view(F32) if "bf16" in modifiers else halves.view(np.float16)
        return values.astype(np.float64)

    def multiply(launch):
        launch.require_whole_warps()
        products = matrix(read_a(launch), a_order, 16) @ matrix(read_b(launch), b_order, 8)
        sums = (products.reshape(-1, 128)[:, _C_PLACES].reshape(-1, 4) + read_c(launch)).astype(F32)
        for name, column in zip(outs, sums.T, strict=True):
            launch.set(name, column)

    return multiply
