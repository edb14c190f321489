import json

import pytest

from testbed.components import SMOLVLM, downloaded
from testbed.miniatures import with_fault
from tests.engines.running import IMAGE, TEXT, ladder


@pytest.mark.real
@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_a_checkpoint_with_imagenets_normalisation_is_diagnosed(tmp_path, dtype):
    imagenet = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    file = with_fault(downloaded(SMOLVLM), tmp_path / "port") / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | imagenet))
    # One tile, since each hypothesis runs the tower again.
    image = IMAGE | {"max_tokens": 24, "processor_options": {"do_image_splitting": False}}
    port = {"port": {"model": tmp_path / "port", "dtype": dtype}}
    cases = {"image": image, "text": TEXT}
    outcome = ladder(tmp_path, SMOLVLM, port, "--diagnosis-seconds=1200", cases=cases)
    assert outcome.statuses == {"image": "fail", "text": "pass"}, outcome.output
    failed = outcome.cases["image"]
    assert (failed["stage"], failed["cause"]) == ("media", "normalisation"), json.dumps(failed)
    assert "ImageNet" in failed["evidence"]
    assert "normalises pixels otherwise" in (outcome.out / "summary.md").read_text()
