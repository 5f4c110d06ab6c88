"""Shows progress as a bar on a terminal, and as a few plain lines in a log."""

import sys
import time
from typing import Any

from tqdm import tqdm

LINE_INTERVAL_S = 5


class Progress(tqdm):
    """Without a terminal, it writes a line for each tenth of slow work, and one at the end unless `delay` hides it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._is_plain, self._shown_tenths, self._shown_at_s = not sys.stderr.isatty(), 0, time.monotonic()
        plain: dict[str, Any] = {
            "leave": False,
            "bar_format": "{desc}: {percentage:.0f}% of {total_fmt}{unit} in {elapsed}",
        }
        super().__init__(*args, **kwargs | (plain if self._is_plain else {}))

    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        """tqdm passes an empty `msg` when it closes."""
        if not self._is_plain:
            return super().display(msg, pos)
        tenths = int(10 * self.n / self.total) if self.total else 0
        is_due = self._shown_tenths < tenths < 10 and time.monotonic() - self._shown_at_s >= LINE_INTERVAL_S
        if is_due or (msg == "" and tenths >= 10):
            self._shown_tenths, self._shown_at_s = tenths, time.monotonic()
            print(self, file=sys.stderr, flush=True)
        return False
