import contextlib

import psutil
import pytest

from testbed.fakes.project import Project


@pytest.fixture
def project(tmp_path):
    """Every test here also shows that the command leaves no process."""
    project = Project(tmp_path)
    yield project
    survivors = project.processes()
    for process in survivors:
        with contextlib.suppress(psutil.Error):
            process.kill()
    assert survivors == []
