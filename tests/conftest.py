import os

import pytest


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    return os.environ.get("MMC_TEST_CACHE_DIR") or str(tmp_path_factory.mktemp("reference-cache"))


@pytest.fixture(autouse=True)
def one_cache_for_real_models(request, monkeypatch):
    """No test computes a reference that another has, and none touches the user's own cache."""
    if request.node.get_closest_marker("real"):
        monkeypatch.setenv("MM_CONFORMANCE_CACHE_DIR", request.getfixturevalue("shared_cache"))
