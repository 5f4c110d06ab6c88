"""Lets servers take turns at one workload, so that a machine whose speed drifts treats them all alike."""

from collections.abc import Callable
from statistics import median

from benchmarks.comparison.results import OURS, Rates

_CLOSE_SHARE = 0.85


def in_turns(contestants: dict[str, Callable[[], float]], rounds: int) -> Rates:
    """Each call of a contestant times one run. A peer's flags drop out once their best run is far behind the leader."""
    rates: Rates = {label: [] for label in contestants}
    labels = list(contestants)
    for _ in range(rounds):
        for label in labels:
            rates[label].append(contestants[label]())
        leading = max((median(runs) for label, runs in rates.items() if label != OURS), default=0.0)
        # All are looked at again, since the leader's first run may have been a lucky one.
        order = dict.fromkeys([*reversed(labels), *contestants])
        labels = [label for label in order if label == OURS or max(rates[label]) >= _CLOSE_SHARE * leading]
    return rates
