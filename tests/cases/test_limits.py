"""Past a limit comes a refusal, in a process with little memory and processor time."""

import io
import json
import os
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image

from mm_conformance.inputs import limits
from mm_conformance.media.decode import decode
from mm_conformance.media.formats import MediaError
from testbed.components import ROOT
from tests.cases.folder import CaseFolder
from tests.media.samples import animation, grey_frames, saved, sound, tones, video

CAPPED_READER = """
import json, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
from mm_conformance.cases.suite import load_suite
from mm_conformance.settings.config import Config
from mm_conformance.errors import InputError
for file in sys.argv[1:]:
    try:
        message = f"read {len(load_suite(Config(cases=(file,))))} case"
    except InputError as error:
        message = str(error)
    print(json.dumps([file, message]), flush=True)
"""


def ask(asset="a.png", **fields):
    return {"prompt": "x", "asset": asset, **fields}


TURN = {"role": "user", "content": ["x"] * 256}
REFUSED = {
    "bytes": (ask(prompt="x" * limits.JSON_BYTES), "larger than the limit"),
    "nesting": ("[" * 500_000, "nested deeper than the limit of 16"),
    "unclosed quotes": ('"' + '\\"' * 500_000, "Unterminated string"),
    "unclosed comments": ("/* " * 300_000, "holds no JSON"),
    "blanks": ("{" + " " * 1_000_000, "Expecting property name"),
    "digits": ('{"max_tokens": ' + "9" * 1_000_000 + "}", "Use an ordinary number"),
    "mistakes": (ask(tags=[0] * 300_000), "up to 64"),
    "tokens": (ask(max_tokens=8193), "limit of 8192"),
    "requests": (
        {"messages": [TURN] * 256, "resize_factor": [1] * 256, "requests": [{}] * 256},
        "requests: over the limit of 256",
    ),
    "assets": ({"messages": [TURN | {"content": [{"asset": "a.png"}] * 65}]}, "limit of 64 assets"),
    "asset bytes": (ask("sparse.png"), f"limit of {limits.ASSET_BYTES} bytes"),
    "pixels": (ask("9000.png"), f"limit of {limits.IMAGE_PIXELS} pixels"),
    "many more pixels": (ask("100000.png"), f"limit of {limits.IMAGE_PIXELS} pixels"),
    "resized": (ask("square.png", resize_factor=100), f"limit of {limits.IMAGE_PIXELS} pixels"),
    "resized in all": (ask(resize_factor=[100] * 256), f"limit of {limits.PIXELS_PER_CASE} pixels"),
    "processor's size": (ask(processor_options={"size": {"height": 10**6}}), "limit of 16384"),
    "frames asked": (ask({"path": "clip.gif", "num_frames": 513}), "limit of 512"),
    "animation": (ask("wide.gif"), f"limit of {limits.ANIMATION_PIXELS} pixels"),
    "video seconds": (ask("long.mp4"), "1800 seconds"),
    "audio seconds": (ask("long.flac"), "1800 seconds"),
    "sample rate": (ask("fast.wav"), "1000 to 768000"),
}
ACCEPTED = {"a 24-megapixel photograph": ask("camera.jpg", resize_factor=[0.5] * 32)}


def png_that_claims(edge):
    content = bytearray(saved(Image.new("1", (1, 1)), "PNG"))
    content[16:24] = struct.pack(">II", edge, edge)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return bytes(content)


def gif_on_a_wide_canvas():
    content = bytearray(animation(grey_frames(200, (1, 1)), "GIF"))
    content[6:10] = struct.pack("<HH", 4000, 4000)
    return bytes(content)


@pytest.fixture(scope="module")
def messages(tmp_path_factory):
    folder = CaseFolder.create(tmp_path_factory.mktemp("limits"))
    os.truncate(folder.write(b"", "sparse.png"), limits.ASSET_BYTES + 1)
    for name, content in {
        "9000.png": png_that_claims(9000),
        "100000.png": png_that_claims(100_000),
        "square.png": saved(Image.new("L", (100, 100)), "PNG"),
        "camera.jpg": saved(Image.new("RGB", (6000, 4000)), "JPEG"),
        "wide.gif": gif_on_a_wide_canvas(),
        "long.mp4": video(grey_frames(2), times=[0, 18010]),
        "long.flac": sound(np.zeros((1, 1801_000), np.float32), 1000, "flac", "flac"),
        "fast.wav": sound(np.zeros((1, 10), np.float32), 10**7),
    }.items():
        folder.write(content, name)
    cases = {name: case for name, (case, _) in REFUSED.items()} | ACCEPTED
    names = {str(folder.write(case, f"{name}.json")): name for name, case in cases.items()}
    command = [sys.executable, "-c", CAPPED_READER, *names]
    # Each of OpenBLAS's threads reserves memory, and large machines have many.
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout[-500:] + done.stderr
    return {names[file]: message for file, message in map(json.loads, io.StringIO(done.stdout))}


@pytest.mark.parametrize("name", REFUSED)
def test_past_a_limit_comes_a_short_refusal(messages, name):
    assert REFUSED[name][1] in messages[name]
    assert len(messages[name]) < 3000


@pytest.mark.parametrize("name", ACCEPTED)
def test_limits_lie_above_real_use(messages, name):
    assert messages[name] == "read 1 case"


@pytest.mark.parametrize(
    "limit", ["VIDEO_FRAMES", "VIDEO_PIXELS", "PIXELS_PER_CASE", "AUDIO_SAMPLES"]
)
def test_limits_too_large_to_reach_here_hold_when_lowered(monkeypatch, limit):
    content = sound(tones(8000, [440]), 8000) if "AUDIO" in limit else video(grey_frames(10))
    monkeypatch.setattr(limits, limit, 9)
    with pytest.raises(MediaError, match=r"over the limit of .*\b9 "):
        decode(content)


def test_the_docs_state_every_limit():
    page = (ROOT / "docs" / "limits.md").read_text()
    for name in filter(str.isupper, dir(limits)):
        value = getattr(limits, name)
        value = value[-1] if isinstance(value, range) else value
        assert (f"{value >> 20} MiB" if "BYTES" in name else f"{value:,}") in page, name
