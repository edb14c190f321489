"""Ways to damage a sound recording, for the property tests and the fuzzer."""

import contextlib
import copy
import json
from pathlib import Path

from mm_conformance.errors import InputError
from mm_conformance.recording.file import Recording
from mm_conformance.run.commands import report

SAMPLE = Path(__file__).parents[1] / "formats/1/recording.jsonl"
ENTRIES = [json.loads(line) for line in SAMPLE.read_text().splitlines()]
ODD_VALUES = [
    *(None, True, 0, -1, 1, 3, 10**9, 10**30, -(10**400), 0.0, -0.5, 1e308, 1e-320),
    *("nan", "inf", "-inf", float("nan"), "", "x", "apple", "swapping", "self", "\ud800", "0/0"),
    *([], [[]], [0], [[0]], ["x"], [None], [[0.5]], {}, {"x": 1}),
]
ACTIONS = ("replace", "remove", "double")


def damaged(entries, choose):
    """`choose` picks one of a sequence. The damage is to anything from a line to a number."""
    entries = list(entries)
    holder, key = entries, choose(range(len(entries)))
    while isinstance(holder[key], list | dict) and holder[key] and choose(range(8)):
        holder[key] = copy.copy(holder[key])
        holder = holder[key]
        key = choose(list(holder) if isinstance(holder, dict) else range(len(holder)))
    action = choose(ACTIONS)
    if action == "remove":
        del holder[key]
    elif action == "double" and isinstance(holder, list):
        holder.insert(key, holder[key])
    else:
        holder[key] = choose(ODD_VALUES)
    return entries


def as_lines(entries):
    return "".join(json.dumps(e, separators=(",", ":")) + "\n" for e in entries).encode()


def judge_or_refuse(content, out):
    """Raises unless the recording is refused as bad input, or gives strict JSON for results."""

    def not_json(word):
        raise AssertionError(f"results.json holds {word}")

    (out / "recording.jsonl").write_bytes(content)
    with contextlib.suppress(InputError):
        recording = Recording.open(out)
        report(recording, out)
        return json.loads((out / "results.json").read_text(), parse_constant=not_json)
    return None
