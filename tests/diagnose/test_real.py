import json

import pytest

from tests.components import SMOLVLM, downloaded
from tests.miniatures import with_fault
from tests.real.running import only, run


@pytest.mark.real
def test_a_checkpoint_with_imagenets_normalisation_is_diagnosed(tmp_path):
    imagenet = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    file = with_fault(downloaded(SMOLVLM), tmp_path / "port") / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | imagenet))
    outcome = run(
        tmp_path / "out",
        *("--target-model", tmp_path / "port", "--diagnosis-seconds=1200"),
        *only("image/coffee", "text/sky"),
    )
    assert outcome.statuses == {"image/coffee": "fail", "text/sky": "pass"}, outcome.output
    failed = outcome.cases["image/coffee"]
    assert (failed["stage"], failed["cause"]) == ("media", "normalisation"), json.dumps(failed)
    assert "ImageNet" in failed["evidence"]
    assert "normalises pixels otherwise" in (outcome.out / "summary.md").read_text()
