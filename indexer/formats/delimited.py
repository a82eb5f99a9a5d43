"""Read CSV and TSV files as people save them. Arrow takes over where the lines are regular."""

import csv
import re
from codecs import BOM_UTF8
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path

from indexer.basics import files
from indexer.basics.fields import id_column, is_row_number, name_key
from indexer.basics.files import MAX_RECORD_CHARACTERS, Reject, named_format
from indexer.errors import EvenrankError
from indexer.formats import source
from indexer.formats.json_files import as_record
from indexer.formats.numbers import NO_NUMBER, decimal_mark
from indexer.formats.source import ESCAPED, ArrowBatch, DataFile, FileRecord

SEPARATORS = ",\t;|"
SAMPLE_LINES = 50
BLOCK_BYTES = 2**23
WIDE = 16  # columns. With fewer, a block is shorter, so that it holds no more rows

_NO_DOCUMENT = re.compile(
    r"\s*(```|~~~|\(?\d+ (rows?|records?)\)?\s*$"
    r"|((grand|sub)[ -]?)?(totals?|sum|average|mean|count|gesamt|summe)\s*([:(].*)?$)",
    re.IGNORECASE,
)
_FIGURE = re.compile(r"[-+(]?[$€£¥]?[\d\s.,']+[$€£¥%)]?")


class DelimitedFile(DataFile):
    def __init__(self, path: Path, expected: Collection[str] = ()) -> None:
        super().__init__(path)
        self._expected = expected
        with files.open_text(path, newline="") as text:
            sample = list(islice(files.read_lines(text, path), SAMPLE_LINES))
        self._separator, self._header_end, cells = _header(sample, path, expected)
        self._is_spaced = f"{self._separator} " in sample[self._header_end - 1]  # as in "a, b, c"
        self._header_bytes = len("".join(sample[: self._header_end]).encode())
        self._header = [_unescaped(cell).strip() for cell in cells]
        self._named = {name: at for at, name in enumerate(self._header) if not is_row_number(name)}
        for name, at in self._named.items():
            if self._header.index(name) != at:
                self.refuse(
                    self._header_end,
                    f"the header has {name!r} twice. "
                    "The file needs a header line that gives each column its own name.",
                )
        rows = _split(sample[self._header_end :], self._separator, spaced=True)
        # Semicolons are the separator of locales that write a thousand as 1.000.
        self.decimal_mark = decimal_mark(cell for _, _, cells in rows for cell in cells) or (
            "either" if self._separator == ";" else None
        )

    @property
    def names(self) -> list[str]:
        return list(self._named)

    def records(self, reject: Reject | None = None) -> Iterator[FileRecord]:
        """The fields take the spelling of the `expected` names."""
        reject = reject or self.refuse
        asked = {name_key(name): name for name in self._expected if name not in self._named}
        fields = [
            (name if name in self._expected else asked.pop(name_key(name), name), at)
            for name, at in self._named.items()
        ]
        for line, cells in self._rows(self._header_end, reject):
            document = {name: cells[at] for name, at in fields if cells[at].strip()}
            first = next(iter(document.values()), "").strip()
            if what := _NO_DOCUMENT.match(first) and _other_kind_of_row(first, cells):
                reject(line, f"{first[:40]!r} starts {what}, not a document. Remove the row.")
            elif document:
                yield as_record(line, document, None)

    def batches(self, reject: Reject | None = None) -> Iterator[ArrowBatch]:
        from indexer.formats.regular import from_rows, parse_regular, without_rows

        header, done = self._header, self._header_end
        size = BLOCK_BYTES * min(len(header), WIDE) // WIDE
        with files.open_bytes(self.path) as stream:
            stream.read(self._header_bytes + len(BOM_UTF8) * stream.peek().startswith(BOM_UTF8))
            while block := stream.read(size) + stream.readline(MAX_RECORD_CHARACTERS):
                is_cut = not block.endswith(b"\n") and stream.peek()
                if is_cut or self._is_spaced:
                    break
                floats = self.floats if self.decimal_mark == "." else ()
                batch = parse_regular(block, self._separator, header, done, floats)
                if batch is None:
                    break
                done += len(batch.lines)
                table, lines = without_rows(without_rows(batch, header), [""] * len(header))
                yield ArrowBatch(table.select(list(self._named.values())), lines)
        rows = self._rows(done, reject or self.refuse) if block else iter(())
        if done == self._header_end:  # a table with no rows still has its columns
            yield from_rows(list(islice(rows, source.BATCH_ROWS)), self._named)
        while some := list(islice(rows, source.BATCH_ROWS)):
            yield from_rows(some, self._named)

    def _rows(self, after: int, reject: Reject) -> Iterator[tuple[int, list[str]]]:
        """Each row below a line, with a cell for each of the header's. Empty rows are skipped."""
        width = len(self._header)
        with files.open_text(self.path, newline="") as text:
            lines = islice(files.read_lines(text, self.path), after, None)
            for start, _, cells in _split(lines, self._separator, self._is_spaced):
                if len(cells) != width:
                    if _filled(cells[width:]):
                        reject(
                            after + start,
                            f"{len(cells)} cells under a header of {width}. "
                            f"Put quotes around cells that contain {self._separator!r}.",
                        )
                        continue
                    cells = (cells + [""] * width)[:width]  # editors leave out trailing blanks
                content = "".join(cells)
                if "'" in content:
                    cells = list(map(_unescaped, cells))
                if content and cells != self._header:  # files joined end to end repeat their header
                    yield after + start, cells


def _header(sample: list[str], path: Path, expected: Collection[str]) -> tuple[str, int, list[str]]:
    """The separator, and the header's last line and cells.

    The header is the row with most `expected` names, or else the first one as wide as the table.
    """
    keys = {name_key(name) for name in expected}
    usual = "\t" if named_format(path) == "tsv" else ","
    candidates = []
    for separator in SEPARATORS:
        rows = [row for row in _split(sample, separator, spaced=True) if _filled(row[2])]
        widths = Counter(len(cells) for _, _, cells in rows)
        fullest = max((_filled(cells) for _, _, cells in rows), default=0)
        first_full = next((start for start, _, cells in rows if _filled(cells) == fullest), 0)
        for start, end, cells in rows:
            known = len(keys.intersection(map(name_key, cells)))
            names_ids = start <= first_full and bool(id_column(cells))  # lower down, ID is Idaho
            wide = _filled(cells) > max(1, fullest // 2)
            rows_as_wide = widths[len(cells)] if wide else 0
            merit = (known, names_ids, wide, rows_as_wide, -start, separator == usual)
            candidates.append((merit, separator, end, cells))
    if not candidates:
        raise EvenrankError(f"{path} is empty. It needs a header line and rows under it.")
    return max(candidates)[1:]


def _unescaped(cell: str) -> str:
    return ESCAPED.sub(r"\1", cell)


def _other_kind_of_row(first: str, cells: list[str]) -> str | None:
    """What a row is that starts like `_NO_DOCUMENT`. A firm called Total is still a document."""
    others = [cell.strip().lower() for cell in cells if cell.strip() != first]
    if first.startswith(("```", "~~~")):
        return None if any(others) else "a Markdown fence"
    figures = [cell for cell in others if cell not in (*NO_NUMBER, "all")]
    if len(figures) < len(others) and all(map(_FIGURE.fullmatch, figures)):
        return "a summary of other rows"
    return None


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
