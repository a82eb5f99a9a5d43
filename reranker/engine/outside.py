"""Groups that are kept outside the search index, and looked up by document id.

A child process (`outside_reading`) turns the table or the index into an SQLite file. Every process
of one proxy maps the same file, so the groups are in memory once, however many workers there are.
"""

import atexit
import fcntl
import filecmp
import logging
import os
import secrets
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import repeat
from pathlib import Path

import msgspec
import numpy as np
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from indexer.basics.files import check_readable
from indexer.basics.groups import SEVERAL
from indexer.errors import EvenrankError
from reranker.config import ClusterSettings, GroupIndex, IndexSettings
from reranker.core.candidates import GroupValue
from reranker.core.ranges import Derived
from reranker.engine.groups import GroupCounts

log = logging.getLogger(__name__)

DATABASE, CONTENTS = "groups.sqlite", "contents.json"
# The answer is a single row, since Python gives up the interpreter's lock for each one.
_LOOK_UP = """
    SELECT group_concat(coalesce(cells, :blank), char(9))
    FROM json_each(:ids) AS wanted LEFT JOIN documents ON documents.id = wanted.value
"""

# Both are chosen on import, so that workers that are forked later agree on them.
_FOLDER_NAME = f"evenrank-groups-{secrets.token_hex(8)}"
_SEED = secrets.randbits(64)  # secret, so that nobody can choose an id that collides with another


class ReadingJob(msgspec.Struct):
    """What the child process is asked to read."""

    source: str | GroupIndex
    cluster: ClusterSettings
    attributes: dict[str, Derived | None]
    seed: int

    @property
    def fields(self) -> dict[str, str]:
        """The field or column that each attribute is read from."""
        return {name: ranges.field if ranges else name for name, ranges in self.attributes.items()}


class Contents(msgspec.Struct):
    """What the child process found."""

    counts: dict[str, GroupCounts]  # for each attribute that the source has
    precisions: dict[str, str]  # of the derived attributes that come from an index's field
    notes: list[str]  # for the log
    file_version: list[int] | None
    started: int  # on the monotonic clock, which processes share


class OutsideGroups:
    """The groups of every document that `groups_from` lists, as they were when it was read.

    The table `documents` has a hash of each id, and its `cells` as `read_cells` takes them.
    """

    def __init__(self, folder: Path, contents: Contents, job: ReadingJob) -> None:
        self.counts = contents.counts
        self.attributes = list(contents.counts)
        self._job, self._precisions = job, contents.precisions
        # The file is replaced, never changed. So it needs no locks, and forked workers may go on
        # with this connection.
        address = f"{(folder / DATABASE).as_uri()}?immutable=1"
        self._database = sqlite3.connect(address, uri=True, check_same_thread=False)
        self._database.execute(f"PRAGMA mmap_size = {2**40}")
        self._lock = threading.Lock()
        weakref.finalize(self, self._database.close)

    def look_up(self, ids: Sequence[str]) -> dict[str, list[GroupValue]]:
        """For each attribute, the group of each id. An id that is not listed has None."""
        wanted = msgspec.json.encode(hash_ids(ids, _SEED)).decode()
        blank = "\t" * (len(self._job.attributes) - 1)
        with self._lock:
            [text] = self._database.execute(_LOOK_UP, {"ids": wanted, "blank": blank}).fetchone()
        groups = read_cells(text or ("" if ids else None), self._job, self._precisions)
        return {attribute: groups[attribute] for attribute in self.attributes}


def read_cells(
    text: str | None, job: ReadingJob, precisions: Mapping[str, str]
) -> dict[str, list[GroupValue]]:
    """Each attribute's groups, from text that has a cell for each document and attribute.

    Tabs divide the cells. A derived attribute's is a number, since ranges such as "now-30d" move.
    """
    cells = [] if text is None else text.split("\t")
    groups: dict[str, list[GroupValue]] = {}
    for place, (attribute, derived) in enumerate(job.attributes.items()):
        own = cells[place :: len(job.attributes)]
        if derived:
            numbers = np.array([float(cell or "nan") for cell in own])
            groups[attribute] = derived.groups_of(numbers, precisions.get(attribute, "float64"))
        else:
            groups[attribute] = [
                tuple(c.split(SEVERAL)) if SEVERAL in c else c or None for c in own
            ]
    return groups


def load_outside_groups(settings: IndexSettings, cluster: ClusterSettings) -> OutsideGroups | None:
    """Read the groups that `groups_from` names, as they are now. None if it names nothing.

    What another process of this proxy has just read is shared. Raises `EvenrankError`, and changes
    no groups that were loaded earlier, if the source cannot be read.
    """
    if settings.groups_from is None:
        return None
    attributes = [name for policy in settings.every_policy.values() for name in policy.groups]
    wanted = {name: settings.derived.get(name) for name in sorted(attributes)}
    job = ReadingJob(settings.groups_from, cluster, wanted, _SEED)
    request = msgspec.json.encode(job, enc_hook=str)
    asked = time.monotonic_ns()
    try:
        _folder().mkdir(mode=0o700, exist_ok=True)
        folder = _folder() / xxh3_64_hexdigest(request)
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with suppress(FileNotFoundError):
                contents = _contents(folder)
                if contents.started > asked or _is_unchanged(job.source, contents):
                    return OutsideGroups(folder, contents, job)
            _read_into(folder, request)
            contents = _contents(folder)
            for note in contents.notes:
                log.warning("%s", note)
            return OutsideGroups(folder, contents, job)
    except (OSError, sqlite3.Error) as error:
        raise EvenrankError(f"Cannot keep the groups in the temporary folder: {error}.") from error


def hash_ids(ids: Sequence[str], seed: int) -> list[int]:
    hashes = map(xxh3_64_intdigest, map(str.encode, ids), repeat(seed))
    signed: list[int] = np.fromiter(hashes, np.uint64, len(ids)).view(np.int64).tolist()
    return signed


def file_version(source: str | GroupIndex) -> list[int] | None:
    """Something that changes whenever a table does. An index has no such thing."""
    if isinstance(source, GroupIndex):
        return None
    check_readable(Path(source))
    status = Path(source).stat()
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _is_unchanged(source: str | GroupIndex, contents: Contents) -> bool:
    return contents.file_version is not None and contents.file_version == file_version(source)


def _contents(folder: Path) -> Contents:
    return msgspec.json.decode((folder / CONTENTS).read_bytes(), type=Contents)


def _read_into(folder: Path, request: bytes) -> None:
    """In a process of its own, reading holds up no search, and gives back all of its memory."""
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        child = subprocess.run(
            [sys.executable, "-P", "-m", "reranker.engine.outside_reading", scratch],
            input=request,
            capture_output=True,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        )
        if child.returncode:
            problem = (child.stdout or child.stderr).decode().strip().rpartition("\n")[2]
            problem = problem or f"Reading ended with code {child.returncode}."
            raise EvenrankError(f"Cannot read `groups_from`. {problem}")
        folder.mkdir(exist_ok=True)
        (folder / CONTENTS).unlink(missing_ok=True)  # it vouches for the rest, so it goes in last
        # A file that is replaced lives on for those who map it. One that is the same stays shared.
        for new in (Path(scratch) / DATABASE, Path(scratch) / CONTENTS):
            old = folder / new.name
            if not (old.exists() and filecmp.cmp(old, new, shallow=False)):
                new.replace(old)


def _folder() -> Path:
    return Path(tempfile.gettempdir()) / _FOLDER_NAME


@atexit.register
def _remove_folder() -> None:
    with suppress(OSError):
        shutil.rmtree(_folder())
