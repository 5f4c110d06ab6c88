"""A model whose KV says where it came from, and which checks every row that a sequence reads.

A row is four 14-bit numbers, so that it is finite as f16: the token, its owner (weights, numerics and tenant), its
position, and a hash of the tokens up to it, which is APPROXIMATE once it has been shifted or has read such a row.
With state, the model keeps the row of the last token as its recurrent part, and the last few rows as its window.
"""

from collections import deque

import numpy as np

from tests.engine.programs import Deferred
from warmslot.kernels.draws import Drawn
from warmslot.kernels.interface import BlockingProgram, KvShape, RecurrentShape
from warmslot.kernels.paging import PAGE_TOKENS

VOCAB_SIZE = 50
STOP_TOKEN = 0
ROW_BYTES = 8
PAGE_BYTES = PAGE_TOKENS * ROW_BYTES
TOKEN, OWNER, POSITION, CONTEXT = range(4)
APPROXIMATE = 16381
KV = KvShape(1, 1, 2, 1, 4, RecurrentShape(layers=1, key_size=1, value_heads=1, value_size=2))
STATE_BYTES = KV.state_image_bytes(1000)

_MIXERS = np.random.default_rng(0).integers(1, APPROXIMATE, 4096)


class Violation(BaseException):
    """Not an Exception, which the code under test would catch and contain."""


class InjectedError(Exception):
    pass


def require(condition, claim, *details):
    if not condition:
        raise Violation(claim, *details)


def exact_rows(owner, tokens):
    tokens = np.asarray(tokens, np.int64)
    rows = np.empty((len(tokens), 4), "<u2")
    rows[:, TOKEN], rows[:, OWNER], rows[:, POSITION] = tokens, owner, np.arange(len(tokens))
    rows[:, CONTEXT] = np.cumsum((tokens + 1) * _MIXERS[: len(tokens)]) % APPROXIMATE
    return rows.tobytes()


def state_after(rows):
    return rows[-ROW_BYTES:] + rows[KV.window_start(len(rows) // ROW_BYTES) * ROW_BYTES :]


def as_rows(image):
    return np.frombuffer(image, "<u2").reshape(-1, 4).copy()


class Script:
    """A job with the reply that it is going to draw."""

    def __init__(self, job, owner, reply, context_tokens):
        self.job, self.owner, self.tokens = job, owner, job.prompt + reply
        self.context_tokens = context_tokens
        self.has_read_approximate = False
        self.computed_tokens = 0
        self._views = {}

    def view(self, dropped):
        """Its tokens after context shifts, and their KV as a cold run would compute it."""
        if dropped not in self._views:
            keep = self.job.context_shift.cut(self.context_tokens)[0] if dropped else 0
            tokens = self.tokens[:keep] + self.tokens[keep + dropped :]
            self._views[dropped] = tokens, exact_rows(self.owner, tokens)
        return self._views[dropped]

    def sequences(self):
        return [self.tokens, *(tokens for tokens, _ in self._views.values())]


class Model(BlockingProgram):
    read = write = close = None
    numerics = "simulated"

    def __init__(self, pages, states):
        self.states = [b""] * states
        self.pages = [bytearray(PAGE_BYTES) for _ in range(pages)]
        self.cast = deque()  # for each segment submitted, its script and the tokens that shifts had dropped

    def run(self, batch):
        self.last_step_s = 0.001 * (1 + sum(len(segment.tokens) for segment in batch))
        answers = [self._compute(segment, *self.cast.popleft()) for segment in batch]
        return [answer for answer in answers if answer]

    compute = run

    def copy_page(self, source, target):
        self.pages[target][:] = self.pages[source]

    def read_rows(self, page, count):
        require(0 < count <= PAGE_TOKENS, "a read lies within its page", count)
        return bytes(self.pages[page][: count * ROW_BYTES])

    def write_rows(self, page, offset, image, shift=0):
        require(offset * ROW_BYTES + len(image) <= PAGE_BYTES, "a write lies within its page", offset, len(image))
        if shift:
            rows = as_rows(image)
            rows[:, POSITION], rows[:, CONTEXT] = rows[:, POSITION].astype(int) + shift, APPROXIMATE
            image = rows.tobytes()
        self.pages[page][offset * ROW_BYTES : offset * ROW_BYTES + len(image)] = image

    def copy_state(self, source, target, position):
        self.states[target] = self.read_state(source, position)

    def read_state(self, state, position):
        image = self.states[state]
        require(image and as_rows(image)[0, POSITION] == position - 1, "a state is read at its position", position)
        return image

    def write_state(self, state, position, image):
        self.states[state] = bytes(image)
        self.read_state(state, position)

    def _compute(self, segment, script, dropped):
        job, start, end = script.job, segment.position, segment.position + len(segment.tokens)
        tokens, exact = script.view(dropped)
        require(segment.tokens == tokens[start:end], "a sequence computes its own tokens", job.id, start)
        require(end < script.context_tokens, "a sequence fits its context", job.id, end)
        if self.states:
            is_right = not start or self.states[segment.state] == state_after(exact[: start * ROW_BYTES])
            require(is_right, "a state has seen exactly the tokens before it", job.id, start)
            self.states[segment.state] = state_after(exact[: end * ROW_BYTES])
        seen = b"".join([self.pages[page] for page in segment.pages])[: start * ROW_BYTES]
        written = exact[start * ROW_BYTES : end * ROW_BYTES]
        if seen != exact[: start * ROW_BYTES]:
            is_own = np.array_equal(as_rows(seen)[:, :CONTEXT], as_rows(exact)[:start, :CONTEXT])
            require(is_own and (job.cache_reuse or dropped), "a sequence reads the KV of its own tokens", job.id, start)
            script.has_read_approximate = True
            rows = as_rows(written)
            rows[:, CONTEXT] = APPROXIMATE
            written = rows.tobytes()
        while written:
            index, offset = divmod(start, PAGE_TOKENS)
            part, written = written[: PAGE_BYTES - offset * ROW_BYTES], written[PAGE_BYTES - offset * ROW_BYTES :]
            self.write_rows(segment.pages[index], offset, part)
            start += len(part) // ROW_BYTES
        script.computed_tokens += len(segment.tokens)
        if not segment.draw:
            return None
        require(segment.draw.position == end + dropped, "a draw is for the next position", job.id, end)
        # A step that was submitted ahead may draw past a stop token.
        return Drawn(script.tokens[min(end + dropped, len(script.tokens) - 1)])


class Device(Deferred):
    """Tells the model whose segments it is given, and checks that each page written has one writer."""

    def __init__(self, capacity, steps_in_flight, scripts):
        super().__init__(Model(capacity.pages, capacity.states), steps_in_flight)
        self.engine = None
        self.fails_next = False
        self._scripts = scripts

    def submit(self, batch):
        runs = {id(run.region.pages): run for run in self.engine._runs.values()}
        listed = [page for tenancy in self.engine._tenancies for page in tenancy.region.pages]
        sealed = {node.page for node in self.engine.cache.tree}
        for segment in batch:
            run = runs[id(segment.pages)]
            self.program.cast.append((self._scripts[run.job.id], run.dropped_tokens))
            for page in segment.pages[segment.position // PAGE_TOKENS :]:
                require(page not in sealed and listed.count(page) == 1, "a page has one writer", run.job.id, page)
        super().submit(batch)
        self.submitted.clear()

    def collect(self):
        answers = super().collect()
        if self.fails_next:
            self.fails_next = False
            raise InjectedError
        return answers
