"""Match each search's events to the results that it showed, and count them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from operator import itemgetter
from typing import Any

from reranker.clicks.database import ROWS_AT_ONCE, Database, as_rows_of, batches, insert, number
from reranker.clicks.tally import MAX_POSITION, ClickTally, ReadOptions, by_pair
from reranker.clicks.ubi import NO_ID

Page = dict[str, Any]  # a row of the table `pages`

MAX_RECORDS = 2000  # for one query_id
ON_SKIPPED_SEARCHES = "events on searches that were skipped"
REPEATED_EVENTS = "repeated events"

_SORT_OUT = f"""
-- Numbers are milliseconds, and text without a zone is in UTC.
SET TimeZone = 'UTC';
CREATE MACRO seconds(time) AS
    coalesce(epoch(try_cast(time AS TIMESTAMPTZ)), try_cast(time AS DOUBLE) / 1000, 0);

CREATE TABLE searches AS
SELECT query_id, count(*) AS records, count(*) > {MAX_RECORDS} AS is_overused,
    count(*) FILTER (action IS NULL) AS logged_pages,
    count(*) FILTER (action IS NULL AND qid IS NULL) AS skipped_pages,
    count(*) FILTER (len(ids) > 0) AS hit_lists,
    count(*) FILTER (action = 0) AS impressions
FROM (FROM pages UNION ALL BY NAME FROM events) GROUP BY ALL;
DELETE FROM pages WHERE query_id IN (SELECT query_id FROM searches WHERE is_overused);
DELETE FROM events WHERE query_id IN (SELECT query_id FROM searches WHERE is_overused);

-- Without a list of hits, each impression event stands for a page of one result.
CREATE VIEW unlisted AS FROM searches WHERE hit_lists + skipped_pages = 0 AND NOT is_overused;
CREATE TABLE impressions AS
WITH texts AS (
    SELECT query_id, arg_min(qid, pages.rowid) AS text
    FROM pages SEMI JOIN unlisted USING (query_id) GROUP BY ALL
)
SELECT query_id, coalesce(text, qid) AS qid, time, [object_id] AS ids,
    ordinal - if(min(ordinal) OVER (PARTITION BY query_id) = 0, 0, {{position_base}}) AS above
FROM events SEMI JOIN unlisted USING (query_id) LEFT JOIN texts USING (query_id)
WHERE ordinal IS NOT NULL AND coalesce(text, qid) IS NOT NULL
ORDER BY seconds(time), events.rowid;

-- Most searches have one page. The others' pages are taken out, to be placed by `_with_offsets`.
CREATE VIEW paged AS SELECT query_id FROM searches WHERE hit_lists > 1;
CREATE TABLE unplaced AS
SELECT * REPLACE (false AS is_only_page) FROM pages WHERE len(ids) > 0 AND query_id IN (FROM paged)
ORDER BY query_id, seconds(time), rowid;
DELETE FROM pages WHERE len(ids) = 0 OR query_id IN (FROM paged);
INSERT INTO pages SELECT *, false FROM impressions WHERE above IS NOT NULL;
"""

_MATCH = """
CREATE TABLE matches AS
SELECT query_id, pages.qid, object_id AS docno, action, events.rowid AS event, is_only_page,
    coalesce(above, 0) + list_position(ids, object_id) AS position,
    if(is_only_page OR seconds(pages.time) <= seconds(events.time), -1, 1) * pages.rowid AS distance
FROM events JOIN pages USING (query_id) WHERE action > 0 AND object_id IN ids;
-- An event is about the last showing before it, or else the first one after it.
DELETE FROM matches WHERE rowid IN (
    SELECT rowid FROM matches WHERE NOT is_only_page
    QUALIFY row_number() OVER (PARTITION BY event ORDER BY distance) > 1
);
CREATE TABLE clicked AS
SELECT query_id, qid, docno, position, bit_or(action) AS actions FROM matches GROUP BY ALL;
"""

_SKIPPED = f"""
SELECT 'records whose query_id occurs over {MAX_RECORDS:,} times', sum(records)
FROM searches WHERE is_overused
UNION ALL
SELECT if(logged_pages > 0, 'searches with no hits and no impression events',
    'searches with no query record, and no text or position in their events'), count(*)
FROM unlisted ANTI JOIN impressions USING (query_id)
WHERE logged_pages + impressions > 0 GROUP BY ALL
UNION ALL
SELECT 'searches whose positions may start at 0 or 1 (say which with --position-base)',
    count(DISTINCT query_id)
FROM impressions WHERE above IS NULL
UNION ALL
SELECT 'hits without an id', count(*)
FROM (SELECT unnest(ids) AS id FROM pages WHERE '{NO_ID}' IN ids) WHERE id = '{NO_ID}'
UNION ALL
SELECT '{REPEATED_EVENTS}', (SELECT count(*) FROM matches) - sum(bit_count(actions)) FROM clicked
UNION ALL
SELECT reason, count(*) FROM (
    SELECT CASE
        WHEN query_id IN (SELECT query_id FROM pages)
            THEN 'events on documents that the search did not show'
        WHEN logged_pages + impressions > 0 THEN '{ON_SKIPPED_SEARCHES}'
        ELSE 'events on searches that were never logged'
    END AS reason
    FROM events ANTI JOIN matches ON event = events.rowid JOIN searches USING (query_id)
    WHERE action > 0
) GROUP BY ALL
"""

_COUNT = f"""
WITH hits AS NOT MATERIALIZED (
    SELECT query_id, qid, unnest(ids) AS docno, is_only_page,
        coalesce(above, 0) + generate_subscripts(ids, 1) AS position
    FROM pages
), shown AS (  -- only several pages can repeat a result, and to look for repeats is slow
    FROM hits WHERE is_only_page UNION ALL SELECT DISTINCT * FROM hits WHERE NOT is_only_page
)
SELECT qid, docno, position, count(*) AS shown, 0 AS clicks, 0 AS gain
FROM shown WHERE docno != '{NO_ID}' GROUP BY ALL
UNION ALL
SELECT qid, docno, position, 0, count(*), fsum({{gain}}) FROM clicked GROUP BY ALL
"""

_TOTALS = """
SELECT pair, position, sum(shown) AS shown, sum(clicks) AS clicks, fsum(gain) AS gain
FROM counts GROUP BY ALL ORDER BY pair, position
"""


def match_events(database: Database, options: ReadOptions) -> Counter[str]:
    """Make the table `clicked` from `pages` and `events`. Returns what was skipped, and why."""
    base = "NULL" if options.position_base is None else int(options.position_base)
    database.execute(_SORT_OUT.format(position_base=base))
    skipped: Counter[str] = Counter()
    pages = (page for batch in batches(database, "FROM unplaced") for page in batch.to_pylist())
    searches = groupby(pages, itemgetter("query_id"))
    placed = (page for _, its_pages in searches for page in _with_offsets(its_pages, skipped))
    as_pages = as_rows_of(database, "pages")
    while some := list(islice(placed, ROWS_AT_ONCE)):
        insert(database, "pages", as_pages(some))
    counted = database.execute(_MATCH + _SKIPPED).fetchall()
    return skipped + Counter({reason: count for reason, count in counted if count})


def finish_counting(database: Database, tally: ClickTally, options: ReadOptions) -> None:
    """Add the results of the UBI records to `counts`, and give `tally` the totals."""
    if number(database, "SELECT EXISTS (FROM pages) OR EXISTS (FROM events)"):
        tally.skipped += match_events(database, options)
        tally.searches += number(database, "SELECT count(DISTINCT (query_id, qid)) FROM pages")
        for batch in batches(database, _COUNT.format(gain=options.gain_sql)):
            pairs = by_pair(batch.select(["qid", "docno"]).to_pandas())
            tally.describe(pairs)
            counts = batch.drop_columns(["qid", "docno"])
            insert(database, "counts", counts.add_column(0, "pair", pairs.index.to_numpy()))
    tally.counts = database.execute(_TOTALS).df()


def _with_offsets(pages: Iterable[Page], skipped: Counter[str]) -> Iterator[Page]:
    """The distinct pages of one search, which come in order of time, each with its `above`."""
    seen = set()
    earlier: defaultdict[str, list[str]] = defaultdict(list)
    for page in pages:
        ids, hits_above = page["ids"], earlier[page["qid"]]
        key = (page["qid"], page["above"], *ids)
        if key in seen:
            skipped["repeated search records"] += 1
            continue
        seen.add(key)
        # Plain UBI has no offset. A later list of wholly new hits for one text is the next page.
        if page["above"] is None:
            repeated = set(hits_above).intersection(ids) - {NO_ID}
            if repeated or len(hits_above) + len(ids) > MAX_POSITION:
                hits_above.clear()
            page["above"] = len(hits_above)
        hits_above += ids
        yield page
