"""What every kind of file gives: documents one at a time, or batches of Arrow columns."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import msgspec

from indexer.basics.files import Reject
from indexer.errors import EvenrankError
from indexer.formats.numbers import DecimalMark

BATCH_ROWS = 50_000

# Text that a spreadsheet would run. It is saved behind an apostrophe, which reading removes.
FORMULA_SIGNS = "-=+@\uff0d\uff1d\uff0b\uff20"  # also in their full-width forms
FORMULA = rf"'*[ \t\r\n\f]*[{FORMULA_SIGNS}]"
ESCAPED = re.compile(f"^'({FORMULA})")


class FileRecord(msgspec.Struct, gc=False):
    line: int
    document: dict[str, Any]
    text: str | None  # the document as JSON; None for a spreadsheet's row, whose cells are all text
    given_id: Any = None  # an `_id` that came with the document


class ArrowBatch(NamedTuple):
    table: Any  # an Arrow record batch
    lines: Any  # a NumPy array, with the line on which each row starts


class DataFile(ABC):
    """A file that `open_file` has recognised. Each call reads it from its start.

    `reject` is told of each record that cannot be read. Without it, such a record is an error.
    Only `batches` imports Arrow, so that indexing text files does not wait for it.
    """

    decimal_mark: DecimalMark = None
    # Columns that the caller has found to hold fractions. Later batches may give them as numbers.
    floats: Collection[str] = ()
    is_json_lines = False
    unit = "line"  # what `lines` count

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    @abstractmethod
    def names(self) -> list[str]:
        """The columns, as far as the first rows show them."""

    @abstractmethod
    def records(self, reject: Reject | None = None) -> Iterator[FileRecord]:
        """The documents. A spreadsheet's cells are text, and blank ones are left out."""

    @abstractmethod
    def batches(self, reject: Reject | None = None) -> Iterator[ArrowBatch]:
        """The rows, in at least one batch. A spreadsheet's cells are text, and blanks are null."""

    def document_batches(self) -> Iterator[ArrowBatch]:
        """`batches`, in which a search hit gives its `_id` and the fields of its `_source`."""
        return self.batches()

    def refuse(self, line: int, reason: str) -> NoReturn:
        raise EvenrankError(f"{self.path}, {self.unit} {line}: {reason}")
