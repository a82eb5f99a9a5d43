"""Groups that are kept outside the search index, and looked up by document id.

A child process (`outside_reading`) turns the table or the index into arrays on disk. Every process
of one proxy maps the same files, so the groups are in memory once, however many workers there are.
SQLite would be less code, but takes twice the memory and three times as long to look a window up.
"""

import atexit
import fcntl
import filecmp
import logging
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import repeat
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from indexer.basics.files import check_readable
from indexer.basics.groups import SEVERAL
from indexer.errors import EvenrankError
from reranker.config import ClusterSettings, GroupIndex, IndexSettings
from reranker.core.candidates import GroupValue
from reranker.core.ranges import Derived
from reranker.engine.groups import GroupCounts

log = logging.getLogger(__name__)

CONTENTS = "contents.json"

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
    fullest_bucket: int
    notes: list[str]  # for the log
    file_version: list[int] | None
    started: int  # on the monotonic clock, which processes share


class OutsideGroups:
    """The groups of every document that `groups_from` lists, as they were when it was read.

    An id is stored as a hash of 64 bits. `hashes` is sorted, and `buckets` says where to look for
    those with given leading bits, so a look-up goes straight to the right rows.

    For attribute i, row j of `i.values` belongs to `hashes[j]`, and one last row holds no group.
    A value is either a number to put into ranges, or the number of a line in `i.names`. Those
    lines begin at `i.starts`.
    """

    def __init__(self, folder: Path, contents: Contents, job: ReadingJob) -> None:
        def mapped(name: str) -> NDArray[Any]:
            return np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r"))

        self.counts = contents.counts
        self.attributes = list(contents.counts)
        self._hashes, self._buckets = mapped("hashes"), mapped("buckets")
        self._shift = np.uint64(65 - len(self._buckets).bit_length())
        self._runs = sliding_window_view(self._hashes, contents.fullest_bucket)
        self._values, self._names, self._ranges = {}, {}, {}
        for number, attribute in enumerate(self.attributes):
            self._values[attribute] = mapped(f"{number}.values")
            if derived := job.attributes[attribute]:
                self._ranges[attribute] = derived, contents.precisions.get(attribute, "float64")
            else:
                self._names[attribute] = mapped(f"{number}.starts"), mapped(f"{number}.names")

    def look_up(self, ids: Sequence[str]) -> dict[str, list[GroupValue]]:
        """For each attribute, the group of each id. An id that is not listed has None."""
        wanted = hash_ids(ids, _SEED)
        firsts = self._buckets[wanted >> self._shift]
        rows = firsts + (self._runs[firsts] == wanted[:, None]).argmax(axis=1)
        rows[self._hashes[rows] != wanted] = len(self._hashes)
        return {name: self._groups(name, values[rows]) for name, values in self._values.items()}

    def _groups(self, attribute: str, values: NDArray[Any]) -> list[GroupValue]:
        if attribute in self._ranges:
            derived, precision = self._ranges[attribute]
            return derived.groups_of(values, precision)
        starts, letters = self._names[attribute]
        # All the lines are gathered in one step, so that their reads from memory overlap.
        firsts = starts[values]
        lengths = starts[1:][values] - firsts
        places = np.repeat(firsts - (lengths.cumsum() - lengths), lengths)
        text = letters[places + np.arange(len(places))].tobytes().decode()
        names = text.split("\n")[:-1]
        if SEVERAL in text:
            return [tuple(n.split(SEVERAL)) if SEVERAL in n else n or None for n in names]
        return [name or None for name in names]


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
    except OSError as error:
        raise EvenrankError(f"Cannot keep the groups in the temporary folder: {error}.") from error


def hash_ids(ids: Sequence[str], seed: int) -> NDArray[np.uint64]:
    hashes = map(xxh3_64_intdigest, map(str.encode, ids), repeat(seed))
    return np.fromiter(hashes, np.uint64, len(ids))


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
            env={
                **os.environ,
                "PYTHONPATH": os.pathsep.join(sys.path),
                "ARROW_DEFAULT_MEMORY_POOL": "system",  # its own holds on to what has been freed
            },
        )
        if child.returncode:
            problem = (child.stdout or child.stderr).decode().strip().rpartition("\n")[2]
            problem = problem or f"Reading ended with code {child.returncode}."
            raise EvenrankError(f"Cannot read `groups_from`. {problem}")
        folder.mkdir(exist_ok=True)
        (folder / CONTENTS).unlink(missing_ok=True)  # it vouches for the rest, so it goes in last
        # A file that is replaced lives on for those who map it. One that is the same stays shared.
        for new in [*Path(scratch).glob("*.npy"), Path(scratch) / CONTENTS]:
            old = folder / new.name
            if not (old.exists() and filecmp.cmp(old, new, shallow=False)):
                new.replace(old)


def _folder() -> Path:
    return Path(tempfile.gettempdir()) / _FOLDER_NAME


@atexit.register
def _remove_folder() -> None:
    with suppress(OSError):
        shutil.rmtree(_folder())
