"""A target whose torchvision is older than the reference's, and has no Lanczos filter."""

import pytest

from testbed import miniatures
from testbed.components import ROOT, SMOLVLM, interpreter
from testbed.fakes.project import Project
from tests.engines.running import ASSETS, IMAGE, assert_passes, described, ladder

BILINEAR = {"processor_options": {"resample": 2}}
VIDEO = IMAGE | {"asset": {"path": str(ASSETS / "pan.mp4"), "num_frames": 2}}
FALLING_BACK = """
from dataclasses import replace
import numpy as np
from PIL import Image
from testbed.fakes import toy

def scaled(query, fallback=Image.LANCZOS):
    how = query.processor_options.get("resample", fallback)
    small = (np.asarray(Image.fromarray(m.data).resize((20, 13), how)) for m in query.media)
    return replace(query, media=tuple(replace(m, data=d) for m, d in zip(query.media, small)))

def on(info, version):
    return replace(info, resizer="torchvision", versions={"torchvision": version})

class Reference(toy.Reference):
    def __init__(self, setup):
        super().__init__(setup)
        self.facts, self.info = replace(self.facts, lanczos=("image",)), on(self.info, "0.28.0")

    def score(self, job, ids):
        return super().score(replace(job, query=scaled(job.query)), ids)

    def embed(self, query):
        return super().embed(scaled(query))

class Target(toy.Target):
    def __init__(self, setup):
        super().__init__(setup)
        self.info = on(self.info, setup.options["version"])

    def generate(self, queries):
        return super().generate([scaled(query, Image.BICUBIC) for query in queries])
"""


@pytest.mark.real
@pytest.mark.slow
@pytest.mark.parametrize("is_real", [False, True])
def test_it_is_no_false_alarm_in_qefficients_environment(tmp_path, is_real):
    model = SMOLVLM if is_real else miniatures.qwen2_vl(tmp_path / "model")
    cases = {"image": IMAGE} if is_real else {"image": IMAGE | BILINEAR, "video": VIDEO | BILINEAR}
    targets = {"old": {"engine": "transformers", "python": interpreter("qefficient")}}
    outcome = ladder(tmp_path, model, targets, cases=cases)
    assert_passes(outcome, "old")
    assert described(outcome, "old")["versions"]["torchvision"].startswith("0.22")


def test_bicubic_for_lanczos_passes_only_where_the_filter_is_lacking(tmp_path):
    (tmp_path / "old.py").write_text(FALLING_BACK)
    target = {"name": "toy", "engine": "old.py:Target", "dtype": "float32"}
    project = Project(tmp_path, ["apple"], reference="old.py:Reference", targets=[target])
    project.env["PYTHONPATH"] = str(ROOT)
    project.case(
        "embedded", prompt="Hi", asset={"path": project.picture("a"), "send": "embeddings"}
    )
    outcome = project.run(version="0.26.0")
    assert (outcome.code, "has no Lanczos filter" in outcome.output) == (0, True), outcome.output
    assert project.run(version="0.28.0").statuses["apple"] == "fail"
