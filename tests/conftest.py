import os

import pytest

# The real tests in each of these folders share engines or checkpoints, and so one process.
_TOGETHER = ("container", "engines", "families", "quantised")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="Run all that CI runs, real engines too.")
    text = "Fail unless the contract test has run for each built-in engine."
    parser.addoption("--contracts", action="store_true", help=text)


def pytest_configure(config):
    """Choose the quick tests, unless `--all` or `-m` asks for others."""
    if not any(str(word).startswith("-m") for word in config.invocation_params.args):
        config.option.markexpr = (
            "not slow" if config.option.all else "not (slow or real or lengthy)"
        )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tell pytest-xdist which tests share fixtures: those of a file, or of such a folder."""
    # The long ones first, so that short ones are left to even out the processes' work.
    items.sort(key=_place)
    for item in items:
        folder = item.path.parent.name
        is_real = _is_real(item) or item.get_closest_marker("last")
        group = folder if is_real and folder in _TOGETHER else f"{folder}.{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))


def _place(item):
    marks = {mark.name for mark in item.iter_markers()}
    return "last" in marks, "real" not in marks, "lengthy" not in marks


def _is_real(item):
    return item.get_closest_marker("real") is not None


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """No test computes a reference that another has, and none touches the user's own cache."""
    base = tmp_path_factory.getbasetemp()
    # Each of pytest-xdist's processes has a folder within that of the whole session.
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "reference-cache"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MM_CONFORMANCE_CACHE_DIR", str(folder))
        yield
