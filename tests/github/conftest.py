import os
import threading

import pytest

from mm_conformance.github import comment
from tests.github import description
from tests.github.stand_in import GitHub


@pytest.fixture(autouse=True)
def outside_actions(monkeypatch):
    """These tests may themselves run in a job, whose token and files they must not touch."""
    for name in list(os.environ):
        if name.startswith(("GITHUB_", "INPUT_")):
            monkeypatch.delenv(name)


@pytest.fixture
def github(monkeypatch):
    description.find_operation("GET", "/user")
    monkeypatch.setattr(comment, "_SETTLE_SECONDS", (0, 0))
    with GitHub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
    assert server.violations == []
