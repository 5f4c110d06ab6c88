"""Programs for testing the engine alone."""

from collections import deque

from warmslot.kernels.draws import Drawn
from warmslot.kernels.interface import BlockingProgram, Program
from warmslot.kernels.paging import PAGE_TOKENS

VOCAB_SIZE = 50


class PagedHash(BlockingProgram):
    """A model whose KV is its tokens. A wrong or overwritten page changes the reply, and so does a wrong draw."""

    read = write = None

    def __init__(self):
        self._cells = {}

    def compute(self, batch):
        drawn = []
        for tokens, position, pages, draw in batch:
            cells = [(pages[i // PAGE_TOKENS], i % PAGE_TOKENS) for i in range(position + len(tokens))]
            self._cells.update(zip(cells[position:], tokens, strict=True))
            if draw:
                edits = [tuple(column.tolist()) for edit in draw.edits for column in edit]
                digest = hash((*(self._cells[cell] for cell in cells), draw.position, draw.mu, *edits))
                drawn.append(Drawn(digest % VOCAB_SIZE, -(digest % 997) / 100, (), digest % 11))
        return drawn

    def close(self):
        self._cells.clear()


class Deferred(Program):
    """Does a step's work as late as a device could, in `collect`, and refuses to share a page between sequences."""

    read = write = None

    def __init__(self, program, steps_in_flight=2):
        self.steps_in_flight = steps_in_flight
        self.program = program
        self.queue = deque()
        self.submitted = []
        self.overlapped_steps = 0
        self._last_drawn = []

    def submit(self, batch):
        assert len(self.queue) < self.steps_in_flight
        pages = [page for segment in batch for page in segment.pages]
        assert len(set(pages)) == len(pages)
        self.overlapped_steps += bool(self.queue)
        self.queue.append([s._replace(tokens=list(s.tokens), pages=list(s.pages)) for s in batch])
        self.submitted.append(self.queue[-1])

    def collect(self):
        batch = [s._replace(tokens=[self._fetch(token) for token in s.tokens]) for s in self.queue.popleft()]
        self._last_drawn = []
        self._last_drawn = self.program.run(batch)
        self.last_step_s = self.program.last_step_s
        return self._last_drawn

    def close(self):
        assert not self.queue
        self.program.close()

    def _fetch(self, token):
        return token if token >= 0 else self._last_drawn[~token].token
