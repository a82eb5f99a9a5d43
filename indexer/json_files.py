"""Stream the objects of a JSON Lines file or a JSON array."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from indexer.files import Reject, open_text

# (line, object, its text if it stood on one line)
JsonRecord = tuple[int, dict[str, Any], str | None]


def read_json(path: Path, reject: Reject) -> Iterator[JsonRecord]:
    with open_text(path) as text:
        for number, line in enumerate(text, 1):
            if not line.strip():
                continue
            try:
                yield number, msgspec.json.decode(line, type=dict), line
            except msgspec.DecodeError as error:
                reject(number, f"not a JSON object ({error}).")
