import pytest

from tests.engines.servers.valkey import TemporaryValkey


@pytest.fixture(scope="session")
def valkey():
    with TemporaryValkey() as server:
        yield server


@pytest.fixture(params=["sqlite", "valkey"])
def place(request, tmp_path):
    """The [ledger] settings of an empty store."""
    if request.param == "sqlite":
        return {"path": str(tmp_path / "ledger")}
    server = request.getfixturevalue("valkey")
    server.restart()
    return {"url": server.url}
