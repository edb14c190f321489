"""Quantises a model with mlx-lm or mlx-vlm: `python mlx_writers.py MODEL FOLDER NAME...`.

It runs in the `mlx` environment. For each name it writes FOLDER/NAME/stored, and beside it
plain.safetensors: the quantised weights as MLX reads them back, under MLX's names.
"""

import json
import shutil
import sys
from pathlib import Path

WRITERS = {
    "mlx-4bit": {},
    "mlx-2bit": {"q_bits": 2, "q_group_size": 32},
    "mlx-5bit": {"q_bits": 5},
    "mlx-8bit": {"q_bits": 8},
    "mlx-mixed": {"quant_predicate": "mixed_3_6", "q_group_size": 64},
    "mlx-mxfp4": {"q_mode": "mxfp4"},
    "mlx-mxfp8": {"q_mode": "mxfp8"},
    "mlx-nvfp4": {"q_mode": "nvfp4"},
}


def write(source, stored, plain, options):
    import mlx.core as mx

    has_tower = "vision_config" in json.loads(Path(source, "config.json").read_text())
    library = __import__("mlx_vlm" if has_tower else "mlx_lm")
    library.convert(str(source), str(stored), quantize=True, dtype="bfloat16", **options)
    weights = {}
    for name, layer in library.load(str(stored))[0].named_modules():
        if "scales" in layer:
            parts = layer.scales, layer.get("biases")
            if layer.mode == "affine":
                parts = [each.astype(mx.float32) for each in parts]
            settings = layer.group_size, layer.bits, layer.mode
            weights[f"{name}.weight"] = mx.dequantize(
                layer.weight, *parts, *settings, dtype=mx.float32
            )
    mx.save_safetensors(str(plain), weights)


def main(source, folder, *names):
    for name in names:
        stored, plain = Path(folder, name, "stored"), Path(folder, name, "plain.safetensors")
        if not plain.exists():
            shutil.rmtree(stored, ignore_errors=True)
            write(source, stored, plain, WRITERS[name])


if __name__ == "__main__":
    main(*sys.argv[1:])
