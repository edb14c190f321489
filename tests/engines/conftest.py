import pytest

from testbed import miniatures
from tests.engines import models


def _built_once(build):
    @pytest.fixture(scope="session", name=build.__name__)
    def fixture(tmp_path_factory):
        return build(tmp_path_factory.mktemp(build.__name__))

    return fixture


llava = _built_once(miniatures.llava)
qwen2_vl = _built_once(miniatures.qwen2_vl)
granite_vision = _built_once(models.granite_vision)
llama = _built_once(models.llama)
