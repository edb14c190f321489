"""Loads the tensors beside this file, and prints the errors of the target's and twin's outputs.

`input.*` are the module's arguments: the first as the target had it, the others as the reference
had them. `output.reference` is what float32 makes of those, and `output.twin` what rounding alone
does. All are widened to float32, which loses nothing. It needs safetensors and NumPy.
"""

from pathlib import Path

import numpy as np
from safetensors import safe_open


def main() -> None:
    with safe_open(Path(__file__).with_name("tensors.safetensors"), "numpy") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        for name, value in sorted(file.metadata().items()):
            print(f"{name}: {value}")
    for name, tensor in tensors.items():
        print(f"{name}: {tensor.shape}")
    for side in ("target", "twin"):
        errors = np.abs(tensors[f"output.{side}"] - tensors["output.reference"])
        place = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
        mean = np.sqrt(np.mean(errors**2))
        print(f"{side}: RMS error {mean:.3g}, largest {errors[place]:.3g} at {place}")


if __name__ == "__main__":
    main()
