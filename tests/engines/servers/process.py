"""A server on loopback that can be crashed or frozen, and is gone however its owner ends."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from reranker.launcher import places
from reranker.launcher.node import HOST

START_SECONDS = 300
# When its input closes, the shell kills the server, and then the rest of its own process group.
GUARDED = '"$@" & read -r _; kill -9 $!; wait; kill -9 0'


def free_port():
    """One below those that the system hands out, so that it stays free during a slow start."""
    while True:
        port = 20_000 + secrets.randbelow(9_000)
        with suppress(OSError), socket.create_server((HOST, port)):
            return port


class Server:
    """A context manager. Each kind supplies `prepare` and `is_ready`."""

    scheme = "http"
    admin = None  # the name and password that callers need, if they need any

    def __init__(self):
        self.port = free_port()
        self.url = f"{self.scheme}://{HOST}:{self.port}"
        self.environment = {"PATH": os.defpath, "LC_ALL": "C.UTF-8"}
        self._shell = None

    def prepare(self):
        """Install the server, fill `self.folder`, and return its command."""
        raise NotImplementedError

    def is_ready(self):
        raise NotImplementedError

    def __enter__(self):
        with ExitStack() as stack:
            stack.callback(self.__exit__)
            self.set_up()
            self.restart()
            stack.pop_all()
        return self

    def __exit__(self, *error):
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def set_up(self):
        cache = places.claim(places.cache_folder())
        self.folder = Path(tempfile.mkdtemp(prefix="evenrank-test-", dir=cache))
        self._command = self.prepare()
        if account := places.engine_account():
            for path in (self.folder, *self.folder.rglob("*")):
                os.chown(path, account.pw_uid, account.pw_gid, follow_symlinks=False)

    def start(self):
        account = places.engine_account()
        with (self.folder / "output.log").open("wb") as output:
            self._shell = subprocess.Popen(
                ["sh", "-c", GUARDED, "sh", *self._command],
                cwd=self.folder,
                env=self.environment,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
                user=account and account.pw_uid,
                group=account and account.pw_gid,
                extra_groups=account and [],
            )

    def wait(self):
        started = time.monotonic()
        while not self.is_ready():
            waited = time.monotonic() - started
            if waited > START_SECONDS or (waited > 5 and not self._processes()):
                log = (self.folder / "output.log").read_text(errors="replace")
                raise RuntimeError(f"{type(self).__name__} did not start:\n{log[-6000:]}")
            time.sleep(min(0.01 + waited / 20, 0.5))

    def restart(self):
        """Start again on the same port and folder, and return once it is ready."""
        self.kill()
        self.start()
        self.wait()

    def kill(self):
        """End it with SIGKILL, as a crash would."""
        if self._shell:
            self._shell.communicate()
            self._shell = None

    def freeze(self):
        """Suspend it: it still accepts connections, and never answers."""
        for process in self._processes():
            process.send_signal(signal.SIGSTOP)

    def thaw(self):
        for process in self._processes():
            process.send_signal(signal.SIGCONT)

    def _processes(self):
        with suppress(psutil.NoSuchProcess):
            children = psutil.Process(self._shell.pid).children()
            return [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
        return []
