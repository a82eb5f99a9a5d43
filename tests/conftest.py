import os
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from indexer.connection import connect
from indexer.loading import mapping
from reranker.cli import main
from tests.engines.modules import Engine

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def public_data():
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("EVENRANK_DATA", default))
    if not folder.is_dir():
        pytest.skip("the public data sets are absent; set EVENRANK_DATA to their folder")
    return folder.resolve()


@pytest.fixture(scope="session")
def engine_url():
    if url := os.environ.get("EVENRANK_TEST_URL"):
        yield url
        return
    from reranker.launcher import temporary_engine

    with temporary_engine(quick=True) as url:
        yield url


@pytest.fixture(scope="session")
def client(engine_url):
    return connect(engine_url)


@pytest.fixture(scope="session")
def engine(client):
    engine = Engine.of(client)
    with pytest.MonkeyPatch.context() as patch:
        if "analysis-common" not in engine.parts:
            # Only Elastic's minimal server lacks it. There the indexer gets plainer analysis.
            patch.setattr(mapping, "DEFAULT_ANALYZER", "standard")
        yield engine


@pytest.fixture(autouse=True)
def skip_what_the_engine_lacks(request):
    if "engine" in request.fixturenames:
        request.getfixturevalue("engine").skip_if_it_cannot_run(request.node.nodeid)


@pytest.fixture(scope="session")
def opensearch_only(engine):
    if not engine.is_opensearch:
        pytest.skip("only OpenSearch has this")


@pytest.fixture(scope="session")
def new_index_name(client, engine):
    """Make names that no other run uses; whatever starts with them is deleted afterwards."""
    prefix = f"evenrank-test-{uuid.uuid4().hex[:8]}"
    yield lambda: f"{prefix}-{uuid.uuid4().hex[:6]}"
    for index in client.indices.get(index=f"{prefix}*"):
        client.indices.delete(index=index)


@pytest.fixture
def evenrank(capsys, caplog, tmp_path, monkeypatch):
    """Run the command in this process, inside `tmp_path`."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        caplog.clear()
        code = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err + "\n".join(caplog.messages))

    return run
