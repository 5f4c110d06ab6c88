"""A model whose KV says where it came from, and which checks every row that a sequence reads.

A row is four 14-bit numbers, so that it is finite as f16: the token, its owner (weights, numerics and tenant), its
position, and a hash of the tokens up to it, which is APPROXIMATE once it has been shifted or has read such a row.
With state, the model keeps the row of the last token as its recurrent part, and rows in a window and a tail.
"""

import random
from collections import deque
from dataclasses import replace
from functools import partial

import numpy as np

from tests.engine.programs import Deferred
from warmslot.kernels.interface import MAX_STEP_DRAFTS, BlockingRunner
from warmslot.kernels.kv_format import KvFormat
from warmslot.kernels.kv_spec import KvShape, RecurrentShape
from warmslot.kernels.paging import PAGE_TOKENS, pages_for
from warmslot.kernels.sampler_io import SamplerOutput
from warmslot.kernels.states.rings import Ring

VOCAB_SIZE = 50
STOP_TOKEN = 0
ROW_BYTES = 8
PAGE_BYTES = PAGE_TOKENS * ROW_BYTES
TOKEN, OWNER, POSITION, CONTEXT = range(4)
APPROXIMATE = 16381


class _KeepingFirstTokens(KvFormat):
    """As a format with groups does."""

    first_tokens = PAGE_TOKENS


PLAIN_KV = KvShape.uniform(1, 1, 2)
TAILED_KV = replace(PLAIN_KV, format=KvFormat(tail_tokens=PAGE_TOKENS))
HYBRID_KV = KvShape.uniform(1, 1, 2, 1, 4, RecurrentShape(layers=1, key_size=1, value_heads=1, value_size=2))
TAILED_HYBRID_KV = replace(HYBRID_KV, format=_KeepingFirstTokens(tail_tokens=PAGE_TOKENS))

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


def state_after(kv, rows):
    kept = (tokens for ring in kv.rings for tokens in ring.kept(len(rows) // ROW_BYTES))
    parts = (rows[tokens.start * ROW_BYTES : tokens.stop * ROW_BYTES] for tokens in kept)
    return b"".join([rows[-ROW_BYTES:][: kv.recurrent_bytes], *parts])


def as_rows(blob):
    return np.frombuffer(blob, "<u2").reshape(-1, 4).copy()


class Script:
    """A request with the reply that it is going to draw."""

    def __init__(self, request, owner, reply, context_tokens):
        self.request, self.owner, self.tokens = request, owner, request.prompt + reply
        self.context_tokens = context_tokens
        self.has_read_approximate = False
        self.computed_tokens = 0
        self._views = {}

    def view(self, dropped):
        """Its tokens after context shifts, and their KV as a cold run would compute it."""
        if dropped not in self._views:
            keep = self.request.context_shift.cut(self.context_tokens)[0] if dropped else 0
            tokens = self.tokens[:keep] + self.tokens[keep + dropped :]
            self._views[dropped] = tokens, exact_rows(self.owner, tokens)
        return self._views[dropped]

    def sequences(self):
        return [self.tokens, *(tokens for tokens, _ in self._views.values())]


class Rows:
    """A pool of pages."""

    def __init__(self, count):
        self.pages = [bytearray(PAGE_BYTES) for _ in range(count)]

    def copy_page(self, source, target):
        self.pages[target][:] = self.pages[source]

    def read(self, page, offset, count):
        return bytes(self.pages[page][offset * ROW_BYTES : (offset + count) * ROW_BYTES])

    def write(self, page_at, position, blob):
        while blob:
            index, offset = divmod(position, PAGE_TOKENS)
            part, blob = blob[: PAGE_BYTES - offset * ROW_BYTES], blob[PAGE_BYTES - offset * ROW_BYTES :]
            self.pages[page_at(index)][offset * ROW_BYTES : offset * ROW_BYTES + len(part)] = part
            position += len(part) // ROW_BYTES


class States:
    """The rings are the backends' own, in pools of the size that those would have."""

    def __init__(self, kv, limits):
        self._kv = kv
        self._last_rows = [{} for _ in range(limits.states)]  # by each position that the state may be taken at
        pools = [Rows(shape.pool_pages(limits)) for shape in kv.rings]
        self.rings = [(Ring(shape, limits, pool.copy_page), pool) for shape, pool in zip(kv.rings, pools, strict=True)]

    def read(self, state, position):
        """None if it does not stand there."""
        if (last_row := self._last_rows[state].get(position)) is None:
            return None
        rows = [pool.read(*piece) for ring, pool in self.rings for piece in ring.pieces(state, position)]
        return b"".join([last_row[: self._kv.recurrent_bytes], *rows])

    def write(self, state, position, blob):
        require(len(blob) == self._kv.state_blob_bytes(position), "a state is written at its position", position)
        self._last_rows[state], blob = {position: blob[:ROW_BYTES]}, blob[self._kv.recurrent_bytes :]
        for ring, pool in self.rings:
            ring.renew(state, position)
            for page, offset, count in ring.pieces(state, position):
                pool.write([page].__getitem__, offset, blob[: count * ROW_BYTES])
                blob = blob[count * ROW_BYTES :]

    def copy(self, source, target, position):
        require(position in self._last_rows[source], "a state is read at its position", position)
        self._last_rows[target] = {position: self._last_rows[source][position]}
        for ring, _ in self.rings:
            ring.share(source, target, position)

    def advance(self, chunk, written):
        counts = range(len(chunk.tokens) - len(chunk.checks), len(chunk.tokens) + 1)
        last_rows = {chunk.position + count: written[(count - 1) * ROW_BYTES : count * ROW_BYTES] for count in counts}
        self._last_rows[chunk.state] = last_rows
        for ring, pool in self.rings:
            pool.write(partial(ring.page, chunk.state), chunk.position, written)


class Model(BlockingRunner):
    read = write = close = None
    numerics = "simulated"

    def __init__(self, kv, limits):
        self._kv, self._limits, self._pool = kv, limits, Rows(limits.pages)
        self.pages, self.copy_page, self.states = self._pool.pages, self._pool.copy_page, States(kv, limits)
        self.cast = deque()  # for each chunk submitted, its script and the tokens that shifts had dropped

    def run(self, batch):
        rows, limits = sum(len(chunk.tokens) for chunk in batch), self._limits
        drafts = [len(chunk.checks) for chunk in batch]
        fits = max(drafts) <= limits.draft_tokens and sum(len(chunk.draws) for chunk in batch) <= limits.draws
        require(fits and sum(drafts) <= MAX_STEP_DRAFTS and rows <= limits.batch_tokens, "a step fits the program")
        self.last_step_s = 0.001 * (rows + (20 if limits.draft_tokens else 1))
        for ring, _ in self.states.rings:
            ring.begin_step(batch)
        answers = [answer for chunk in batch for answer in self._compute(chunk, *self.cast.popleft())]
        for ring, _ in self.states.rings:
            ring.end_step(batch)
        return answers

    compute = run
    copy_page = None  # the pool's

    def read_rows(self, page, count):
        require(0 < count <= PAGE_TOKENS, "a read lies within its page", count)
        return self._pool.read(page, 0, count)

    def write_rows(self, page, offset, blob, shift=0):
        require(offset * ROW_BYTES + len(blob) <= PAGE_BYTES, "a write lies within its page", offset, len(blob))
        if shift:
            rows = as_rows(blob)
            rows[:, POSITION], rows[:, CONTEXT] = rows[:, POSITION].astype(int) + shift, APPROXIMATE
            blob = rows.tobytes()
        self._pool.write([page].__getitem__, offset, blob)

    def copy_state(self, source, target, position):
        self.states.copy(source, target, position)

    def read_state(self, state, position):
        blob = self.states.read(state, position)
        require(blob is not None, "a state is read at its position", position)
        return blob

    def write_state(self, state, position, blob):
        self.states.write(state, position, bytes(blob))

    def _compute(self, chunk, script, dropped):
        request, start, end = script.request, chunk.position, chunk.position + len(chunk.tokens)
        certain = end - len(chunk.checks)
        tokens, exact = script.view(dropped)
        require(
            chunk.tokens[: certain - start] == tokens[start:certain], "a sequence computes its own tokens", request.id
        )
        require(end < script.context_tokens, "a sequence fits its context", request.id, end)
        if chunk.checks:
            exact = exact_rows(script.owner, tokens[:start] + chunk.tokens)
        before, written = exact[: start * ROW_BYTES], exact[start * ROW_BYTES : end * ROW_BYTES]
        seen = b"".join([self.pages[page] for page in chunk.pages])[: start * ROW_BYTES]
        state, expected = b"", b""
        if self._kv.has_state and start:
            state, expected = self.states.read(chunk.state, start), state_after(self._kv, before)
        if seen != before or state != expected:
            self._check_shifted(state, expected, request, dropped, "a state has seen exactly the tokens before it")
            self._check_shifted(seen, before, request, dropped, "a sequence reads the KV of its own tokens")
            script.has_read_approximate = True
            rows = as_rows(written)
            rows[:, CONTEXT] = APPROXIMATE
            written = rows.tobytes()
        self._pool.write(chunk.pages.__getitem__, start, written)
        if self._kv.has_state:
            self.states.advance(chunk, written)
        script.computed_tokens += len(chunk.tokens)
        positions = [draw.position - dropped for draw in chunk.draws]
        require(positions in ([], list(range(certain, end + 1))), "a draw is for the next position", request.id, end)
        # A step that was submitted ahead may draw past a stop token.
        return [SamplerOutput(script.tokens[min(draw.position, len(script.tokens) - 1)]) for draw in chunk.draws]

    def _check_shifted(self, found, exact, request, dropped, claim):
        """The host shifts KV that has a tail, and knows nothing of the position in a row."""
        known = POSITION if self._kv.has_state else CONTEXT
        is_own = found is not None and np.array_equal(as_rows(found)[:, :known], as_rows(exact)[:, :known])
        require(found == exact or (is_own and (request.cache_reuse or dropped)), claim, request.id)


class Device(Deferred):
    """Tells the model whose chunks it is given, and checks that each page written has one writer."""

    def __init__(self, setup, scripts):
        super().__init__(Model(setup.checkpoints.kv, setup.limits), setup.steps_in_flight)
        self._accuracy, self._rng = setup.draft_accuracy, random.Random(0)
        self.is_pipeline_parallel = setup.is_pipeline_parallel
        self.engine = None
        self.fails_next = False
        self._scripts = scripts

    def submit(self, batch):
        seqs = {id(seq.region.pages): seq for seq in self.engine._seqs.values()}
        listed = [page for slot in self.engine._slots for page in slot.region.pages]
        sealed = {node.page for node in self.engine.cache.tree}
        for chunk in batch:
            seq = seqs[id(chunk.pages)]
            require(min(chunk.tokens) >= 0 or not self.is_pipeline_parallel, "a stage gets only tokens that are known")
            self.runner.cast.append((self._scripts[seq.request.id], seq.dropped_tokens))
            for page in chunk.pages[chunk.position // PAGE_TOKENS :]:
                require(page not in sealed and listed.count(page) == 1, "a page has one writer", seq.request.id, page)
        super().submit(batch)
        self.submitted.clear()

    def propose(self, heads, lengths):
        """A model that mostly knows the replies. It may guess a stop token, or give up early."""
        require(not self.queue, "a model drafts between steps")
        seqs, rng, drafts = {id(seq.region.pages): seq for seq in self.engine._seqs.values()}, self._rng, []
        for head, length in zip(heads, lengths, strict=True):
            require(len(head.pages) >= pages_for(head.position + 1 + length), "a draft has its pages")
            right = self._scripts[seqs[id(head.pages)].request.id].tokens[head.draw.position :] + [1] * length
            guesses = (token if rng.random() < self._accuracy else rng.randrange(VOCAB_SIZE) for token in right)
            drafts.append([next(guesses) for _ in range(length if rng.random() < 0.9 else rng.randrange(length))])
        return drafts

    def collect(self):
        answers = super().collect()
        if self.fails_next:
            self.fails_next = False
            raise InjectedError
        return answers
