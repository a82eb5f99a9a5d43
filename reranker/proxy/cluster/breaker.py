"""Stop sending our own requests for an index while they keep failing, and probe for recovery.

A fair search that fails costs the cluster up to three requests: the window, the page, and then the
caller's own search. A cluster that is already struggling must get one.
"""

import re
import time
from email.utils import mktime_tz, parsedate_tz
from types import TracebackType
from typing import Any

from reranker.proxy.cluster.pool import Reply
from reranker.proxy.protocol.outcomes import Degraded, Refused

FAILURES_TO_OPEN = 3  # in a row, so that one caller's costly search does not stop everyone's
FIRST_REST_SECONDS = 1.0
LONGEST_REST_SECONDS = 8.0
LONGEST_RETRY_AFTER = 300.0
MAX_DETAIL = 2000
_SIGNS_OF_STRAIN = ("deadline", "engine_timeout")
_STRAINED_SHARD = re.compile("rejected|circuit_break|available|node_|connect|timeout|cancel")


class Throttled(Refused):
    """The cluster answered 429. Its own words may name our fields, so the caller gets ours."""

    def __init__(self, reply: Reply) -> None:
        super().__init__(429, "cluster_busy", "The cluster has too many requests. Try again later.")
        self.header = "degraded; reason=cluster_busy"
        self.retry_after = reply.headers.get("Retry-After")


class ClusterFault(Degraded):
    """The cluster answered one of our requests with an error of its own."""

    def __init__(self, code: int, detail: str, reason: str = "engine_error") -> None:
        super().__init__(reason, detail)
        self.code = code


def failure(reply: Reply) -> Exception:
    """What to raise when one of our own requests is not answered with 200."""
    if reply.code == 429:
        return Throttled(reply)
    detail = reply.body[:MAX_DETAIL].decode(errors="replace")
    if reply.code >= 500:
        return ClusterFault(reply.code, detail)
    return Degraded("engine_error", detail)


def shard_failure(failures: list[dict[str, Any]]) -> ClusterFault:
    """A search that does not fit one of its indices fails on those shards, which is no strain."""
    kinds = " ".join(str(one.get("reason", {}).get("type")) for one in failures)
    code = 503 if not kinds or _STRAINED_SHARD.search(kinds) else 400
    return ClusterFault(code, str(failures)[:MAX_DETAIL], "shard_failure")


class Breaker:
    """Guards one index's fair attempts, as `with breaker:` around each.

    Entering raises `Degraded("backing_off")` during a rest. After a rest one attempt goes through
    as a probe. A success ends the trouble, and a failure starts a rest twice as long.
    """

    def __init__(self) -> None:
        self._failures = 0
        self._rest = FIRST_REST_SECONDS
        self._resting_until = 0.0  # after our own requests failed
        self._strained_until = 0.0  # after a caller's own search was slow or refused

    def __enter__(self) -> None:
        if self._failures >= FAILURES_TO_OPEN:
            now = time.monotonic()
            if now < max(self._resting_until, self._strained_until):
                raise Degraded("backing_off", "Our last requests failed or were too slow.")
            # This attempt is the probe. The others rest on, unless it succeeds.
            self._rest = min(2 * self._rest, LONGEST_REST_SECONDS)
            self._resting_until = now + self._rest

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None:
            self._failures, self._rest = 0, FIRST_REST_SECONDS
            self._resting_until = self._strained_until = 0.0
        elif _is_strain(error):
            self._fail(_seconds(error.retry_after) if isinstance(error, Throttled) else 0.0)

    def saw(self, outcome: Degraded, reply: Reply, seconds: float, deadline: float) -> None:
        """Learn from the engine's own answer to a degraded search, which took `seconds`.

        While those answers are slow or refused, a probe would only fail, so none is sent.
        """
        # A bad script gives 500 too, so that counts only once the caller's own search has worked.
        if isinstance(outcome, ClusterFault) and outcome.code == 500 and reply.code == 200:
            self._fail()
        if not self._failures:
            return
        # A fair search needs two such answers within the deadline.
        if reply.code == 429 or reply.code > 500 or 2 * seconds > deadline:
            self._failures += 1
            asked = _seconds(reply.headers.get("Retry-After"))
            self._strained_until = time.monotonic() + max(asked, LONGEST_REST_SECONDS)
        else:
            self._strained_until = 0.0

    def _fail(self, retry_after: float = 0.0) -> None:
        self._failures += 1
        rest = min(max(self._rest, retry_after), LONGEST_REST_SECONDS)
        self._resting_until = time.monotonic() + rest


def _is_strain(error: BaseException) -> bool:
    """A search that is wrong or forbidden says nothing of the cluster's health."""
    if isinstance(error, ClusterFault):
        return error.code > 500
    if isinstance(error, Degraded):
        is_broken = isinstance(error.__cause__, Refused)  # a connection that was cut
        return is_broken or error.reason in _SIGNS_OF_STRAIN
    # With no node in reach, an attempt costs the cluster nothing.
    return isinstance(error, Refused) and error.code in (429, 502, 504)


def _seconds(retry_after: str | None) -> float:
    """`Retry-After` is a number of seconds or a date."""
    if retry_after and retry_after.isdecimal():
        return min(float(retry_after), LONGEST_RETRY_AFTER)
    date = parsedate_tz(retry_after)
    return min(mktime_tz(date) - time.time(), LONGEST_RETRY_AFTER) if date else 0.0
