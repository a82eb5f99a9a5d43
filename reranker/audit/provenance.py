"""What an audit was made from, so that a reader can check it and run it again."""

import hashlib
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import chain
from math import isfinite
from pathlib import Path
from typing import Any


def provenance(
    paths: Iterable[Path], options: Mapping[str, Any], seconds: tuple[float, float]
) -> dict[str, Any]:
    """The time, the version, each input file with its checksum, the period and the options."""
    times = [
        datetime.fromtimestamp(second, UTC).isoformat() for second in filter(isfinite, seconds)
    ]
    return {
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "version": version("evenrank"),
        "inputs": describe_files(paths),
        "period": dict(zip(("start", "end"), times, strict=False)) or None,
        "options": {name: value for name, value in options.items() if value},
    }


def describe_files(paths: Iterable[Path]) -> list[dict[str, Any]]:
    """The name, size and SHA-256 of each file, and of each file in a folder."""
    listed = (sorted(path.rglob("*")) if path.is_dir() else [path] for path in paths)
    described = []
    for file in filter(Path.is_file, dict.fromkeys(chain.from_iterable(listed))):
        with file.open("rb") as stream:
            checksum = hashlib.file_digest(stream, "sha256").hexdigest()
            described.append({"name": str(file), "bytes": stream.tell(), "sha256": checksum})
    return described
