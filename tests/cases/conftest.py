import pytest

from tests.cases.folder import CaseFolder


@pytest.fixture
def folder(tmp_path):
    return CaseFolder.create(tmp_path / "cases")
