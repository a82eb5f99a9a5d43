import socket
from urllib.parse import urlsplit

import pytest

from reranker.launcher.valkey import TemporaryValkey


def ask(url, command):
    with socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=0.5) as connection:
        connection.sendall(f"{command}\r\n".encode())
        return connection.recv(100).decode().strip()


def test_a_valkey_can_be_frozen_and_crashed_and_is_gone_afterwards():
    with TemporaryValkey() as valkey:
        assert ask(valkey.url, "INCR visits") == ":1"
        valkey.freeze()
        with pytest.raises(TimeoutError):
            ask(valkey.url, "PING")
        valkey.thaw()
        assert ask(valkey.url, "INCR visits") == ":2"
        valkey.restart()
        assert ask(valkey.url, "INCR visits") == ":1"
    with pytest.raises(ConnectionRefusedError):
        ask(valkey.url, "PING")
