"""conda-forge's Valkey. It keeps nothing on disk, so a restart empties it."""

import socket
from contextlib import suppress

from reranker.launcher import native, places
from reranker.launcher.node import HOST
from tests.engines.servers.process import Server


class TemporaryValkey(Server):
    scheme = "redis"

    def prepare(self):
        prefix = places.cache_folder() / "valkey"
        native.install(prefix, ["valkey-server"], "Valkey")
        program = prefix / "bin/valkey-server"
        return [program, "--bind", HOST, "--port", str(self.port), "--save", ""]

    def is_ready(self):
        with suppress(OSError), socket.create_connection((HOST, self.port), timeout=1):
            return True
        return False
