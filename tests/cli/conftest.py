import pytest
from click.testing import CliRunner

from mm_conformance.cli.main import main


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs the command within this process, in an empty folder, with no Docker to find."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-docker")
    monkeypatch.setenv("MM_CONFORMANCE_CACHE_DIR", str(tmp_path / "cache"))
    return lambda *words, **more: CliRunner().invoke(
        main, list(map(str, words)), prog_name="mm-conformance", **more
    )
