"""The impression log's record: a UBI query record, plus what training and audits need."""

import logging
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterable, Iterator
from io import BufferedReader
from pathlib import Path
from typing import Any

import msgspec

from indexer.basics.files import open_bytes
from indexer.errors import EvenrankError
from reranker.core.candidates import GroupValue

FORMAT_VERSION = 3
MAX_LINE = 64 << 20
TORN = "lines cut short"
UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)

logger = logging.getLogger(__name__)


class Window(msgspec.Struct, omit_defaults=True, gc=False):
    """The documents considered. Every list has one entry each, in the engine's order."""

    ids: list[str]
    groups: dict[str, list[GroupValue]]  # by attribute
    engine_scores: list[float] = []
    utilities: list[float] = []  # what the policy was given
    exposure: list[float] = []  # what the policy promised
    features: dict[str, list[float | str | None]] = {}
    pinned: list[int] = []  # the documents that kept their ranks
    tiers: list[int] = []  # from leading sort keys; a document never passes a lower tier
    prices: list[float | None] = []  # added to each utility by the ledger; None kept its rank
    retrieved: int | None = None  # if the window was topped up, how many came before the top-up


class Matches(msgspec.Struct, gc=False):
    """All the documents that a search matched, of which the window holds only the best."""

    total: int
    groups: dict[str, dict[str, int]]  # by attribute, how many are in each group


class Served(msgspec.Struct, omit_defaults=True, gc=False):
    """What evenrank did. A skipped or degraded search has no `window` and no `ranking`."""

    format: int
    index: str  # the name under [indices] in the settings
    status: str
    offset: int  # hit j of the response was shown at position offset + j + 1
    reason: str | None = None
    shadow: bool = False  # the caller got the engine's order, not `ranking`
    draw: str | None = None
    probability: float | None = None  # of `ranking`, under the policy
    model: str | None = None  # its version
    policy_name: str | None = None  # "default", "none", or a name under `policies`
    assigned: bool = False  # `split` chose the policy, so the arms can be compared
    split: dict[str, float] = {}  # if so, the share of visitors that each policy was to get
    visitor: str | None = None  # a hash of what told the visitor apart, if anything did
    policy: dict[str, Any] = {}  # see `PolicyDescription.options` and `from_log`
    matches: Matches | None = None  # counted for a sample of the searches
    window: Window | None = None
    engines_window: Window | None = None  # for a page that the engine ordered: ids and groups
    ranking: list[int] = []  # the drawn order, as indices into the window


class Impression(msgspec.Struct, omit_defaults=True, gc=False):
    """One line of the log."""

    user_query: str
    query_id: str
    timestamp: str  # ISO 8601, UTC
    query_response_hit_ids: list[str]  # what the caller got, in order
    evenrank: Served
    client_id: str | None = None
    application: str | None = None
    object_id_field: str | None = None
    query_attributes: dict[str, Any] = {}


class _Format(msgspec.Struct):
    format: int


class _Versioned(msgspec.Struct):
    """The one field that every format keeps."""

    evenrank: _Format


_DECODER = msgspec.json.Decoder(Impression)


def read_impressions(
    paths: str | Path | Iterable[str | Path], skipped: Counter[str] | None = None
) -> Iterator[Impression]:
    """Stream the records of log files (gzipped or not) and of folders of `impressions-*.jsonl`.

    A line that a crash or a full disk cut short is left out, reported, and counted in `skipped`.
    """
    for path in _log_files([paths] if isinstance(paths, str | Path) else paths):
        torn = 0
        for number, line in read_lines(path):
            try:
                yield decode_impression(line, f"{path}, line {number}")
            except UNREADABLE as error:
                if not is_torn(line, error):
                    raise EvenrankError(
                        f"{path}, line {number} is not an impression record ({error}). "
                        "Give the files that `evenrank serve` wrote under [log] path."
                    ) from error
                torn += 1
        if torn:
            logger.warning("%s: skipped %d line(s) that were cut short.", path, torn)
            if skipped is not None:
                skipped[TORN] += torn


def decode_impression(line: bytes, where: str) -> Impression:
    """Decode one record; raises `msgspec.DecodeError` if it is not one."""
    try:
        record = _DECODER.decode(line)
    except msgspec.ValidationError:
        # A newer format may differ anywhere, and deserves the clearer message.
        check_format(msgspec.json.decode(line, type=_Versioned).evenrank.format, where)
        raise
    check_format(record.evenrank.format, where)
    return record


def check_format(version: int, where: str) -> None:
    if version > FORMAT_VERSION:
        raise EvenrankError(
            f"{where} has log format {version}, and this evenrank reads up to {FORMAT_VERSION}. "
            "Upgrade evenrank."
        )


def is_torn(line: bytes, error: Exception) -> bool:
    """Whether a line that failed to decode is the start of a record, not something else."""
    return type(error) is msgspec.DecodeError and line.lstrip().startswith((b"{", b"\0"))


def read_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Each line that is not blank, with its number."""
    # A record is longer than the default buffer.
    with open_bytes(path) as stream, BufferedReader(stream, 1 << 18) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), b""), 1):
            if len(line) == MAX_LINE:
                raise EvenrankError(
                    f"{path}, line {number} is over {MAX_LINE >> 20} MB. "
                    "A log has one JSON record on each line."
                )
            if not line.isspace():
                yield number, line.removeprefix(BOM_UTF8)


def _log_files(paths: Iterable[str | Path]) -> Iterator[Path]:
    for path in map(Path, paths):
        if not path.is_dir():
            yield path
        elif files := [*path.glob("impressions-*.jsonl"), *path.glob("impressions-*.jsonl.gz")]:
            yield from sorted(files)
        else:
            raise EvenrankError(
                f"{path} holds no impressions-*.jsonl. Give the folder that [log] path names."
            )
