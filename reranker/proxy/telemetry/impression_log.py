"""Record what was served, on a thread of its own, so that logging never holds up a search."""

import logging
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from datetime import UTC, datetime

import msgspec
import numpy as np

from reranker.config import NO_POLICY
from reranker.core.candidates import Candidates
from reranker.features import ENGINE_SCORE
from reranker.impressions import FORMAT_VERSION, Impression, Matches, Served, Window
from reranker.ledger import PricedOrder
from reranker.proxy.indices.fair_index import FairIndex
from reranker.proxy.indices.ranker import PolicyRanker, Ranked, own_features
from reranker.proxy.protocol.outcomes import NotReranked
from reranker.proxy.protocol.visit import Visit
from reranker.proxy.telemetry.metrics import Metrics
from reranker.proxy.telemetry.sinks import Sink

log = logging.getLogger(__name__)

MAX_WAITING_BYTES = 64 << 20
BATCH_RECORDS = 200
FLUSH_SECONDS = 0.1


@dataclass(slots=True)
class Record:
    """What happened to one search, for the metrics and the log."""

    index: FairIndex
    visit: Visit
    ranker: PolicyRanker  # under the policy `none`, the one that would otherwise have served
    policy: str
    split: dict[str, float]  # each arm's share, if a split chose the policy
    visitor: str | None  # a hash
    seconds: dict[str, float]  # by stage
    outcome: Ranked | NotReranked
    shown: list[str] | None = None  # the page's ids; without them the search is only counted
    offset: int = 0
    engines_window: Candidates | None = None  # for a page that the engine ordered
    matches: Matches | None = None
    served_at: float = field(default_factory=time.time)


def impression(record: Record) -> Impression:
    visit, ranker, outcome = record.visit, record.ranker, record.outcome
    served = Served(
        FORMAT_VERSION, record.index.name, outcome.status, record.offset, outcome.reason
    )
    served.policy_name, served.assigned = record.policy, bool(record.split)
    served.split, served.visitor, served.matches = record.split, record.visitor, record.matches
    served.shadow = ranker.settings.shadow and record.policy != NO_POLICY
    if record.engines_window:
        served.policy = ranker.settings.options
        served.engines_window = _window(record.engines_window)
    elif isinstance(outcome, Ranked):
        candidates, plan, shares = outcome.candidates, outcome.plan, outcome.gathered.shares
        served.draw, served.probability = outcome.draw, float(outcome.probability)
        served.model = ranker.model.version if ranker.model else None
        served.policy = ranker.settings.options | outcome.from_books
        served.policy |= {"shares": shares} if shares else {}
        served.ranking = outcome.order.tolist()
        window = served.window = _window(candidates)
        window.engine_scores = np.nan_to_num(candidates.scores).tolist()  # a sort may give none
        window.utilities = plan.utilities.tolist()
        window.exposure = plan.promise(outcome.order).tolist()
        features = own_features(candidates)
        window.features = {n: v.tolist() for n, v in features.items() if n != ENGINE_SCORE}
        window.pinned, window.tiers = list(candidates.pinned), list(candidates.tiers or ())
        if isinstance(plan, PricedOrder):
            window.prices = plan.prices.tolist()
        window.retrieved = outcome.gathered.retrieved
    ubi, served_at = visit.ubi, datetime.fromtimestamp(record.served_at, UTC)
    return Impression(
        user_query=visit.text.encode(errors="replace").decode(),  # half an emoji is not UTF-8
        query_id=visit.query_id or "",
        timestamp=served_at.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        query_response_hit_ids=record.shown or [],
        evenrank=served,
        client_id=ubi.client_id,
        application=ubi.application,
        object_id_field=ubi.object_id_field,
        query_attributes=ubi.query_attributes or {},
    )


def _window(candidates: Candidates) -> Window:
    groups = {name: list(values) for name, values in candidates.groups.items()}
    return Window(list(candidates.ids or ()), groups)


class ImpressionLog:
    """Records wait in bounded memory. Those that do not fit, or fail to write, are counted."""

    def __init__(self, sink: Sink, metrics: Metrics) -> None:
        self._sink, self._metrics = sink, metrics
        self._waiting: deque[bytes] = deque()
        # Each thread adds to one of these, so they need no lock.
        self._bytes_in = self._bytes_out = 0
        self._closing = threading.Event()
        self._is_failing = False
        self._writer = threading.Thread(target=self._drain, name="impression-log", daemon=True)
        self._writer.start()

    def add(self, record: Impression) -> None:
        line = msgspec.json.encode(record)
        if self._closing.is_set() or self._bytes_in - self._bytes_out > MAX_WAITING_BYTES:
            self._metrics.impressions("dropped").inc()
        else:
            self._bytes_in += len(line)
            self._waiting.append(line)

    def close(self, seconds: float = 10.0) -> None:
        self._closing.set()
        self._writer.join(seconds)

    def _drain(self) -> None:
        while not self._closing.wait(FLUSH_SECONDS) or self._waiting:
            while count := min(len(self._waiting), BATCH_RECORDS):
                self._write([self._waiting.popleft() for _ in range(count)])
        self._sink.close()

    def _write(self, batch: list[bytes]) -> None:
        written, problem = 0, "the index rejected them"
        try:
            written = self._sink.write(batch)
        except Exception as error:  # whatever it is, later records deserve their try
            problem = str(error)
        if written < len(batch) and not self._is_failing:
            log.error("Dropping impression records: %s", problem)
        self._is_failing = written < len(batch)
        self._bytes_out += sum(map(len, batch))
        self._metrics.impressions("written").inc(written)
        self._metrics.impressions("dropped").inc(len(batch) - written)
