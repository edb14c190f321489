"""The files that `init` writes."""

import json
from collections.abc import Iterator
from pathlib import Path

from mm_conformance.cases.discovery import bundled_root
from mm_conformance.config import CONFIG_FILE
from mm_conformance.errors import InputError
from mm_conformance.github.workflow import starter_workflow

_PICTURE = "assets/coffee.jpg"


def starter_files(engine: str, device: str, model: str) -> dict[str, bytes]:
    config = {
        "format": 1,
        "cases": ["cases"],
        "model": model,
        "targets": [{"engine": engine, "device": device, "dtype": "bfloat16"}],
        "known_failures": [],
    }
    case = {
        "prompt": "What is on the table? Describe it in detail.",
        "asset": _PICTURE,
        "max_tokens": 32,
    }
    return {
        CONFIG_FILE: f"{json.dumps(config, indent=2)}\n".encode(),
        "cases/example.json": f"{json.dumps(case, indent=2)}\n".encode(),
        f"cases/{_PICTURE}": (bundled_root() / _PICTURE).read_bytes(),
        ".github/workflows/conformance.yml": starter_workflow(device).encode(),
    }


def write_new(folder: Path, files: dict[str, bytes]) -> Iterator[tuple[Path, bool]]:
    """Each path, and whether it was written. What is there already stays as it is."""
    for name, content in files.items():
        path = folder / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            yield path, _create(path, content)
        except OSError as error:
            raise InputError(
                f"{error.filename or path}: {error.strerror}. Mend that, or give another folder."
            ) from None


def _create(path: Path, content: bytes) -> bool:
    try:
        with path.open("xb") as file:
            file.write(content)
    except FileExistsError:
        return False
    except OSError:
        path.unlink(missing_ok=True)  # A second try would keep the half that was written.
        raise
    return True
