import shutil
import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def home(monkeypatch):
    """An empty engine home. `tmp_path` is closed to the account that root switches to."""
    folder = Path(tempfile.mkdtemp(prefix="evenrank-test-", dir="/tmp")).resolve()
    folder.chmod(0o755)
    monkeypatch.setenv("EVENRANK_ENGINE_HOME", str(folder))
    monkeypatch.setenv("EVENRANK_ENGINE", "native")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{folder}/docker.sock")
    monkeypatch.delenv("EVENRANK_ENGINE_VERSION", raising=False)
    yield folder
    shutil.rmtree(folder)
