"""Fetch packages from conda-forge into a folder: `python -m ... FOLDER PACKAGE...`.

It is a process of its own, because the installer's threads cannot be interrupted, and its
event loop cannot run inside a notebook's. A failure's reason goes to standard output.
"""

import asyncio
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import rattler
from rattler.install import InstallerReporter
from tqdm import tqdm


class _Progress(InstallerReporter):
    def __init__(self, bar: tqdm) -> None:
        self.bar = bar
        self.received: dict[int, int] = {}

    def on_populate_cache_start(self, operation: int, package_name: str) -> int:
        return operation

    def on_download_start(self, cache_entry: int) -> int:
        return cache_entry

    def on_download_progress(self, download_idx: int, progress: int, total: int | None) -> None:
        self.bar.update(progress - self.received.get(download_idx, 0))
        self.received[download_idx] = progress


async def _download(prefix: Path, wanted: list[str]) -> None:
    scratch = prefix / "downloads"
    client = rattler.Client.default_client()
    packages = await rattler.solve(
        ["conda-forge"],
        wanted,
        gateway=rattler.Gateway(cache_dir=scratch, client=client),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    size = sum(package.size or 0 for package in packages)
    with tqdm(total=size, unit="B", unit_scale=True, leave=False, disable=None) as bar:
        progress = _Progress(bar)  # type: ignore[abstract]  # the other callbacks are optional
        await rattler.install(packages, prefix, cache_dir=scratch, client=client, reporter=progress)
    shutil.rmtree(scratch)
    for home in prefix.glob("libexec/opensearch"):
        (home / "plugins").mkdir(exist_ok=True)  # the engine needs it, and its package lacks it


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        asyncio.run(_download(Path(sys.argv[1]), sys.argv[2:]))
    except Exception as error:  # the installer's errors share no base class
        print(error, flush=True)
        os._exit(1)
    os._exit(0)  # the installer's threads can crash an interpreter that is shutting down
