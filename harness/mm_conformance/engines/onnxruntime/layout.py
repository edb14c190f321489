"""Finds the graphs of an export, by the names that the Hugging Face hub's exports use."""

from pathlib import Path

import huggingface_hub

from mm_conformance.protocol.engine import Setup, SetupError
from mm_conformance.protocol.hub_files import (
    DECODER,
    ONNX_PARTS,
    WHOLE_MODEL,
    onnx_names,
    onnx_patterns,
)


def find_graphs(setup: Setup, variant: str | dict[str, str]) -> dict[str, Path]:
    """Return the path of each of the export's ONNX files by part, such as `DECODER`.

    `variant` is the file names' suffix, such as `fp16`, or a suffix for each part. A model on the
    hub is downloaded. A model that is a single graph is listed as the decoder. Any other part whose
    file is missing is left out, but with no decoder this raises `SetupError`.
    """
    variants = dict.fromkeys(ONNX_PARTS, variant) if isinstance(variant, str) else variant
    for part in variants:
        if part not in ONNX_PARTS:
            raise SetupError(
                f"--engine-option: variant: {part!r} is unknown. Use {', '.join(ONNX_PARTS)}."
            )
    names = onnx_names(variants)
    root = Path(setup.model)
    if not root.is_dir():
        patterns = onnx_patterns(variants)
        root = Path(
            huggingface_hub.snapshot_download(
                setup.model, revision=setup.revision, allow_patterns=patterns
            )
        )
    for folder in (root / "onnx", root):
        found = {part: folder / name for part, name in names.items() if (folder / name).is_file()}
        if DECODER in found:
            return {part: path for part, path in found.items() if part != WHOLE_MODEL}
        if WHOLE_MODEL in found:
            return {DECODER: found[WHOLE_MODEL]}
    raise SetupError(
        f"{setup.model} has neither onnx/{names[DECODER]} nor onnx/{names[WHOLE_MODEL]}. Name "
        "an export with --target-model, or one of its files' suffixes with the option `variant`."
    )
