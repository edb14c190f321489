import json

import pytest
from transformers import AutoProcessor

from testbed.components import SMOLVLM, downloaded
from testbed.miniatures import with_fault, with_fewer_layers
from tests.engines.running import IMAGE, TEXT, ladder


@pytest.mark.real
@pytest.mark.parametrize(
    ("dtype", "layers"), [("float32", 2), pytest.param("bfloat16", None, marks=pytest.mark.slow)]
)
def test_a_checkpoint_with_imagenets_normalisation_is_diagnosed(tmp_path, dtype, layers):
    model = (
        with_fewer_layers(SMOLVLM, tmp_path / "cut", layers, layers)
        if layers
        else downloaded(SMOLVLM)
    )
    imagenet = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    port = with_fault(model, tmp_path / "port")
    processor = AutoProcessor.from_pretrained(port, **imagenet)
    processor.save_pretrained(port)
    # One tile, since each hypothesis runs the tower again.
    image = IMAGE | {"max_tokens": 24, "processor_options": {"do_image_splitting": False}}
    targets = {"port": {"model": port, "dtype": dtype}}
    cases = {"image": image, "text": TEXT}
    outcome = ladder(tmp_path, model, targets, "--diagnosis-seconds=1200", cases=cases)
    assert outcome.statuses == {"image": "fail", "text": "pass"}, outcome.output
    failed = outcome.cases["image"]
    assert (failed["stage"], failed["cause"]) == ("media", "normalisation"), json.dumps(failed)
    assert "ImageNet" in failed["evidence"]
    assert "normalises pixels with another mean" in (outcome.out / "summary.md").read_text()
