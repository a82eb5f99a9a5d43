"""What an audit was made from, so that a reader can check it and run it again."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any


def provenance(
    paths: Iterable[Path], options: Mapping[str, Any], period: Sequence[datetime] | None
) -> dict[str, Any]:
    """The time, the version, each input file with its checksum, the period and the options."""
    dates = {"start": period[0].isoformat(), "end": period[1].isoformat()} if period else None
    return {
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "version": version("evenrank"),
        "inputs": describe_files(paths, dates),
        "period": dates,
        # The catalogue is data, with an entry for each group.
        "options": {name: value for name, value in options.items() if name != "catalogue"},
    }


def describe_files(paths: Iterable[Path], period: object = None) -> list[dict[str, Any]]:
    """The name, size and SHA-256 of each file, and of each file in a folder.

    `period` is that of the searches which the files hold between them.
    """
    listed = (sorted(path.rglob("*")) if path.is_dir() else [path] for path in paths)
    described = []
    for file in filter(Path.is_file, dict.fromkeys(chain.from_iterable(listed))):
        with file.open("rb") as stream:
            checksum = hashlib.file_digest(stream, "sha256").hexdigest()
            described.append({"name": str(file), "bytes": stream.tell(), "sha256": checksum})
    return [file | {"period": period} for file in described] if period else described
