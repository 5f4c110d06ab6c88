"""Runners for testing the engine alone."""

import struct
import zlib
from collections import Counter, defaultdict, deque

from tests.sampling.harness import run_kernel
from warmslot.kernels.interface import BlockingRunner, ModelRunner, QueuedBlob
from warmslot.kernels.kv_spec import KvShape, RecurrentShape
from warmslot.kernels.paging import PAGE_TOKENS
from warmslot.kernels.reference.sampling import completed
from warmslot.kernels.sampler_io import SamplerOutput

VOCAB_SIZE = 50
ROW = struct.Struct("<HH")  # the token, and how far it was shifted; both read as finite f16
STATE = struct.Struct("<II")  # how many tokens it has seen, and their hash; both read as finite f32
HASH_KV = KvShape.uniform(1, 1, 1, recurrent=RecurrentShape(layers=1, key_size=1, value_heads=1, value_size=2, taps=1))


class PagedHash(BlockingRunner):
    """A model whose KV is its tokens. A wrong or overwritten page changes the reply, and so does a wrong draw."""

    read = write = None
    numerics = "hash"

    def __init__(self):
        self._pages = defaultdict(lambda: bytearray(PAGE_TOKENS * ROW.size))

    def compute(self, batch):
        drawn = []
        for chunk in batch:
            tokens, position, pages, *_ = chunk
            for i, token in enumerate(tokens, position):
                ROW.pack_into(self._pages[pages[i // PAGE_TOKENS]], i % PAGE_TOKENS * ROW.size, token, 0)
            for end, draw in enumerate(chunk.draws, position + len(tokens) - len(chunk.checks)):
                rows = b"".join(self._pages[page] for page in pages)[: end * ROW.size]
                edits = [tuple(column.tolist()) for edit in draw.edits for column in edit]
                digest = hash((zlib.crc32(rows), draw.position, draw.mu, draw.adapted_target, *edits))
                allowed = [t for t in range(VOCAB_SIZE) if draw.mask is None or draw.mask[t // 32] >> t % 32 & 1]
                drawn.append(SamplerOutput(allowed[digest % len(allowed)], -(digest % 997) / 100, (), digest % 11))
        return drawn

    def copy_page(self, source, target):
        self._pages[target][:] = self._pages[source]

    def read_rows(self, page, count):
        return bytes(self._pages[page][: count * ROW.size])

    def write_rows(self, page, offset, blob, shift=0):
        for i, (token, shifted) in enumerate(ROW.iter_unpack(blob), offset):
            ROW.pack_into(self._pages[page], i * ROW.size, token, (shifted + shift) % 10_000)

    def close(self):
        self._pages.clear()


class StatefulHash(PagedHash):
    """Draws as `PagedHash` does, but insists that each state has seen exactly the tokens that its pages hold."""

    def __init__(self, states):
        super().__init__()
        self._states = [{} for _ in range(states)]  # by each position that it may be taken at
        self.copies = self.reads = self.writes = 0

    def compute(self, batch):
        assert len({chunk.state for chunk in batch}) == len(batch)
        for chunk in batch:
            rows = b"".join(self._pages[page] for page in chunk.pages)[: chunk.position * ROW.size]
            assert not chunk.position or self._states[chunk.state][chunk.position] == _state_after(rows)
            rows += b"".join(ROW.pack(token, 0) for token in chunk.tokens)
            ends = [chunk.position + len(chunk.tokens) - rejected for rejected in range(len(chunk.checks) + 1)]
            self._states[chunk.state] = {end: _state_after(rows[: end * ROW.size]) for end in ends}
        return super().compute(batch)

    def copy_state(self, source, target, position):
        self.copies += 1
        self._states[target] = {position: self._states[source][position]}

    def read_state(self, state, position):
        self.reads += 1
        return STATE.pack(*self._states[state][position])

    def write_state(self, state, position, blob):
        self.writes += 1
        self._states[state] = {position: STATE.unpack(blob)}
        assert self._states[state][position][0] == position


def _state_after(rows):
    return len(rows) // ROW.size, zlib.crc32(rows) >> 2


class Deferred(ModelRunner):
    """Does a step's work as late as a device could, and refuses to let a sequence write a page that another lists."""

    read = write = None

    def __init__(self, runner, steps_in_flight=2):
        self.steps_in_flight = steps_in_flight
        self.runner = runner
        self.queue = deque()  # of the steps that have not been collected
        self.submitted = []
        self.overlapped_steps = 0
        self.copied_pages = 0
        self._results = deque()  # of those that have had to run
        self._last_drawn = []
        self.late_steps = 0
        self._is_unsampled = False

    def submit_forward(self, batch):
        self.submit(batch)
        self.late_steps += 1
        self._is_unsampled = True

    def submit_draws(self, draws):
        assert self._is_unsampled
        self._is_unsampled, batch, left = False, self.queue[-1], iter(draws)
        batch[:] = [s._replace(draw=next(left)) if s.draw else s for s in batch]
        assert next(left, None) is None
        if len(self._results) == len(self.queue):  # it has had to run with stand-ins for its draws
            self._results[-1] = self._last_drawn = _drawn_again(self.runner, self._resolved(batch, self._drawn_before))

    def submit(self, batch):
        assert not (self._is_unsampled and self.queue)
        self._is_unsampled = False
        assert len(self.queue) < self.steps_in_flight
        listed = Counter(page for chunk in batch for page in chunk.pages)
        assert all(listed[page] == 1 for s in batch for page in s.pages[s.position // PAGE_TOKENS :])
        self.overlapped_steps += bool(self.queue)
        self.queue.append([s._replace(tokens=list(s.tokens), pages=list(s.pages)) for s in batch])
        self.submitted.append(self.queue[-1])

    def collect(self):
        batch = self.queue.popleft()
        return self._results.popleft() if self._results else self._run(batch)

    def fetch_states(self):
        self._catch_up()
        return self.runner.fetch_states()

    def propose(self, heads, lengths):
        assert not self.queue
        return self.runner.propose(heads, lengths)

    def copy_page(self, source, target):
        self._catch_up()
        self.copied_pages += 1
        self.runner.copy_page(source, target)

    def read_rows(self, page, count):
        self._catch_up()
        return self.runner.read_rows(page, count)

    def queue_read(self, page, count):
        blob = self.read_rows(page, count)
        return QueuedBlob(len(blob), lambda: memoryview(blob))

    def write_rows(self, page, offset, blob, shift=0):
        self._catch_up()
        self.runner.write_rows(page, offset, blob, shift)

    def copy_state(self, source, target, position):
        self._catch_up()
        self.runner.copy_state(source, target, position)

    def read_state(self, state, position):
        self._catch_up()
        return self.runner.read_state(state, position)

    def write_state(self, state, position, blob):
        self._catch_up()
        self.runner.write_state(state, position, blob)

    def close(self):
        assert not self.queue
        self.runner.close()

    def _catch_up(self):
        while len(self._results) < len(self.queue):
            self._results.append(self._run(self.queue[len(self._results)]))

    def _run(self, batch):
        self._drawn_before, self._last_drawn = self._last_drawn, []
        self._last_drawn = self.runner.run(self._resolved(batch, self._drawn_before))
        self.last_step_s = self.runner.last_step_s
        return self._last_drawn

    def _resolved(self, batch, before):
        return [
            s._replace(
                tokens=[token if token >= 0 else before[~token].token for token in s.tokens],
                draw=completed(s.draw, before[s.draw.unseen.draw_index]) if s.draw and s.draw.unseen else s.draw,
            )
            for s in batch
        ]


def _drawn_again(runner, batch):
    """Samples the last step's rows with other draws, and advances no state."""
    if isinstance(runner, PagedHash):
        return PagedHash.compute(runner, batch)
    sampler, draws = runner._lowering.sampler, [chunk.draw for chunk in batch if chunk.draw]
    sampler.load(draws)
    run_kernel(sampler.kernel, 0, len(draws), 0)
    return sampler.results(len(draws))
