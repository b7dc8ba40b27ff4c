"""When urgent work may cut into bulk work: for two thirds of the time, and a little more after a rest."""

import math

BURST_SECONDS = 2.0  # of urgent work that need not wait at all
_OWED = 0.5  # seconds of bulk work, for each second of urgent work


class TimeShare:
    def __init__(self) -> None:
        self._paid_at = -math.inf  # when bulk work will have had what it is owed

    def may_cut_in(self, now: float) -> bool:
        return now >= self._paid_at

    def count_urgent(self, start: float, end: float) -> None:
        """Charges urgent work for the time from `start` to `end`."""
        # Bulk work that ran on after it was paid has left a credit, up to one burst's worth. An earlier debt is not
        # carried over: urgent work also runs when no bulk work waits, so it never owes for more than its last run.
        credit = min(max(start - self._paid_at, 0), _OWED * BURST_SECONDS)
        self._paid_at = end + _OWED * (end - start) - credit
