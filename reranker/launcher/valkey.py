"""A real Valkey server from conda-forge, on loopback, gone when its owner is done."""

import signal
import socket
import subprocess
import time
from contextlib import suppress
from typing import Self

import psutil

from indexer.errors import EvenrankError
from reranker.launcher import native, places
from reranker.launcher.node import HOST, free_ports

START_SECONDS = 20
# The shell kills the server when its input closes, as it does however the owner ends.
_GUARDED = '"$@" & read -r _; kill -9 $!; wait'


class TemporaryValkey:
    """A context manager for a server that keeps nothing on disk, and can be crashed or frozen."""

    def __init__(self) -> None:
        [self._port] = free_ports(1)
        self.url = f"redis://{HOST}:{self._port}"
        self._prefix = places.cache_folder() / "valkey"
        self._shell: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        native.install(self._prefix, ["valkey-server"], "Valkey")
        self.restart()
        return self

    def __exit__(self, *error: object) -> None:
        self.kill()

    def kill(self) -> None:
        """End the server with SIGKILL. Its data is lost."""
        if self._shell:
            self._shell.communicate()
            self._shell = None

    def restart(self) -> None:
        """Start again on the same port, empty, and return once it listens."""
        self.kill()
        program = str(self._prefix / "bin/valkey-server")
        server = [program, "--bind", HOST, "--port", str(self._port), "--save", ""]
        self._shell = subprocess.Popen(
            ["sh", "-c", _GUARDED, "sh", *server],
            cwd=self._prefix,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        deadline = time.monotonic() + START_SECONDS
        while time.monotonic() < deadline:
            with suppress(OSError), socket.create_connection((HOST, self._port), timeout=1):
                return
            time.sleep(0.01)
        self.kill()
        raise EvenrankError(f"Valkey did not start. To see why, run {program}.")

    def freeze(self) -> None:
        """Suspend the server: it still accepts connections, and never answers."""
        self._send_signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self._send_signal(signal.SIGCONT)

    def _send_signal(self, number: int) -> None:
        for server in psutil.Process(self._shell.pid).children() if self._shell else ():
            server.send_signal(number)
