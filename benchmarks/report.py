"""Times judging and reporting a large recording: `python -m benchmarks.report 1000 10000`.

Each case has a photograph of its own and an answer of 32 tokens from the tests' toy model. One
in ten fails. The page is then opened in Chromium, until its first case is drawn.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
from PIL import Image

from mm_conformance.cases.discovery import bundled_root
from mm_conformance.media.previews import preview
from mm_conformance.protocol.query import Media
from mm_conformance.recording.entries import (
    Planned,
    Preview,
    ReferenceLoaded,
    TargetLoaded,
    preview_key,
)
from mm_conformance.recording.file import Recording
from testbed.browser import chromium
from testbed.fakes.project import Project

_DISTINCT_PICTURES = 1000
_AFTER_FIRST_PAINT = """
const done = arguments[0];
requestAnimationFrame(() => setTimeout(() => done(
    document.querySelector(".tokens button") && performance.now() / 1000)));
"""


def _pictures(count: int) -> list[tuple[str, ...]]:
    names = ("coffee.jpg", "chelsea.jpg", "rocket.jpg")
    photographs = [np.asarray(Image.open(bundled_root() / "assets" / name)) for name in names]
    shifted = (np.roll(photographs[n % len(names)], n // len(names), 1) for n in range(count))
    return [preview(Media("image", pixels))[0] for pixels in shifted]


def _multiply(source: Recording, count: int, pictures: list[tuple[str, ...]], path: Path) -> None:
    ids = tuple(f"photograph/{n:05}" for n in range(count))
    header = replace(source.header, planned=ids, selected=ids, suite=ids)
    recording = Recording.create(path, header)
    recording.append(*source.of_type(TargetLoaded), *source.of_type(ReferenceLoaded))
    originals = {name: source.entries_of(name) for name in ("good", "bad")}
    for n, case_id in enumerate(ids):
        planned, *entries = originals["good" if n % 10 else "bad"]
        assert isinstance(planned, Planned)
        (request,) = planned.content.requests
        asset = replace(request.assets[0], sha256=f"{n:024}")
        case = replace(planned.content, id=case_id, requests=(replace(request, assets=(asset,)),))
        # The failing cases are the ones that the page shows, so they must not share pictures.
        picture = pictures[(n + n // len(pictures)) % len(pictures)]
        recording.append(
            Planned(case_id, case),
            *(replace(entry, case=case_id) for entry in entries),
            Preview(preview_key(asset, request.resize_factor), picture),
        )


def _judge(out: Path) -> str:
    command = [sys.executable, "-m", "mm_conformance", "judge", str(out), "--out", str(out)]
    started = time.monotonic()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds, cpu = time.monotonic() - started, usage.ru_utime + usage.ru_stime
    if os.waitstatus_to_exitcode(status) != 1:
        raise click.ClickException("the recording was not judged as failing")
    return f"{seconds:.1f} s ({cpu:.1f} s of CPU) and {usage.ru_maxrss / 1000:.0f} MB"


def _seconds_to_open(page: Path) -> float:
    with chromium(shutil.which("chromium"), shutil.which("chromedriver")) as browser:
        browser.get("about:blank")
        browser.get(page.as_uri())
        return float(browser.execute_async_script(_AFTER_FIRST_PAINT))


@click.command(help=__doc__)
@click.argument("counts", nargs=-1, type=click.IntRange(1), required=True)
@click.option("--keep", type=click.Path(path_type=Path), help="A folder to leave the reports in.")
def main(counts: tuple[int, ...], keep: Path | None) -> None:
    pictures = _pictures(min(max(counts), _DISTINCT_PICTURES))
    with tempfile.TemporaryDirectory() as folder:
        project = Project(folder, ())
        for name in ("good", "bad"):
            project.case(name, prompt=f"A {name} one.", asset=project.picture(name), max_tokens=32)
        source = Recording.open(project.run(fault="mirrored", when="bad").out)
        for count in counts:
            out = (keep or Path(folder)).absolute() / str(count)
            out.mkdir(parents=True, exist_ok=True)
            _multiply(source, count, pictures, out / "recording.jsonl")
            cost, page = _judge(out), out / "report.html"
            click.echo(
                f"{count} cases: judged and reported in {cost}; report.html has "
                f"{page.stat().st_size / 1e6:.1f} MB and opens in {_seconds_to_open(page):.2f} s"
            )


if __name__ == "__main__":
    main()
