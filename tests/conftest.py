import os

import pytest


def pytest_addoption(parser):
    text = "Fail unless the contract test has run for each built-in engine."
    parser.addoption("--contracts", action="store_true", help=text)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.get_closest_marker("last") is not None)


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """No test computes a reference that another has, and none touches the user's own cache."""
    folder = os.environ.get("MMC_TEST_CACHE_DIR") or tmp_path_factory.mktemp("reference-cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MM_CONFORMANCE_CACHE_DIR", str(folder))
        yield
