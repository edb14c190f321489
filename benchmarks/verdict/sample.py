"""Copies a few recordings into the tests: `python -m benchmarks.verdict.sample WORK`."""

import gzip
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.verdict.triggers import BUNDLED
from mm_conformance.recording.entries import Header, Planned, ReferenceLoaded, Time
from mm_conformance.recording.file import Recording

_FOLDER = BUNDLED.parent / "tests/judge/recordings"
_RUNS = (
    *(f"healthy/tuning/{name}" for name in ("sdpa", "eager-batched", "vllm-whisper")),
    *(f"faults/tuning/{name}" for name in ("bilinear", "int8-undeclared", "quick-gelu")),
    *(f"faults/tuning/{name}" for name in ("stale-kv", "padding-unmasked", "repetition-penalty")),
)


def copy(source: Recording, path: Path) -> None:
    """Without the paths of the machine that it ran on."""
    config = source.header.config
    targets = tuple(replace(target, python=None) for target in config.targets)
    config = replace(config, reference="transformers", targets=targets)
    made = Recording.create(path, replace(source.header, config=config))
    for entry in source.all_entries():
        if isinstance(entry, Planned):
            requests = tuple(request.content() for request in entry.content.requests)
            made.append(
                replace(entry, content=replace(entry.content, file=None, requests=requests))
            )
        elif isinstance(entry, ReferenceLoaded):
            made.append(replace(entry, engine="transformers"))
        elif not isinstance(entry, Header | Time):
            made.append(entry)


if __name__ == "__main__":
    _FOLDER.mkdir(exist_ok=True)
    for run in _RUNS:
        group, _, name = run.split("/")
        with TemporaryDirectory() as folder:
            draft = Path(folder, "recording.jsonl")
            copy(Recording.open(Path(sys.argv[1], "runs", run)), draft)
            content = gzip.compress(draft.read_bytes(), mtime=0)
        (_FOLDER / f"{group}-{name}.jsonl.gz").write_bytes(content)
