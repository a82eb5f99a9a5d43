"""The one way in for documents, tables, groups and logs."""

import re
from collections.abc import Collection
from pathlib import Path

from indexer.basics.files import named_format, open_text
from indexer.formats.delimited import DelimitedFile
from indexer.formats.json_files import JsonFile
from indexer.formats.source import DataFile


def open_file(path: str | Path, expected: Collection[str] = ()) -> DataFile:
    """Recognise a file by its extension, or else by how it starts. A folder holds Parquet parts.

    `expected` names help to find a spreadsheet's header.
    """
    path = Path(path)
    if path.is_dir() or named_format(path) == "parquet":
        from indexer.formats.parquet import ParquetFiles  # which imports Arrow

        return ParquetFiles(path)
    if named_format(path) in ("json", "jsonl"):
        return JsonFile(path)
    with open_text(path) as text:
        is_json = re.match(r'[\s\[]*\{\s*"', text.read(1000))
    return JsonFile(path) if is_json else DelimitedFile(path, expected)
