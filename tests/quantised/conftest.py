import pytest

from testbed import miniatures
from testbed.quantised import checkpoints

# CI has one or two variants of each tool that is slow, and leaves the others to the weekly run.
WEEKLY = (
    *("auto-round-int4-awq", "auto-round-int2", "auto-round-fp8", "auto-round-mxfp8"),
    *("auto-round-nvfp4", "gguf-q2_k", "gguf-q3_k_m", "gguf-q5_k_m", "gguf-q8_0"),
    *("mlx-2bit", "mlx-5bit", "mlx-8bit", "mlx-mxfp4", "ct-mxfp4"),
)


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    """By format, the model that is quantised."""
    folder = tmp_path_factory.mktemp("sources")
    cut = miniatures.smollm2_cut(folder / "smollm2")
    return dict.fromkeys(checkpoints.NAMES, cut) | {"mxfp4": miniatures.gpt_oss(folder / "gpt-oss")}


@pytest.fixture(scope="session")
def stored(sources, tmp_path_factory):
    """By format, its checkpoint. Those of `WEEKLY` are written by the test that needs them."""
    folder = tmp_path_factory.mktemp("quantised")
    for source in set(sources.values()):
        names = [name for name in sources if sources[name] == source and name not in WEEKLY]
        checkpoints.write(source, folder, names)
    return {name: folder / name / "stored" for name in checkpoints.NAMES}
