"""Write a file so that readers see the old version or the new one, never a part."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from indexer.errors import EvenrankError


@contextmanager
def atomic_path(path: str | Path) -> Iterator[Path]:
    """Yield a scratch path, with the same extension, that replaces `path` on success."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise EvenrankError(f"Cannot write {path}: create the folder {target.parent} first.")
    if target.exists() and not target.is_file():
        raise EvenrankError(f"Cannot write {path}: it is not a regular file. Give a file name.")
    scratch = target.with_name(f".{secrets.token_hex(4)}.{target.name}")
    try:
        # A file that its owner made private stays private.
        scratch.touch(mode=target.stat().st_mode if target.exists() else 0o666)
        yield scratch
        with scratch.open("rb") as written:
            os.fsync(written.fileno())
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: str | Path, text: str) -> None:
    with atomic_path(path) as scratch:
        scratch.write_text(text, encoding="utf-8")
