"""Write the arrays that `OutsideGroups` maps. This runs as a child process."""

import gc
import logging
import math
import sys
import time
from array import array
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from indexer.basics.fields import find_name
from indexer.basics.groups import SEVERAL, Spellings, check_categories, listed_twice
from indexer.errors import EvenrankError, did_you_mean
from reranker.core.ranges import Derived
from reranker.engine.groups import GroupCounts
from reranker.engine.outside import CONTENTS, Contents, ReadingJob, file_version, hash_ids
from reranker.engine.outside_sources import IndexSource, TableSource

MAX_IDS = 1_000_000_000
MAX_VALUES_COUNTED = 2000  # the commonest cells, from which the largest groups are told
IDS_PER_BUCKET = 4  # on average, or up to twice as many


class NameColumn:
    """An attribute whose cells name groups. It becomes a number for each row; 0 is no group."""

    blank = 0

    def __init__(self) -> None:
        self._rows = array("I")
        self._spellings = Spellings(limit=None)
        self.merges = ""
        self._numbers: dict[Any, int] = {"": 0}  # of each name, and of each cell that spells one
        # A line for each number. As bytes, they take a fraction of the memory of a list.
        self._lines, self._starts = bytearray(b"\n"), array("q", [0, 1])

    def add(self, cells: Sequence[Any]) -> None:
        known = self._numbers.get
        self._rows.extend([known(cell) or self._number(cell) for cell in cells])

    def finish(self) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """Each row's value, and whether it has one."""
        self.merges = self._spellings.merges()
        del self._numbers, self._spellings
        smallest_type = np.min_scalar_type(len(self._starts))
        values, self._rows = np.asarray(self._rows).astype(smallest_type, copy=False), array("I")
        return values, values != 0

    def other_arrays(self) -> dict[str, NDArray[Any]]:
        return {"starts": np.asarray(self._starts), "names": np.asarray(self._lines)}

    def counts(self, values: NDArray[Any]) -> GroupCounts:
        sizes = np.zeros(len(self._starts) - 1, np.int64)
        np.add.at(sizes, values, 1)  # `bincount` would copy the values to a wider type
        largest = 1 + np.argsort(-sizes[1:], kind="stable")[:MAX_VALUES_COUNTED]
        documents: Counter[str] = Counter()
        for number in largest.tolist():
            line = self._lines[self._starts[number] : self._starts[number + 1] - 1].decode()
            documents.update(dict.fromkeys(line.split(SEVERAL), int(sizes[number])))
        return GroupCounts.of(documents, is_complete=len(largest) == len(sizes) - 1)

    def _number(self, cell: Any) -> int:
        if cell not in self._numbers:
            name = self._spellings.cell([cell]) or ""  # in a list, it is not remembered twice
            if name not in self._numbers:
                self._numbers[name] = len(self._starts) - 1
                self._lines += f"{name}\n".encode()
                self._starts.append(len(self._lines))
            self._numbers[cell] = self._numbers[name]
        return self._numbers[cell]


class NumberColumn:
    """A derived attribute. Its numbers are kept, since ranges such as "now-30d" move."""

    blank = math.nan

    def __init__(self, derived: Derived, precision: str) -> None:
        self._rows = array("d")
        self._derived, self._precision = derived, precision

    def add(self, cells: Sequence[Any]) -> None:
        self._rows.extend(cells)

    def finish(self) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        values, self._rows = np.asarray(self._rows), array("d")
        return values, ~np.isnan(values)

    def other_arrays(self) -> dict[str, NDArray[Any]]:
        return {}

    def counts(self, values: NDArray[Any]) -> GroupCounts:
        places = self._derived.places(values, self._precision)
        sizes = {name: int((places == at).sum()) for at, name in enumerate(self._derived.ranges)}
        return GroupCounts.of(Counter(sizes))


class ArrayWriter:
    """Reads a job's source, and writes its arrays and their `Contents`."""

    def __init__(self, job: ReadingJob) -> None:
        self._job = job
        self._started, self._version = time.monotonic_ns(), file_version(job.source)
        self._source: TableSource | IndexSource
        if isinstance(job.source, str):
            self._source = TableSource(job.source, job)
        else:
            self._source = IndexSource(job.source.index, job)
        precisions = self._source.precisions
        self._columns = {
            name: NumberColumn(derived, precisions.get(name, "float64"))
            if derived
            else NameColumn()
            for name, derived in job.attributes.items()
        }

    def write(self, folder: Path) -> None:
        hashes, values = self._in_order(*self._read())
        bits = max(1, (len(hashes) // IDS_PER_BUCKET).bit_length() - 1)
        lowest_hashes = np.arange(1 << bits, dtype=np.uint64) << np.uint64(64 - bits)
        buckets = np.searchsorted(hashes, lowest_hashes)
        fullest = int(np.diff(buckets, append=len(hashes)).max())
        np.save(folder / "hashes.npy", hashes)
        np.save(folder / "buckets.npy", np.minimum(buckets, len(hashes) - fullest))
        del hashes, lowest_hashes, buckets

        counts, notes = {}, [self._source.note] if self._source.note else []
        for number, (attribute, rows) in enumerate(values.items()):
            column = self._columns[attribute]
            counts[attribute] = column.counts(rows)
            if isinstance(column, NameColumn):
                where = f"In {self._source.name}, {attribute!r}"
                check_categories(counts[attribute].documents, where)
                notes += [f"{where}: {column.merges}"] if column.merges else []
            padded = np.pad(rows, (0, 1), constant_values=column.blank)
            for name, content in {"values": padded, **column.other_arrays()}.items():
                np.save(folder / f"{number}.{name}.npy", content)
        contents = Contents(
            counts, self._source.precisions, fullest, notes, self._version, self._started
        )
        (folder / CONTENTS).write_bytes(msgspec.json.encode(contents))

    def _read(self) -> tuple[NDArray[np.uint64], dict[str, NDArray[Any]]]:
        """The hashed ids of the rows that have a group, and each attribute that some row has."""
        source, hashes = self._source, array("Q")
        for ids, cells in source.batches():
            hashes.frombytes(hash_ids(ids, self._job.seed).tobytes())
            for name in cells:
                self._columns[name].add(cells[name])
            if len(hashes) > MAX_IDS:
                raise EvenrankError(f"{source.name} has over {MAX_IDS:,} rows, which is the limit.")
        if file_version(self._job.source) != self._version:
            raise EvenrankError(
                f"{source.name} changed while it was read. "
                "Write it under another name, and then rename it."
            )
        values, has_group = {}, np.zeros(len(hashes), bool)
        for name, column in self._columns.items():
            rows, is_filled = column.finish()
            if is_filled.any():
                values[name] = rows
                has_group |= is_filled
            elif find_name([self._job.fields[name]], source.fields):
                self._refuse_as_blank([name])
        if not values:
            self._refuse_as_blank(list(self._columns))
        pa.default_memory_pool().release_unused()  # before the sort, which needs the most
        kept = slice(None) if has_group.all() else has_group  # a slice makes no copy
        return np.asarray(hashes)[kept], {name: rows[kept] for name, rows in values.items()}

    def _in_order(
        self, hashes: NDArray[np.uint64], values: dict[str, NDArray[Any]]
    ) -> tuple[NDArray[np.uint64], dict[str, NDArray[Any]]]:
        """Sort the rows by hash. An id may come twice only with the same values."""
        for name in values:
            values[name] = _sorted_by(hashes, values[name])
        hashes.sort()
        repeats = 1 + np.flatnonzero(hashes[1:] == hashes[:-1])
        if not len(repeats):
            return hashes, values
        for rows in values.values():
            bits = rows.view(f"u{rows.itemsize}")  # so that NaN equals NaN
            clashes = repeats[bits[repeats] != bits[repeats - 1]]
            if len(clashes):
                self._refuse_as_repeated(hashes[clashes[0]])
        return np.delete(hashes, repeats), {n: np.delete(v, repeats) for n, v in values.items()}

    def _refuse_as_blank(self, attributes: list[str]) -> NoReturn:
        source, wanted = self._source, [self._job.fields[name] for name in attributes]
        hint = "" if wanted[0] in source.fields else did_you_mean(wanted[0], source.fields)
        raise EvenrankError(
            f"No document has {' or '.join(map(repr, wanted))} in {source.name}.{hint} "
            f"Its fields: {', '.join(source.fields[:40]) or 'none'}."
        )

    def _refuse_as_repeated(self, hashed: np.uint64) -> NoReturn:
        found = (
            ids[place]
            for ids, _ in self._source.batches()
            for place in np.flatnonzero(hash_ids(ids, self._job.seed) == hashed).tolist()
        )
        raise listed_twice(next(found, ""), self._source.name)


def _sorted_by(hashes: NDArray[np.uint64], values: NDArray[Any]) -> NDArray[Any]:
    """`values[np.argsort(hashes)]` in less memory: a sixteenth of the hashes at a time."""
    in_order, done = np.empty_like(values), 0
    for lowest in range(0, 2**64, 2**60):
        rows = np.flatnonzero((hashes >= lowest) & (hashes <= lowest + 2**60 - 1))
        in_order[done : done + len(rows)] = values[rows[np.argsort(hashes[rows])]]
        done += len(rows)
    return in_order


class _WithoutPandas:
    """Arrow imports pandas wherever it finds it, which would cost 50 MB for nothing."""

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def decode_job(request: bytes) -> ReadingJob:
    return msgspec.json.decode(request, type=ReadingJob, dec_hook=lambda _, path: Path(path))


def main() -> None:
    """The job comes on standard input. What is wrong, if anything, goes to standard output."""
    logging.disable()
    sys.meta_path.insert(0, _WithoutPandas())
    gc.set_threshold(50_000)  # by default, walking each batch of rows takes a third of the time
    try:
        ArrayWriter(decode_job(sys.stdin.buffer.read())).write(Path(sys.argv[1]))
    except (EvenrankError, OSError) as error:
        sys.stdout.buffer.write(" ".join(str(error).split()).encode(errors="replace"))
        sys.exit(1)


if __name__ == "__main__":
    main()
