"""Open the files that users bring: UTF-8, gzipped or not."""

import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal

from indexer.errors import EvenrankError

# Told the line and the reason when one record cannot be read.
Reject = Callable[[int, str], None]

MAX_RECORD_CHARACTERS = 2**24

Format = Literal["csv", "tsv", "json", "jsonl", "parquet", "run", "workbook"]
FORMATS: dict[str, Format] = {
    ".csv": "csv",
    ".json": "json",
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".jsonl", ".ndjson", ".bulk"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".run", ".trec"), "run"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods", ".numbers"), "workbook"),
}


def is_gzipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def suffix(path: Path) -> str:
    """The extension that names the format: ".csv" for JOBS.CSV.gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def named_format(path: Path) -> Format | None:
    """The format that a file's extension names, if it names one."""
    return FORMATS.get(suffix(path))


def check_readable(path: Path) -> None:
    if not path.exists():
        raise EvenrankError(f"{path} does not exist. Check the path.")
    if not path.is_file():
        raise EvenrankError(f"{path} is not a regular file. Give the name of a saved file.")
    if named_format(path) == "workbook":
        raise EvenrankError(f'{path} is a workbook. Save the sheet as "CSV UTF-8" and give that.')


def files_in(folder: Path) -> list[Path]:
    """The files at any depth, less hidden ones and those such as Spark's `_temporary`."""
    return [
        file
        for file in sorted(folder.rglob("*"))
        if file.is_file() and not any(name[0] in "._" for name in file.relative_to(folder).parts)
    ]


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
def open_text(path: Path, newline: str | None = None) -> Iterator["io.TextIOWrapper[Any]"]:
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
        yield line.removeprefix("\ufeff")  # each of several joined files brings its mark
