import functools

import pytest

from tests.judge.making import judged


@pytest.fixture
def judge(tmp_path):
    return functools.partial(judged, tmp_path)
