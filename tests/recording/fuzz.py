"""Fuzzes a reader: `python -m tests.recording.fuzz case|recording -max_total_time=60`.

Needs `pip install atheris`. Each new kind of crash is printed and kept, and the search goes on.
"""

import contextlib
import json
import shutil
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["mm_conformance"]):
    from mm_conformance import Config, InputError, load_cases
    from tests.recording import damage


FOLDER = Path(tempfile.mkdtemp(prefix="fuzz-"))
CASES = shutil.copytree(damage.SAMPLE.with_name("cases"), FOLDER / "cases")
SAMPLE_CASES = [json.loads(path.read_text()) for path in sorted(CASES.glob("*.json"))]
seen = set()


def variant(source, values):
    """Damage to the structure gets past the JSON parser, and damage to the bytes tests that."""

    def choose(options):
        return options[source.ConsumeIntInRange(0, len(options) - 1)]

    for _ in range(choose(range(4))):
        values = damage.damaged(values, choose) if values else values
    content = bytearray(damage.as_lines(values))
    if choose(range(4)) == 1:
        start = choose(range(len(content) + 1))
        content[start : start + choose(range(16))] = source.ConsumeBytes(64)
    return bytes(content)


def read_case(data):
    source = atheris.FuzzedDataProvider(data)
    which = source.ConsumeIntInRange(0, len(SAMPLE_CASES))
    content = variant(source, SAMPLE_CASES[which : which + 1]) or data
    (CASES / "case.json").write_bytes(content)
    with keeping(content), contextlib.suppress(InputError):
        load_cases(Config(cases=(CASES / "case.json",), cache_dir=FOLDER / "cache"))[0].digest()


def read_recording(data):
    content = variant(atheris.FuzzedDataProvider(data), damage.ENTRIES)
    with keeping(content):
        damage.judge_or_refuse(content, FOLDER)


@contextlib.contextmanager
def keeping(content):
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        place = [frame for frame in frames if "mm_conformance" in frame.filename][-1:] or frames
        kind = type(error).__name__, Path(place[-1].filename).name, place[-1].lineno
        if kind not in seen:
            seen.add(kind)
            (file := FOLDER / f"finding-{len(seen)}").write_bytes(content)
            print(f"FINDING {file}: {kind}: {error!s:.100}", flush=True)


def refuse_network(event, _):
    """A made-up case can hold a URL."""
    if event in ("socket.getaddrinfo", "socket.connect"):
        raise OSError("the fuzzer has no network")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sys.addaudithook(refuse_network)
    reader = {"case": read_case, "recording": read_recording}[sys.argv.pop(1)]
    atheris.Setup([*sys.argv, "-len_control=0", "-max_len=128", "-timeout=20"], reader)
    atheris.Fuzz()
