"""How much prefill goes into one step."""

STEP_TARGET_S = 0.07
"""Cancellations and running streams wait for the step in progress, so this bounds their delay.

It keeps them under 0.25 s even if a shared machine slows to a third in mid-step.
"""

GRAIN_TOKENS = 8
MIN_PREFILL_TOKENS = 16
"""Below this a step is spent on reading the weights, and a smaller one would be no quicker."""


class Pacer:
    """Learns how fast the device works from its recent prefill steps."""

    def __init__(self, weight_count: int, attention_width: int) -> None:
        self._weight_count = weight_count
        self._attention_width = attention_width
        self._work_per_step = 0.0

    def token_work(self, position: int) -> int:
        """In multiply-adds on weights. Attention's are on floats, and cost about three times as much."""
        return self._weight_count + 3 * self._attention_width * position

    def affordable_tokens(self, position: int, work_planned: int) -> int:
        tokens = int(self._work_per_step - work_planned) // self.token_work(position)
        if not work_planned:
            tokens = max(tokens, MIN_PREFILL_TOKENS)
        return max(0, tokens - tokens % GRAIN_TOKENS)

    def observe(self, work: int, seconds: float) -> None:
        """A short step that ended in time says little of a full one, so it never lowers the estimate."""
        measured = work * STEP_TARGET_S / seconds
        if seconds > STEP_TARGET_S or measured > self._work_per_step:
            self._work_per_step = (self._work_per_step + measured) / 2 if self._work_per_step else measured
