"""Takes the harness and the tokenizer from the folder that `scripts/pack-accelerator-check` wrote.

It needs neither pip nor a network, and installs nothing into the machine's Python.
"""

import atexit
import importlib.util
import os
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[2]


def use_the_pack() -> None:
    """Do so in the pack itself, and in a checkout that holds one and is not installed."""
    pack = _ROOT if (_ROOT / "wheels").is_dir() else _ROOT / "accelerator-check"
    if not (pack / "wheels").is_dir() or (
        pack != _ROOT and importlib.util.find_spec("mm_conformance")
    ):
        return
    folder = Path(tempfile.mkdtemp(prefix="accelerator-check-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    libraries = folder / "site-packages"
    for wheel in (pack / "wheels").glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(libraries)
    sys.path.insert(1, str(libraries))
    # The workers are processes of their own.
    paths = str(libraries), os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ |= {"HF_HUB_CACHE": str(pack / "hub"), "HF_HUB_OFFLINE": "1"}
