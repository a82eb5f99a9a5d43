"""Keep optional work for the log to a small part of the cluster's time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

PART_OF_THE_TIME = 0.02
SAVED_SECONDS = 1.0  # at most, so that a quiet site has the work done for every search


class Budget:
    """One piece of work at a time, while the time that they took is within the budget."""

    def __init__(self) -> None:
        self._under_way = 0
        self._paid_until = time.monotonic() - SAVED_SECONDS / PART_OF_THE_TIME

    @property
    def has_room(self) -> bool:
        return not self._under_way and self._paid_until <= time.monotonic()

    @contextmanager
    def spending(self) -> Iterator[None]:
        started = time.monotonic()
        self._under_way += 1
        try:
            yield
        finally:
            self._under_way -= 1
            saved_from = max(self._paid_until, started - SAVED_SECONDS / PART_OF_THE_TIME)
            self._paid_until = saved_from + (time.monotonic() - started) / PART_OF_THE_TIME
