"""Find the separator and the header of a CSV or TSV file, and read its rows."""

import csv
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from indexer.basics.fields import name_key
from indexer.basics.files import MAX_RECORD_CHARACTERS, Reject, named_format, open_text, read_lines
from indexer.errors import EvenrankError
from indexer.formats.numbers import decimal_mark

SEPARATORS = ",\t;|"
SAMPLE_LINES = 50


@dataclass(frozen=True, slots=True)
class Dialect:
    """How one file is written."""

    separator: str
    names: list[str]  # "" for a column with no name
    header_end: int  # the line on which the header ends
    spaced: bool  # typed as "a, b, c"
    decimal_mark: str | None  # if the first rows show it


def sniff(path: Path, expected: Collection[str] = ()) -> Dialect:
    """Find the header: the row with most `expected` names, else the first as wide as the table."""
    with open_text(path, newline="") as text:
        sample = list(islice(read_lines(text, path), SAMPLE_LINES))
    keys = {name_key(name) for name in expected}
    usual = "\t" if named_format(path) == "tsv" else ","
    candidates = []
    for separator in SEPARATORS:
        rows = [row for row in _split(sample, separator, spaced=True) if _filled(row[2])]
        widths = Counter(len(cells) for _, _, cells in rows)
        fullest = max((_filled(cells) for _, _, cells in rows), default=0)
        for start, end, cells in rows:
            known = len(keys.intersection(map(name_key, cells)))
            wide = _filled(cells) > max(1, fullest // 2)
            rows_as_wide = widths[len(cells)] if wide else 0
            merit = (known, wide, rows_as_wide, -start, separator == usual)
            candidates.append((merit, separator, end, cells))
    if not candidates:
        raise EvenrankError(f"{path} is empty. It needs a header line and rows under it.")
    _, separator, end, cells = max(candidates)
    names = [cell.strip() for cell in cells]
    repeated = [name for name, count in Counter(names).items() if name and count > 1]
    if repeated:
        raise EvenrankError(
            f"{path}, line {end}: the header has {repeated[0]!r} twice. "
            "The file needs a header line that gives each column its own name."
        )
    mark = decimal_mark(cell for row in _split(sample[end:], separator, True) for cell in row[2])
    return Dialect(separator, names, end, f"{separator} " in sample[end - 1], mark)


def read_rows(path: Path, dialect: Dialect, reject: Reject) -> Iterator[tuple[int, list[str]]]:
    """Yield (line, one cell per name) for the rows under the header, skipping empty lines."""
    width = len(dialect.names)
    with open_text(path, newline="") as text:
        for line, _, cells in _split(read_lines(text, path), dialect.separator, dialect.spaced):
            if line <= dialect.header_end or cells == [""]:
                continue
            if len(cells) != width:
                if _filled(cells[width:]):
                    reject(
                        line,
                        f"{len(cells)} cells under a header of {width}. "
                        f"Put quotes around cells that contain {dialect.separator!r}.",
                    )
                    continue
                cells = (cells + [""] * width)[:width]  # editors leave out trailing blanks
            yield line, cells


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _split(
    text: Iterable[str], separator: str, spaced: bool
) -> Iterator[tuple[int, int, list[str]]]:
    """Yield (first line, last line, cells). A quote that opens no proper cell is plain text."""
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    lines = iter(text)
    put_back: deque[str] = deque()
    taken: list[str] = []

    def feed() -> Iterator[str]:
        """Hand lines to the csv module, and note which ones make up its present row."""
        while True:
            line = put_back.popleft() if put_back else next(lines, "")
            if not line:
                return
            taken.append(line)
            yield line

    end = 0
    while True:
        try:
            for cells in csv.reader(
                feed(), delimiter=separator, strict=True, skipinitialspace=spaced
            ):
                start, end = end + 1, end + len(taken)
                taken.clear()
                yield start, end, cells or [""]
            return
        except csv.Error:
            # Reading on would swallow the following rows into one cell.
            end += 1
            cells = taken[0].rstrip("\r\n").split(separator)
            put_back.extendleft(reversed(taken[1:]))
            taken.clear()
            yield end, end, cells
