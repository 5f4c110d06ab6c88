"""Learns how fast the device works, and so how large a chunk of prefill and how many drafts go into one step."""

STEP_TARGET_S = 0.07
"""Running streams wait for the step in progress, so this bounds their pauses.

It keeps them under 0.25 s even if a shared machine slows to a third in mid-step.
"""

LONE_STEP_TARGET_S = 0.2
"""A prompt that has the device to itself holds no stream up, and longer steps read the weights less often.

A cancellation or a new request waits for the step in progress, so a device that queues a second one does not use this.
"""

GRAIN_TOKENS = 8
MIN_PREFILL_TOKENS = 16
"""Below this a step is spent on reading the weights, and a smaller one would be no quicker."""

FIRST_ROW_SHARE, FIRST_ROUND_SHARE = 0.1, 0.1
"""The parts of a decode step that one more row and one round of a draft model are taken to cost until measured."""

MAX_ROWS_SHARE = 0.85
"""The largest part of a step that is put down to its rows. Sure drafts then always pay, which corrects the estimate."""


class DecodeCosts:
    """Learns from the steps that only decode: each takes a fixed time, and some more for each row."""

    def __init__(self) -> None:
        self.fixed_s = self.row_s = 0.0
        self.round_s = 0.0  # the time in which a draft model drafts one token for every sequence
        self._last = (0, 0.0)  # rows and seconds

    def step_s(self, rows: int) -> float:
        return self.fixed_s + rows * self.row_s

    def affordable_drafts(self, seqs: int) -> int:
        """Drafts may add as much to a step as prefill would, or as it takes without them. The first step gets none."""
        return int(max(STEP_TARGET_S, self.step_s(seqs)) / self.row_s) if self.row_s else 0

    def observe(self, rows: int, seconds: float) -> None:
        """A row's cost is taken from neighbouring steps that differ in their rows, as those have the same depth."""
        if not self.row_s:
            self.fixed_s = seconds / (1 + rows * FIRST_ROW_SHARE)
            self.row_s, self.round_s = self.fixed_s * FIRST_ROW_SHARE, seconds * FIRST_ROUND_SHARE
        seconds = min(seconds, 2 * self.step_s(rows))  # the machine may have stalled
        (last_rows, last_s), self._last = self._last, (rows, seconds)
        if last_rows and rows != last_rows:
            weight = min(abs(rows - last_rows), 8) / 64
            self.row_s += weight * ((seconds - last_s) / (rows - last_rows) - self.row_s)
        self.row_s = min(max(self.row_s, self.fixed_s / 1000), MAX_ROWS_SHARE * seconds / rows)
        self.fixed_s += (seconds - self.step_s(rows)) / (4 + rows / 4)  # a long step says little of it

    def observe_round(self, seconds: float) -> None:
        """The estimate rises slowly, since one that is too high stops the drafts that would correct it."""
        self.round_s += (min(seconds, 4 * self.round_s) - self.round_s) / (2 if seconds < self.round_s else 4)


class StepBudget:
    """Learns how fast the device works from its recent prefill steps."""

    def __init__(self, weight_count: int, attention_width: int) -> None:
        self._weight_count = weight_count
        self._attention_width = attention_width
        self._work_per_step = 0.0
        self.decoding = DecodeCosts()

    def token_work(self, position: int) -> int:
        """Returns a token's cost in multiply-adds on weights. Attention's are on floats, and count three times."""
        return self._weight_count + 3 * self._attention_width * position

    def affordable_tokens(self, position: int, work_planned: int, is_alone: bool) -> int:
        work = self._work_per_step * (LONE_STEP_TARGET_S / STEP_TARGET_S if is_alone else 1)
        tokens = int(work - work_planned) // self.token_work(position)
        if not work_planned:
            tokens = max(tokens, MIN_PREFILL_TOKENS)
        return max(0, tokens - tokens % GRAIN_TOKENS)

    def observe(self, work: int, seconds: float) -> None:
        """A short step that ended in time says little of a full one, so it never lowers the estimate."""
        measured = work * STEP_TARGET_S / seconds
        if seconds > STEP_TARGET_S or measured > self._work_per_step:
            self._work_per_step = (self._work_per_step + measured) / 2 if self._work_per_step else measured
