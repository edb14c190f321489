import pytest

from testbed import miniatures
from testbed.components import interpreter
from testbed.quantised import checkpoints
from testbed.quantised.writers import WRITERS


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    """By format, the model that is quantised."""
    folder = tmp_path_factory.mktemp("sources")
    cut = miniatures.smollm2_cut(folder / "smollm2")
    return dict.fromkeys(WRITERS, cut) | {"mxfp4": miniatures.gpt_oss(folder / "gpt-oss")}


@pytest.fixture(scope="session")
def stored(sources, tmp_path_factory):
    """By format, its checkpoint."""
    folder = tmp_path_factory.mktemp("quantised")
    for source in set(sources.values()):
        names = [name for name in sources if sources[name] == source]
        checkpoints.write(interpreter("quantisers"), source, folder, names)
    return {name: folder / name / "stored" for name in WRITERS}
