"""Finds a model's GGUF files, and loads the config and the tokenizer from such a file.

A model in GGUF is either one file, or a folder that also has the original's config and tokenizer.
"""

import copy
import functools
import struct
import tempfile
from pathlib import Path
from typing import Any

import transformers

from mm_conformance.protocol.engine import SetupError


def is_gguf_file(model: str) -> bool:
    return model.lower().endswith(".gguf") and Path(model).is_file()


def gguf_files(model: str) -> list[Path]:
    """Return the GGUF files with the model's weights, or none if it has weights of another kind."""
    if is_gguf_file(model):
        return [Path(model)]
    folder = Path(model)
    if not folder.is_dir() or any(folder.glob("*.safetensors")) or any(folder.glob("*.bin")):
        return []
    return sorted(path for path in folder.glob("*.gguf") if not path.name.startswith("mmproj"))


def config_in(file: str) -> Any:
    """Return the config that transformers makes of a GGUF file's metadata."""
    return copy.deepcopy(
        _part_of(transformers.AutoConfig, Path(file), Path(file).stat().st_mtime_ns)
    )


def tokenizer_in(file: str) -> Any:
    """Return the tokenizer that transformers makes of a GGUF file's metadata."""
    kind = transformers.PreTrainedTokenizerFast
    return copy.deepcopy(_part_of(kind, Path(file), Path(file).stat().st_mtime_ns))


@functools.lru_cache(maxsize=2)
def _part_of(kind: Any, file: Path, _modified: int) -> Any:
    """Load one part of the model from the file, which takes seconds.

    transformers is given an empty folder, since it would also read the files beside this one.
    """
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, file.name).symlink_to(file.resolve())
        try:
            return kind.from_pretrained(folder, gguf_file=file.name)
        except ImportError as error:
            raise SetupError(
                f"{file} cannot be read without the package gguf. Run `pip install gguf` for the "
                "reference's interpreter, and for the engine's."
            ) from error
        except (OSError, ValueError, LookupError, TypeError, struct.error) as error:
            problem = (str(error).strip() or repr(error)).splitlines()[0][:200].rstrip(".")
            raise SetupError(
                f"{file} cannot be loaded: {problem}. If the file is whole, put it in a folder "
                "with the original model's config.json and tokenizer files, and give that folder."
            ) from error
