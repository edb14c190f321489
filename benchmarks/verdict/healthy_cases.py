"""Many distinct requests, so that no two healthy variants are asked the same."""

import itertools
import random
from collections.abc import Iterator

from benchmarks.verdict import media
from benchmarks.verdict.media import Half
from benchmarks.verdict.triggers import CaseData, asset

# Short answers average the least noise, and so are the likeliest to raise a false alarm.
_LIMITS = (1, 2, 4, 8, 12, 16, 16, 24, 24, 32, 48)
_RATES = (16000, 16000, 8000, 22050, 44100, 48000)
_ASKS = (
    *("Explain {}.", "Write a poem about {}.", "List five facts about {}."),
    *("Is {} dangerous? Answer yes or no.", "Write Python code that models {}."),
    *("Translate into French: I like {}.", "Tell a story about {}.", "Give JSON about {}."),
)
_LOOKS = (
    *("Describe this {}.", "What is the main subject of this {}?", "Which colours has this {}?"),
    *(
        "Read any text in this {}.",
        "Write a story about this {}.",
        "What is on the left of the {}?",
    ),
    *("How many objects does this {} show?", "Is there a person in this {}?"),
)
_MANNERS = (
    *("", " Be brief.", " Go into detail.", " Use one word.", " Answer as a list."),
    *(" Explain your reasons.", " Write for a child.", " Be formal.", " Think step by step."),
    *(" Do not guess.", " Use two sentences.", " Thank you!", " Answer in German."),
)


def requests_of(kind: str, half: Half) -> Iterator[CaseData]:
    """Seeded, and without repeats."""
    generator = random.Random(f"{kind} {half.name}")
    if kind == "audio":
        for number in itertools.count():
            file, rate = generator.choice(half.sounds), generator.choice(_RATES)
            name = media.excerpt((file,), generator.random(), 1 + number % 40 / 20, rate)
            yield {"prompt": "Transcribe this.", "asset": asset(name), "max_tokens": 24}
    if kind == "text":
        subjects = [{"prompt": ask.format(topic)} for ask in _ASKS for topic in half.topics]
    else:
        clips = [asset(clip, num_frames=2) for clip in half.clips]
        assets = clips if kind == "video" else list(map(asset, half.pictures))
        subjects = [{"prompt": look.format(kind), "asset": a} for look in _LOOKS for a in assets]
    pairs = list(itertools.product(subjects, _MANNERS))
    for subject, manner in generator.sample(pairs, len(pairs)):
        limit = generator.choice(_LIMITS)
        yield {**subject, "prompt": subject["prompt"] + manner, "max_tokens": limit}
