"""A lint of the cases that ship in the wheel."""

import json
import re

import av
import numpy as np
import pytest
from jsonschema import Draft202012Validator
from PIL import Image

from mm_conformance.cases.suite import load_suite
from mm_conformance.inputs.schemas import published_schema
from mm_conformance.media.decode import decode
from mm_conformance.protocol.precision import parse_precision
from mm_conformance.settings.config import CONFIG_FILE, Config
from mm_conformance.settings.loading import load_config
from mm_conformance.settings.schema import file_schema
from testbed.components import ROOT

CASES = ROOT / "cases"
ASSETS = sorted((CASES / "assets").iterdir())


def media(request, index=0):
    asset = request.assets[index]
    return decode((CASES / asset.path).read_bytes(), asset.num_frames)


def first(case):
    return media(case.requests[0])


def parts(case):
    return [type(part) for part in case.requests[0].messages[0].parts]


def colour_under_transparency(case):
    pixels = first(case).data
    return pixels[pixels[..., 3] == 0][:, :3].std(axis=0).max() > 10


def one_keyframe(case):
    with av.open(case.requests[0].assets[0].path) as file:
        return sum(packet.is_keyframe for packet in file.demux(video=0)) == 1


def a_b_a(case):
    a, b, again = case.requests
    alike = a.messages == b.messages and media(a).data.shape == media(b).data.shape
    return case.sequential and alike and a == again != b


def sizes_in_one_prompt(case):
    request = case.requests[0]
    return [media(request, n).data.shape for n in range(len(request.assets))]


# What a case has to hold to carry each trigger's tag.
TRIGGERS = {
    "a-b-a": a_b_a,
    "alpha": colour_under_transparency,
    "chat": lambda case: not case.requests[0].templates,
    "chunked-prefill": lambda case: case.is_batch and all(r.assets for r in case.requests),
    "colourful": lambda case: np.abs(np.diff(first(case).data[..., ::2].astype(int))).mean() > 20,
    "dense-page": lambda case: (first(case).data < 128).mean() > 0.05,
    "detailed": lambda case: np.diff(first(case).data.astype(int), axis=-2).std() > 8,
    "equal-sizes": lambda case: len(set(sizes := sizes_in_one_prompt(case))) == 1 < len(sizes),
    "exif": lambda case: Image.open(case.requests[0].assets[0].path).getexif()[0x0112] == 6,
    "file": lambda case: case.requests[0].assets[0].send == "file",
    "fine-print": lambda case: min(first(case).data.shape[:2]) > 1024,
    "interleaved": lambda case: parts(case) == [str, int, str, int, str],
    "large": lambda case: case.tiles > 1 and max(first(case).data.shape) > 1500,
    "long-answer": lambda case: case.requests[0].ignore_eos and case.requests[0].max_tokens > 64,
    "long-prompt": lambda case: len(case.requests[0].messages[0].parts[-1]) > 1500,
    "long-speech": lambda case: first(case).data.shape[1] > 10 * first(case).rate,
    "low-contrast": lambda case: first(case).data.std() < 10,
    "mixed-sizes": lambda case: (
        case.is_batch and len({(r.assets, r.resize_factor) for r in case.requests}) > 1
    ),
    "numbered-frames": one_keyframe,
    "odd-frames": lambda case: len(first(case).data) % 2 == 1,
    "one-token": lambda case: case.requests[0].max_tokens == 1,
    "sample-rate": lambda case: first(case).rate != 16000,
    "shared-prefix": lambda case: case.sequential and len({r.assets for r in case.requests}) == 1,
    "short-answer": lambda case: case.requests[0].max_tokens >= 48,
    "speech-to-end": lambda case: np.abs(first(case).data[0, -160:]).max() > 0.01,
    "staggered": lambda case: case.is_batch and len({r.max_tokens for r in case.requests}) > 1,
    "stereo": lambda case: first(case).rate == 48000 and np.corrcoef(first(case).data)[0, 1] < 0.1,
    "text-first": lambda case: parts(case) == [str, int],
    "thin": lambda case: len(first(case).data) in (1, 3),
    "tile-boundary": lambda case: len(first(case).data) in (335, 513),
    "unequal-sizes": lambda case: len(set(sizes_in_one_prompt(case))) > 1,
    "where-is": lambda case: "Where" in case.requests[0].messages[0].parts[-1],
}


@pytest.fixture(scope="module")
def standard():
    return load_suite(Config(cases=("@standard",)))


def test_files_are_plain_json_that_an_editor_validates():
    for schema in (published_schema("case"), file_schema()):
        Draft202012Validator.check_schema(schema)
    for file in CASES.rglob("*.json"):
        data = json.loads(file.read_text("utf-8"))
        is_config = file.name == CONFIG_FILE
        Draft202012Validator(file_schema() if is_config else published_schema("case")).validate(
            data
        )
        assert is_config or data["description"], file


def test_the_suites_are_small():
    assert sum(file.stat().st_size for file in CASES.rglob("*") if file.is_file()) < 5_000_000


def test_every_asset_is_credited_and_used():
    credited = re.findall(r"`([\w-]+\.\w+)`", (CASES / "CREDITS.md").read_text("utf-8"))
    cases = "".join(file.read_text("utf-8") for file in CASES.rglob("*.json"))
    assert set(credited) == set(re.findall(r'/assets/([^"]+)', cases)) == {a.name for a in ASSETS}


@pytest.mark.parametrize("tag", TRIGGERS)
def test_the_standard_suite_holds_each_trigger(standard, tag):
    tagged = [case for case in standard if tag in case.tags]
    assert tagged
    assert [case.id for case in tagged if not TRIGGERS[tag](case)] == []


def test_the_docs_list_every_tag(standard):
    page = (ROOT / "docs" / "suites.md").read_text("utf-8")
    assert [tag for case in standard for tag in case.tags if f"`{tag}`" not in page] == []


def test_both_suites_run_together_and_fit_any_model():
    for case in load_suite(Config(cases=("@smoke", "@standard"))):
        assert len(case.modalities) <= 1 and not case.processor_options, case.id
        for request in case.requests:
            assert not request.templates, case.id
            assert all(asset.send != "embeddings" for asset in request.assets), case.id
            assert "audio" not in case.modalities or len(request.assets) == 1, case.id


@pytest.mark.parametrize(
    ("suite", "most_tiles", "most_tokens"), [("@smoke", 6, 150), ("@standard", 62, 2000)]
)
def test_the_work_stays_within_what_two_cores_do_in_time(suite, most_tiles, most_tokens):
    cases = [case for case in load_suite(Config(cases=(suite,))) if case.modalities <= {"image"}]
    pairs = [(case, request) for case in cases for request in case.requests]
    assert sum(len(r.assets) * (c.tiles**2 + (c.tiles > 1)) for c, r in pairs) <= most_tiles
    assert sum(request.max_tokens for _, request in pairs) <= most_tokens


@pytest.mark.parametrize(
    "recipe", sorted((CASES / "recipes").iterdir()), ids=lambda path: path.name
)
def test_a_recipe_names_its_own_cases_and_switches_on_no_code(recipe):
    config = load_config(recipe / CONFIG_FILE)
    assert config.cases == (str(recipe),)
    assert not config.trust_remote_code
    (target,) = config.targets
    assert parse_precision(target.dtype, target.declare).dtype == target.dtype


def test_the_examples_in_the_docs_are_cases(folder):
    (folder.path / "assets").symlink_to(CASES / "assets")
    page = (ROOT / "docs" / "cases.md").read_text("utf-8")
    examples = re.findall(r"```json\n(.*?)```", page, re.DOTALL)
    assert [len(folder.read(example).requests) for example in examples] == [1, 1, 3, 3, 3, 1, 1]
