"""Open the files that users bring: UTF-8, gzipped or not."""

import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NoReturn

from indexer.errors import EvenrankError

# Told the line and the reason when one record cannot be read.
Reject = Callable[[int, str], None]

MAX_RECORD_CHARACTERS = 2**24
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".bulk")
PARQUET_SUFFIXES = (".parquet", ".pq")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def suffix(path: Path) -> str:
    """The extension that names the format: ".csv" for JOBS.CSV.gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def check_readable(path: Path) -> None:
    if not path.exists():
        raise EvenrankError(f"{path} does not exist. Check the path.")
    if not path.is_file():
        raise EvenrankError(f"{path} is not a regular file. Give the name of a saved file.")
    if suffix(path) in _WORKBOOK_SUFFIXES:
        raise EvenrankError(f'{path} is a workbook. Save the sheet as "CSV UTF-8" and give that.')


@contextmanager
def open_bytes(path: Path) -> Iterator["io.BufferedReader[Any]"]:
    """Open for reading. Bad gzip or UTF-8 met inside the block becomes a message."""
    check_readable(path)
    try:
        with io.BufferedReader(gzip.open(path)) if is_gzipped(path) else path.open("rb") as stream:
            yield stream
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise EvenrankError(f"{path} is not a whole gzip file ({error}). Copy it again.") from error
    except UnicodeDecodeError as error:
        raise EvenrankError(
            f"{path} is not UTF-8 text (byte 0x{error.object[error.start]:02x}). "
            'Save it with the encoding UTF-8; spreadsheets call that "CSV UTF-8".'
        ) from error


@contextmanager
def open_text(path: Path, newline: str | None = None) -> Iterator[IO[str]]:
    with open_bytes(path) as stream, io.TextIOWrapper(stream, "utf-8-sig", newline=newline) as text:
        if b"\0" in stream.peek(4)[:4]:
            raise EvenrankError(f"{path} is not UTF-8 text. Save it with the encoding UTF-8.")
        yield text


def read_lines(text: IO[str], path: Path) -> Iterator[str]:
    """The stream's lines, without ever holding one of unbounded length."""
    while line := text.readline(MAX_RECORD_CHARACTERS):
        if len(line) == MAX_RECORD_CHARACTERS:
            raise EvenrankError(
                f"{path} has a line of over {MAX_RECORD_CHARACTERS:,} characters. "
                "Put each record on a line of its own."
            )
        yield line


def holds_json(path: Path) -> bool:
    if suffix(path) in JSON_SUFFIXES:
        return True
    with open_text(path) as text:
        return bool(re.match(r'[\s\[]*\{\s*"', text.read(1000)))


def refuse(path: Path) -> Reject:
    """The `Reject` of a caller that cannot go on without a record."""

    def stop(line: int, reason: str) -> NoReturn:
        raise EvenrankError(f"{path}, line {line}: {reason}")

    return stop
