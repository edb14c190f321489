"""The recording's format."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from mm_conformance.errors import InputError
from mm_conformance.protocol.codec import json_leaf, to_data
from mm_conformance.protocol.engine import Answer
from mm_conformance.recording.entries import Answered, Failure, Halt, Preview
from mm_conformance.recording.file import Recording
from tests.recording.damage import ENTRIES, SAMPLE, as_lines, damaged, judge_or_refuse

HEADER = Recording.open(SAMPLE).header
seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)
text = st.lists(st.sampled_from(['"', "\\", "\n", ",", "a", "é", "\ud800", "\u2028", "\0"])).map(
    "".join
)
logprobs = st.floats(-100, 0, width=32) | st.sampled_from([np.nan, np.inf, -np.inf])


@st.composite
def answers(draw):
    tokens = draw(st.lists(st.integers(), max_size=3))
    shape = len(tokens), draw(st.integers(1, 3))
    tables = draw(arrays(np.int64, shape)), draw(arrays(np.float64, shape, elements=logprobs))
    return Answer(tuple(tokens), draw(st.none() | text), None, *tables)


entries = st.one_of(
    st.builds(Answered, text, text, st.just(0), st.tuples(answers()), st.floats(0, 1e6)),
    st.builds(Failure, text, text, st.just(0), st.just("target"), text, text, text),
    st.builds(Halt, st.none() | text, text),
    st.builds(Preview, st.uuids().map(str), st.tuples(text)),
)


def contents(entries):
    return sorted(json.dumps(to_data(entry, json_leaf), sort_keys=True) for entry in entries)


@pytest.fixture(scope="module")
def path():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder) / "recording.jsonl"


@seeded
@given(written=st.lists(entries, max_size=5))
def test_what_is_written_is_read_back_and_is_strict_json(path, written):
    Recording.create(path, HEADER).append(*written)
    recording = Recording.open(path)
    assert contents(recording.all_entries()) == contents([HEADER, *written])
    for entry in written:
        if isinstance(entry, Failure):
            assert entry in [e for e in recording.entries_of(entry.case) if isinstance(e, Failure)]
    for line in path.read_text("ascii").splitlines():
        json.loads(line, parse_constant=pytest.fail)


@seeded
@given(written=st.lists(entries, min_size=1, max_size=4), later=entries, data=st.data())
def test_a_cut_anywhere_costs_only_its_line(path, written, later, data):
    Recording.create(path, HEADER).append(*written)
    whole = path.read_bytes()
    ends = [at for at, byte in enumerate(whole) if byte == ord("\n")]
    cut = data.draw(st.sampled_from(ends) | st.integers(ends[0], len(whole)))
    path.write_bytes(whole[:cut])
    Recording.open(path).append(later)
    kept = [entry for entry, end in zip([HEADER, *written], ends, strict=True) if end <= cut]
    assert contents(Recording.open(path).all_entries()) == contents([*kept, later])


@settings(seeded, max_examples=300)
@given(dice=st.randoms(use_true_random=True))
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_damage_is_refused_or_judged(path, dice):
    results = judge_or_refuse(as_lines(damaged(ENTRIES, dice.choice)), path.parent)
    assert results is None or results["verdict"] in ("fail", "error")


@pytest.mark.parametrize("line", range(1, len(ENTRIES)))
def test_a_lost_line_turns_no_case_green(path, line):
    def passing(entries):
        cases = judge_or_refuse(as_lines(entries), path.parent)["cases"]
        return {(case["id"], case["target"]) for case in cases if case["status"] == "pass"}

    assert passing(ENTRIES[:line] + ENTRIES[line + 1 :]) <= passing(ENTRIES)


def test_it_survives_a_trip_through_windows_or_a_json_tool(path):
    expected = contents(Recording.open(SAMPLE).all_entries())
    lines = (json.dumps(entry, sort_keys=True) + "\r\n" for entry in ENTRIES)
    path.write_text("\ufeff" + "".join(lines) + "\r\n", "utf-8")
    assert contents(Recording.open(path).all_entries()) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "exactly one header"),
        (as_lines(ENTRIES * 2), "join several with `merge`"),
        (as_lines([{**ENTRIES[0], "format": 3}]), "Upgrade mm-conformance"),
        (as_lines(ENTRIES[:2]) + b"<html>\n" + as_lines(ENTRIES[2:]), "line 3"),
        (as_lines([{**ENTRIES[0], "config": {"repeat": 10**30}}]), "repeat must be"),
        (as_lines([ENTRIES[0], {"entry": "time", "phase": "target", "seconds": "inf"}]), "seconds"),
    ],
    ids=["empty", "joined", "newer", "damaged", "endless", "infinite"],
)
def test_what_is_no_recording_is_named(path, content, message):
    path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        Recording.open(path)


def test_secrets_are_masked_as_they_are_written(path):
    halt = Halt("a", "the key s3cr3t-s3cr3t is wrong")
    Recording.create(path, HEADER, ["s3cr3t-s3cr3t"]).append(halt)
    assert Recording.open(path).of_type(Halt) == [replace(halt, message="the key *** is wrong")]
