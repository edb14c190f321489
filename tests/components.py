"""Finds the real components that tests run against. In CI, a missing one is a failure."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
WHISPER = "openai/whisper-tiny"


def missing(what):
    if os.environ.get("CI"):
        pytest.fail(f"{what}: CI must have every real component")
    pytest.skip(what)


def program(name):
    return shutil.which(name) or missing(f"{name} is not on PATH")


def interpreter(stack):
    """The Python of a stack's environment: named in a variable, or built by scripts/make-env."""
    variable = f"MMC_TEST_{stack.upper()}_PYTHON"
    python = Path(os.environ.get(variable, ROOT / ".venvs" / stack / "bin" / "python"))
    if not python.exists():
        missing(f"no {stack} environment: run `scripts/make-env {stack}` or set {variable}")
    return str(python)
