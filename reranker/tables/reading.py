"""Tell a table's format, and read it whole or in batches."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from urllib.parse import unquote

import pandas as pd

from indexer.basics import files
from indexer.basics.fields import name_key
from indexer.errors import EvenrankError
from indexer.formats.delimited import sniff
from indexer.formats.json_files import read_json
from indexer.formats.parquet import parquet_batches
from reranker.tables import cells, headerless, spreadsheet
from reranker.tables.names import Naming, may_be_feature
from reranker.tables.spreadsheet import BATCH_ROWS
from reranker.tables.standard import Standardizer


def read_table(
    path: str | Path,
    *,
    columns: Mapping[str, str] | None = None,
    require: Sequence[str] = ("qid", "docno"),
    groups: Sequence[str] = (),
    features: Sequence[str] = (),
) -> pd.DataFrame:
    """Read any supported file, or a folder of Parquet parts, into the standard columns.

    `columns` maps a standard name to the file's. `require` lists the columns that must exist.
    `groups` names the file's group columns, if not `group`. `features` names columns that must be
    numbers and play no other part, such as a model's: `rating` is then not taken for the label.
    """
    batches = list(
        read_batches(path, columns=columns, require=require, groups=groups, features=features)
    )
    if len(batches) == 1:
        return batches[0]
    # A column can be numbers in one batch and text or blanks in another, so all rows decide.
    kinds = {
        (name, kind.kind.replace("i", "f")) for b in batches for name, kind in b.dtypes.items()
    }
    mixed = [str(name) for name, count in Counter(name for name, _ in kinds).items() if count > 1]
    for batch in batches:
        for name in batch.columns.intersection(mixed):
            if batch[name].dtype.kind != "O":
                batch[name] = cells.as_text(batch[name])
    frame = pd.concat(batches, ignore_index=True)
    for name in frame.columns:
        if may_be_feature(name) and (name in mixed or frame[name].dtype == object):
            frame[name] = cells.inferred(frame[name].infer_objects())
    return frame


def read_batches(
    path: str | Path,
    *,
    columns: Mapping[str, str] | None = None,
    require: Sequence[str] = ("qid", "docno"),
    groups: Sequence[str] = (),
    features: Sequence[str] = (),
) -> Iterator[pd.DataFrame]:
    """`read_table` in pieces, at least one. TREC and SVMlight files come as a single piece."""
    return standard_batches(Path(path), Naming(columns or {}, require, groups, features))


def has_column(path: str | Path, name: str) -> bool:
    """Whether the file's first rows have this column, whatever its letter case and spacing."""
    first = next(iter(_open(Path(path), Naming(require=[name])).frames), pd.DataFrame())
    return name_key(name) in map(name_key, first.columns)


def standard_batches(path: Path, naming: Naming) -> Iterator[pd.DataFrame]:
    raw = _open(path, naming)
    standardizer = Standardizer(naming, str(path), raw.where, raw.decimal_mark)
    done = 0
    for frame in raw.frames:
        batch = standardizer.convert(frame, drop_empty=True)
        yield batch.set_axis(pd.RangeIndex(done, done + len(batch)))
        done += len(batch)


@dataclass(frozen=True)
class _Raw:
    frames: Iterable[pd.DataFrame]
    where: Callable[[int], str] = "line {}".format  # names a row by its index
    decimal_mark: str | None = None


def _open(path: Path, naming: Naming) -> _Raw:
    stored_as = "parquet" if path.is_dir() else files.stored_as(path)
    if stored_as == "parquet":
        return _Raw(_parquet_frames(path), "row {}".format)
    if stored_as == "json":
        return _Raw(_json_frames(path))
    with files.open_text(path) as text:
        rows = map(str.strip, files.read_lines(text, path))
        sample = list(islice((row for row in rows if row and row[0] != "#"), 20))

    def mostly(pattern: str) -> bool:
        return sum(bool(re.fullmatch(pattern, row[:1000])) for row in sample) > len(sample) / 2

    if mostly(headerless.SVMLIGHT_START):
        return _Raw([headerless.read_svmlight(path, naming.features)])
    # A table with a header can have rows of the same shape as TREC's.
    if sample and re.search(r"\s[-+.]?\d", sample[0]):
        if mostly(headerless.QRELS_LINE):
            return _Raw([headerless.read_qrels(path)])
        if mostly(headerless.RUN_LINE):
            return _Raw([headerless.read_run(path)])
    dialect = sniff(path, naming.expected())
    return _Raw(
        spreadsheet.spreadsheet_batches(path, dialect),
        lambda row: f"line {spreadsheet.line_of(path, dialect, row)}",
        dialect.decimal_mark,
    )


def _json_frames(path: Path) -> Iterator[pd.DataFrame]:
    records = read_json(path, files.refuse(path))
    names: dict[str, None] = {}
    while batch := list(islice(records, BATCH_ROWS)):
        lines, rows, _ = zip(*batch, strict=True)
        names |= dict.fromkeys(chain.from_iterable(rows))
        columns = {name: cells.from_values([row.get(name) for row in rows]) for name in names}
        yield pd.DataFrame(columns, copy=False).set_axis(list(lines))
    if not names:
        raise EvenrankError(f"{path} is empty. It needs one JSON object per row.")


def _parquet_frames(path: Path) -> Iterator[pd.DataFrame]:
    done = 0
    for part in _parquet_parts(path) if path.is_dir() else [path]:
        # A partitioned folder keeps a column in its names, as in day=2025-01-31/part.0.parquet.
        folders = (name.partition("=") for name in part.relative_to(path).parent.parts)
        partition = {name: unquote(value) for name, is_pair, value in folders if is_pair}
        for batch in parquet_batches(part, BATCH_ROWS):
            frame = cells.frame_from_arrow(batch)
            for name, value in partition.items():
                frame[name] = None if value == "__HIVE_DEFAULT_PARTITION__" else value
            frame.index += done + 1
            done += len(frame)
            yield frame


def _parquet_parts(folder: Path) -> list[Path]:
    parts = [
        part
        for part in folder.rglob("*")
        if files.named_format(part) == "parquet"
        and part.is_file()
        and not any(name[0] in "._" for name in part.relative_to(folder).parts)
    ]
    if not parts:
        raise EvenrankError(f"{folder} is a folder with no .parquet files. Give a file's name.")
    # part.10 follows part.9.
    return sorted(parts, key=lambda part: re.sub(r"\d+", lambda n: n[0].zfill(20), str(part)))
