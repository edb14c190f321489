"""Makes and writes the files with which `init` starts a project off."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from mm_conformance.cases.discovery import bundled_root
from mm_conformance.checkout.packages import BUILD_FILES
from mm_conformance.errors import InputError
from mm_conformance.github.workflow import starter_workflow
from mm_conformance.settings.config import CONFIG_FILE, DEFAULT_MODEL, DEFAULT_OUT

_EXAMPLES: dict[str, dict[str, str]] = {
    "example": {
        "prompt": "What is on the table? Describe it in detail.",
        "asset": "assets/coffee.jpg",
    },
    "example-text": {"prompt": "Why is the sky blue? Explain it in detail."},
    "example-audio": {"prompt": "What is said here?", "asset": "assets/weather-16k.wav"},
}


def starter_files(
    folder: Path, engine: str, device: str, dtype: str, model: str
) -> dict[str, bytes]:
    """Return the contents of a config file, example cases and a GitHub workflow, by relative path.

    Nothing is written. `folder` is the project's folder, which is looked at to suit the files to
    it.
    """
    is_package = any((folder / name).exists() for name in BUILD_FILES)
    is_vllm = (folder / "vllm/__init__.py").is_file() and (folder / "csrc").is_dir()
    workflow = starter_workflow(device, engine, is_package=is_package, is_vllm=is_vllm)
    # setuptools would take `cases` for a second package, and refuse to choose.
    cases = "conformance-cases" if _leaves_packages_to_setuptools(folder) else "cases"
    config = {
        "format": 1,
        "cases": [cases],
        "model": model,
        "targets": [{"engine": engine, "device": device, "dtype": dtype}],
        "known_failures": [],
    }
    files = {CONFIG_FILE: f"{json.dumps(config, indent=2)}\n".encode()}
    # Any other model gets an example of each kind, since nothing is downloaded to learn which media
    # the model takes. A run skips the cases whose media the model does not take.
    for name in ["example"] if model == DEFAULT_MODEL else _EXAMPLES:
        case = {**_EXAMPLES[name], "max_tokens": 32}
        files[f"{cases}/{name}.json"] = f"{json.dumps(case, indent=2)}\n".encode()
        if asset := _EXAMPLES[name].get("asset"):
            files[f"{cases}/{asset}"] = (bundled_root() / asset).read_bytes()
    return files | {".github/workflows/conformance.yml": workflow.encode()}


def write_new(folder: Path, files: dict[str, bytes]) -> Iterator[tuple[Path, bool]]:
    """Write the files that `folder` lacks, and yield each path with whether it was written.

    A file that is already there stays as it is.
    """
    for name, content in files.items():
        path = folder / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            yield path, _create(path, content)
        except OSError as error:
            raise InputError(
                f"{error.filename or path}: {error.strerror}. Mend that, or give another folder."
            ) from None


def ignore_output(folder: Path) -> Path | None:
    """Add the reports' default folder to the .gitignore in `folder`.

    Return the path of .gitignore, or None if the file already had that line.
    """
    path = folder / ".gitignore"
    try:
        text = path.read_bytes() if path.exists() else b""
        if DEFAULT_OUT.encode() in (line.strip(b"/ \t") for line in text.splitlines()):
            return None
        with path.open("ab") as file:
            line_end = b"" if text[-1:] in (b"", b"\n") else b"\n"
            file.write(line_end + f"/{DEFAULT_OUT}/\n".encode())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Mend that, or give another folder.") from None
    return path


def _leaves_packages_to_setuptools(folder: Path) -> bool:
    """Return whether the project seems to rely on setuptools to find its package in `folder`.

    A new folder named `cases` would then break its build. The answer is False if `src` or `cases`
    already exists, or if the build files name their packages or another build backend.
    """
    files = [folder / name for name in (*BUILD_FILES, "setup.cfg")]
    text = b"".join(file.read_bytes() for file in files if file.is_file())
    is_flat = not any((folder / name).exists() for name in ("src", "cases"))
    says_nothing = not re.search(rb"packages|py.modules|build-backend\W+(?!setuptools)\w", text)
    return is_flat and says_nothing and any(folder.glob("*/__init__.py"))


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
