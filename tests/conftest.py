import os

import pytest


def pytest_addoption(parser):
    text = "Fail unless the contract test has run for each built-in engine."
    parser.addoption("--contracts", action="store_true", help=text)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.get_closest_marker("last") is not None)


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    return os.environ.get("MMC_TEST_CACHE_DIR") or str(tmp_path_factory.mktemp("reference-cache"))


@pytest.fixture(autouse=True)
def one_cache_for_real_models(request, monkeypatch):
    """No test computes a reference that another has, and none touches the user's own cache."""
    if request.node.get_closest_marker("real"):
        monkeypatch.setenv("MM_CONFORMANCE_CACHE_DIR", request.getfixturevalue("shared_cache"))
