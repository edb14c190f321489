"""The script that a worker's interpreter runs: `python boot.py READ_FD WRITE_FD`.

The script makes `mm_conformance` importable in that interpreter, without exposing any of the other
libraries in the harness's environment.
"""

import importlib.util
import sys
from pathlib import Path


def _import_from_file(name: str, location: str) -> None:
    spec = importlib.util.spec_from_file_location(name, location)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


# An engine's spawned children run this file again, under another name, and need the package too.
if __name__ in ("__main__", "__mp_main__"):
    _here = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != _here]
    _import_from_file("mm_conformance", str(_here.parent / "__init__.py"))

if __name__ == "__main__":
    from mm_conformance.worker.serve import serve

    serve(int(sys.argv[1]), int(sys.argv[2]))
