"""Eight cases for each trigger: the standard suite's, and then more of their kind."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.verdict import media
from benchmarks.verdict.media import Half

CaseData = dict[str, Any]

COUNT = 8
BUNDLED = Path(__file__).resolve().parents[2] / "cases"
_PROMPTS = (
    "Describe this picture in detail.",
    "What can you see here? Name the colours too.",
    "Write a caption of two sentences for this, and say where things are.",
    "List what is shown, from left to right.",
)
_READING = (
    "Read the first lines of this document.",
    "Transcribe all the text that you can see.",
    "Which numbers and words appear here?",
    "Copy the smallest text in this picture.",
)
_WATCHING = tuple(prompt.replace("picture", "video") for prompt in _PROMPTS)
_PAIR = "Describe the first image, then the second."


def asset(file: str, **settings: Any) -> Any:
    path = f"../../assets/{file}"
    return {"path": path, **settings} if settings else path


def cases_for(trigger: str, half: Half) -> dict[str, CaseData]:
    patterns, more = _TRIGGERS[trigger]
    cases = {}
    for path in (
        p for pattern in patterns for p in sorted(BUNDLED.glob(f"standard/{pattern}.json"))
    ):
        text = path.read_text("utf-8")
        if all(map(half.holds, re.findall(r'assets/([^"]+)', text))):
            cases[f"{path.parent.name}-{path.stem}"] = json.loads(text)
    asked = [(case.get("prompt"), case.get("asset")) for case in cases.values() if "asset" in case]
    fresh = (case for case in more(half) if (case.get("prompt"), case.get("asset")) not in asked)
    named = ((f"more-{number}", case) for number, case in enumerate(fresh, 1))
    return dict(itertools.islice(itertools.chain(cases.items(), named), COUNT))


def _asking(
    assets: Iterable[Any], prompts: Iterable[str] = _PROMPTS, **more: Any
) -> list[CaseData]:
    pairs = itertools.product(prompts, assets)
    return [{"prompt": prompt, "asset": each, "max_tokens": 24, **more} for prompt, each in pairs]


def _files(files: Iterable[str], prompts: Iterable[str] = _PROMPTS, **more: Any) -> list[CaseData]:
    return _asking(map(asset, files), prompts, **more)


def _pairs(half: Half) -> list[tuple[str, str]]:
    return list(itertools.combinations(half.colourful, 2))


def _collages(half: Half, height: int) -> list[CaseData]:
    return _files([media.collage(*pair, height) for pair in _pairs(half)[::5]], tiles=2)


def _text_first(half: Half) -> Iterator[CaseData]:
    for case in _files(half.pictures):
        content = [case["prompt"], {"asset": case["asset"]}]
        yield {"messages": [{"role": "user", "content": content}], "max_tokens": 24}


def _batches(half: Half) -> Iterator[CaseData]:
    for number, (first, second) in enumerate(itertools.pairwise(half.pictures * 2)):
        long = " ".join(_PROMPTS[: 2 + number % 3])
        requests = [
            {"prompt": "Describe it.", "asset": asset(first)},
            {"prompt": long, "asset": asset(second)},
        ]
        yield {"requests": requests, "max_tokens": [24, 16]}


def _a_b_a(half: Half) -> Iterator[CaseData]:
    for number, (first, second) in enumerate(itertools.pairwise(half.pictures * 2)):
        a, b = ({"asset": asset(media.fitted(f, 400 + number, 300))} for f in (first, second))
        prompt = f"This is picture {number}. Describe it in detail."
        yield {"prompt": prompt, "sequential": True, "requests": [a, b, a], "max_tokens": 16}


def _stories(half: Half) -> Iterator[CaseData]:
    asks = ("Describe {}.", "Write a song about {}.", "Who works in {}?", "Plan a day in {}.")
    for ask, place in itertools.product(asks, half.places):
        yield {"prompt": ask.format(place), "max_tokens": 24}


def _sounds(half: Half, rates: tuple[int, ...], channels: int = 1) -> Iterator[CaseData]:
    for number, rate in zip(range(COUNT), itertools.cycle(rates)):
        files = tuple(half.sounds[(number + n) % len(half.sounds)] for n in range(channels))
        yield from _files([media.excerpt(files, number / 12, 2.5, rate)], ["Transcribe this."])


def _sound_batches(half: Half) -> Iterator[CaseData]:
    for number in range(COUNT):
        files = (media.excerpt((file,), number / 9, 2.0, 16000) for file in half.sounds)
        requests = [{"asset": asset(file)} for file in files]
        yield {"prompt": "Transcribe this.", "requests": requests, "max_tokens": 24}


def _shorter_sounds(half: Half) -> Iterator[CaseData]:
    for number, pair in zip(range(COUNT), itertools.cycle(itertools.pairwise(half.sounds * 2))):
        lengths = zip(pair, (4.0, 2.0), strict=True)
        files = (media.excerpt((file,), number / 9, seconds, 16000) for file, seconds in lengths)
        requests = [{"prompt": "Transcribe this.", "asset": asset(file)} for file in files]
        yield {"sequential": True, "requests": requests, "max_tokens": 24}


def _clips(half: Half, frames: int) -> list[CaseData]:
    return _asking([asset(clip, num_frames=frames) for clip in half.clips], _WATCHING)


def _clips_a_b_a(half: Half) -> Iterator[CaseData]:
    pairs = zip(half.clips[::2], half.clips[1::2], strict=True)
    for prompt, pair in itertools.product(_WATCHING, pairs):
        a, b = ({"asset": asset(clip, num_frames=2)} for clip in pair)
        yield {"prompt": prompt, "sequential": True, "requests": [a, b, a], "max_tokens": 16}


def _shared_prefixes(half: Half) -> Iterator[CaseData]:
    for place, topics in zip(itertools.cycle(half.places), itertools.pairwise(half.topics * 2)):
        start = f"I work in {place}, and my daughter has asked me about"
        requests = [{"prompt": f"{start} {topic}. What shall I tell her?"} for topic in topics]
        yield {"sequential": True, "requests": requests, "max_tokens": 16}


_SINGLE_IMAGES = ("bar-chart", "colours", "deep-field", "dense-page", "fine-print", "where-is")
_TRIGGERS: dict[str, tuple[tuple[str, ...], Callable[[Half], Iterable[CaseData]]]] = {
    "image": (
        (*(f"image/{name}" for name in (*_SINGLE_IMAGES, "low-contrast")), "prompt/system"),
        lambda half: _files(half.pictures),
    ),
    "text": ((), _stories),
    "colourful": (("image/bar-chart", "image/colours"), lambda half: _files(half.colourful)),
    "fine-print": (
        ("image/fine-print", "image/dense-page", "image/bar-chart"),
        lambda half: _files(half.fine, _READING, max_tokens=32),
    ),
    "alpha": (("image/alpha*",), lambda half: _files(map(media.cut_out, half.colourful[:2]))),
    "exif": (
        ("image/exif-file",),
        lambda half: _asking(
            asset(media.stored_sideways(file), send="file") for file in half.colourful[:2]
        ),
    ),
    "thin": (
        ("image/*-high",),
        lambda half: _files(media.fitted(half.colourful[0], 96, height) for height in (1, 3)),
    ),
    "odd-width": ((), lambda half: _files(media.fitted(f, 451, 340) for f in half.pictures)),
    "large": (("image/large-*",), lambda half: _collages(half, 512)),
    "tile-boundary": ((), lambda half: _collages(half, 513)),
    "two-images": (
        ("multi/*",),
        lambda half: _asking(
            [[asset(a), asset(b)] for a, b in itertools.pairwise(half.pictures * 2)], [_PAIR]
        ),
    ),
    "text-first": (("prompt/text-first",), _text_first),
    "long-answer": ((), lambda half: _files(half.pictures, max_tokens=48, ignore_eos=True)),
    "short-answer": (
        ("output/short-answer",),
        lambda half: _files(half.pictures, ["What is this? Answer with one word.", "Is it red?"]),
    ),
    "batch": (("batch/*",), _batches),
    "shared-prefix": ((), _shared_prefixes),
    "a-b-a": (("cache/a-b-a",), _a_b_a),
    "video": (
        ("video/colours", "video/direction", "video/first-and-last", "video/numbered"),
        lambda half: _clips(half, 2),
    ),
    "three-frames": ((), lambda half: _clips(half, 3)),
    "clips-a-b-a": ((), _clips_a_b_a),
    "sound-batch": ((), _sound_batches),
    "shorter-sound": ((), _shorter_sounds),
    "speech": (("audio/long-speech", "audio/speech"), lambda half: _sounds(half, (16000,))),
    "speech-to-end": (("audio/to-the-end",), lambda half: _sounds(half, (16000,))),
    "sample-rate": (("audio/rate-*", "audio/mp3-*"), lambda h: _sounds(h, (22050, 48000, 44100))),
    "stereo": (("audio/stereo-*",), lambda half: _sounds(half, (48000, 44100), channels=2)),
}
