"""Runs a PTX kernel. A register is an array with an element for every thread of the grid."""

import re
from collections import defaultdict
from types import SimpleNamespace

import numpy as np

from tests.cuda.emulator.instructions import decode

_FIRST_ADDRESS = 4096
_WHOLE_HOST = {"data": (_FIRST_ADDRESS, False), "shape": (1 << 45,), "typestr": "<u4", "version": 3}
_HOST_WORDS = np.asarray(SimpleNamespace(__array_interface__=_WHOLE_HOST))
_JUMPS = "bra", "bar", "ret"


class Module:
    def __init__(self, ptx):
        ptx = re.sub(r"//.*", "", ptx)
        head, body = ptx[ptx.index(".entry") :].split("{", 1)
        self.parameters = {name: kind for kind, name in re.findall(r"\.param \.(\w+) (\w+)", head)}
        self.most_threads = int(re.search(r"\.maxntid (\d+)", head)[1])
        self.shared_starts, self.static_bytes = {}, 0
        for name, size in re.findall(r"\.shared \.align \d+ \.b8 (\w+)\[(\d*)\]", ptx):
            self.shared_starts[name] = self.static_bytes
            self.static_bytes += -(-int(size or 0) // 128) * 128

        self.labels, self.code = {}, []
        for statement in re.sub(r"(?m)^(\$\w+):", r"\1:;", body).split(";"):
            statement = statement.lstrip("{} \t\n")
            if statement.endswith(":"):
                self.labels[statement[:-1]] = len(self.code)
            elif statement and statement[0] != ".":
                negated, guard, opcode, rest = re.fullmatch(r"(?s)(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", statement).groups()
                operands = [re.findall(r"[^{},\s]+", text) for text in re.findall(r"\{.*?\}|[^,\s]+", rest)]
                operands = [names if len(names) > 1 else names[0] for names in operands]
                jump = opcode[:3] if opcode[:3] in _JUMPS else None
                self.code.append((guard, negated, jump, operands if jump else decode(opcode, operands)))
        self.joins = set(self.labels.values())


class Launch:
    """Threads that part at a branch meet again, as those at the lowest address always go first."""

    def __init__(self, module, grid, threads, shared_bytes, arguments, allocations):
        assert threads <= module.most_threads
        self._module, self._threads, blocks = module, threads, int(np.prod(grid))
        self.count = blocks * threads
        block, thread = np.divmod(np.arange(self.count, dtype=np.uint32), np.uint32(threads))
        places = np.unravel_index(block, grid, order="F")
        self.registers = {f"%ctaid.{axis}": place.astype(np.uint32) for axis, place in zip("xyz", places, strict=True)}
        self.registers |= {"%tid.x": thread, "%ntid.x": np.full(self.count, threads, np.uint32)}
        self.registers |= {name: np.full(self.count, at, np.uint64) for name, at in module.shared_starts.items()}
        self.registers |= {name: np.full(self.count, v) for name, v in zip(module.parameters, arguments, strict=True)}
        self._shared_bytes = module.static_bytes + shared_bytes
        self._shared = np.full(blocks * self._shared_bytes // 4, 0xFFFFFFFF, np.uint32)
        self._block_starts = block.astype(np.int64) * self._shared_bytes
        self._starts, self._ends = np.array([(0, 0), *sorted(allocations)]).T
        self.active = None  # a mask, unless all are

    def run(self):
        ready, waiting = defaultdict(bool, {0: np.ones(self.count, bool)}), defaultdict(bool)
        with np.errstate(all="ignore"):
            while ready:
                at = min(ready)
                self._run_to_a_jump(at, ready.pop(at), ready, waiting)
                if not ready and waiting:
                    barriers = sum(mask.reshape(-1, self._threads).any(1) for mask in waiting.values())
                    assert barriers.max() == 1, "the threads of a block wait at different barriers"
                    ready, waiting = waiting, ready

    def _run_to_a_jump(self, at, mask, ready, waiting):
        usual = None if mask.all() else mask
        while True:
            guard, negated, jump, action = self._module.code[at]
            at += 1
            self.active = chosen = mask & (self.registers[guard] != bool(negated)) if guard else usual
            if jump:
                chosen = mask if chosen is None else chosen
                if jump != "ret" and chosen.any():
                    queue, target = (waiting, at) if jump == "bar" else (ready, self._module.labels[action[0]])
                    queue[target] = queue[target] | chosen
                mask = mask & ~chosen
            elif not guard or chosen.any():
                action(self)
            if jump or at in self._module.joins:
                if mask.any():
                    ready[at] = ready[at] | mask
                return

    def set(self, name, value):
        if value.shape != (self.count,):
            value = np.broadcast_to(value, self.count)
        if self.active is not None and (old := self.registers.get(name)) is not None:
            value = np.where(self.active, value, old.view(value.dtype))
        self.registers[name] = value

    def require_whole_warps(self):
        assert self._threads % 32 == 0
        if self.active is not None:
            warps = self.active.reshape(-1, 32)
            assert (warps.all(1) == warps.any(1)).all(), "part of a warp runs an instruction that needs all of it"

    def locate(self, space, addresses, words, chosen):
        """Returns the memory, and a row of indexes into it for each chosen thread."""
        chosen = slice(None) if chosen is None else chosen
        addresses = addresses[chosen].astype(np.int64)
        assert not (addresses % (4 * words)).any(), "an access is misaligned"
        if space == "shared":
            addresses &= 0xFFFFFFFF
            assert (addresses + 4 * words <= self._shared_bytes).all(), "an access is past the shared memory"
            return self._shared, (self._block_starts[chosen] + addresses >> 2)[:, None] + np.arange(words)
        ends = self._ends[np.searchsorted(self._starts, addresses, "right") - 1]
        assert ((addresses > 0) & (addresses + 4 * words <= ends)).all(), "an access is outside every allocation"
        return _HOST_WORDS, (addresses - _FIRST_ADDRESS >> 2)[:, None] + np.arange(words)

    def load(self, space, addresses, words, chosen):
        memory, indexes = self.locate(space, addresses, words, chosen)
        if chosen is None:
            return memory[indexes]
        rows = np.zeros((self.count, words), np.uint32)
        rows[chosen] = memory[indexes]
        return rows

    def store(self, space, addresses, rows):
        memory, indexes = self.locate(space, addresses, rows.shape[1], self.active)
        memory[indexes] = rows if self.active is None else rows[self.active]

    def store_bytes(self, addresses, rows):
        """Stores less than a word for each thread, in global memory."""
        chosen, count = slice(None) if self.active is None else self.active, rows.shape[1]
        assert not (addresses[chosen] % count).any(), "an access is misaligned"
        memory, indexes = self.locate("global", addresses & -4, 1, self.active)
        memory.view(np.uint8)[4 * indexes + (addresses[chosen] & 3)[:, None] + np.arange(count)] = rows[chosen]
