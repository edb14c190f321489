"""The twin rounds activations as compressed-tensors does."""

import pytest
import torch
from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

from mm_conformance.errors import InputError
from mm_conformance.protocol.precision import Precision, parse_precision
from mm_conformance.reference.rounding import Rounding

VALUES = torch.randn(1, 64, 256, generator=torch.Generator().manual_seed(0)) ** 3


@pytest.mark.parametrize(
    ("preset", "rounding", "unit"),
    [
        ("FP8_DYNAMIC", Rounding(8, True), None),
        ("FP8_BLOCK", Rounding(8, True, 128), None),
        ("W8A8", Rounding(8), None),
        (
            "NVFP4",
            Rounding(4, True, 16, scale_format="fp8", scale_unit=1 / 30),
            torch.tensor([30.0]),
        ),
        ("MXFP4", Rounding(4, True, 32, scale_format="power-above"), None),
    ],
)
def test_as_much_noise(preset, rounding, unit):
    args = preset_name_to_scheme(preset, ["Linear"]).input_activations
    scale, zero = compute_dynamic_scales_and_zp(VALUES, args, None, unit)
    theirs = fake_quantize(VALUES, scale, zero, args, global_scale=unit)
    assert 0.9 < (rounding(VALUES) - VALUES).norm() / (theirs - VALUES).norm() < 1.1


def test_a_fixed_scale_clips_and_outliers_are_spared():
    values = torch.tensor([[0.26, -900, 900], [0.1, 1, 2]])
    assert Rounding(8, scale=0.5, zero_point=8)(values)[0].tolist() == [0.5, -68, 59.5]
    assert Rounding(8, True, scale=2)(values)[0].tolist() == [0.25, -896, 896]
    assert torch.allclose(Rounding(8, outliers=6)(values), values)


def test_declaring_fp8():
    both = parse_precision("bfloat16", ["fp8", "fp8-activations"])
    assert both == Precision("bfloat16", 8, fp8_weights=True, fp8_activations=True)
    assert parse_precision("bfloat16", ["fp8-activations", "keep=vision"]).rounds_activations
    for words in (["fp8", "asymmetric"], ["fp8", "fp8-activations", "int8-activations"]):
        with pytest.raises(InputError, match="--declare"):
            parse_precision("bfloat16", words)
