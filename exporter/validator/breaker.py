"""Stops a mistake from dead-lettering everything."""

from collections import deque


class Breaker:
    """Judges a batch together with those just before it, before any of its outcomes is written."""

    def __init__(self, share: float | None, window: int) -> None:
        self._share, self._window = share, window
        self._passed: deque[tuple[int, int]] = deque()
        self._events = self._rejected = 0

    def objection(self, events: int, rejected: int) -> str | None:
        """Why the batch must wait. One that is within the limit by itself always passes."""
        if self._share is None or rejected <= self._share * events:
            return None
        events, rejected = events + self._events, rejected + self._rejected
        if rejected <= self._share * max(events, self._window):
            return None
        return f"{rejected:,} of the last {events:,} events fail, over the limit of {self._share * 100:g}%"

    def passed(self, events: int, rejected: int) -> None:
        if not events:
            return
        self._passed.append((events, rejected))
        self._events, self._rejected = self._events + events, self._rejected + rejected
        while self._events - self._passed[0][0] >= self._window:
            events, rejected = self._passed.popleft()
            self._events, self._rejected = self._events - events, self._rejected - rejected
